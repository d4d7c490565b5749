//! The limits of the control groups that this process is in, of version 1 or 2.
//!
//! The standard library rounds a quota down, and sysinfo takes the page cache for memory in use.

use std::fs;
use std::path::{Path, PathBuf};

/// What a group allows, and the file that says so.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit<T> {
    pub value: T,
    pub file: PathBuf,
}

/// The CPUs' worth of time that the tightest group allows. `root` is `/`, but in tests.
pub fn cpu_quota(root: &Path) -> Option<Limit<f64>> {
    let quota = |group: PathBuf| {
        // With no limit, version 2 says `max` and version 1 says -1.
        let (file, quota, period) = match read(&group.join("cpu.max")) {
            Some(both) => {
                let (quota, period) = both.split_once(' ')?;
                (group.join("cpu.max"), quota.parse().ok()?, period.parse().ok()?)
            }
            None => {
                let file = group.join("cpu.cfs_quota_us");
                let quota = number(&file)?;
                (file, quota, number(&group.join("cpu.cfs_period_us"))?)
            }
        };
        Some(Limit { value: quota as f64 / period as f64, file })
    };
    groups(root, "cpu").into_iter().filter_map(quota).min_by(|a, b| a.value.total_cmp(&b.value))
}

/// The memory limit that leaves the least room, and what its group holds that the kernel cannot
/// take back: the memory of processes and the files of a tmpfs, but no page cache.
pub fn memory_limit(root: &Path) -> Option<(Limit<u64>, u64)> {
    let limit = |group: PathBuf| {
        let statistics = read(&group.join("memory.stat")).unwrap_or_default();
        let stated = |key| field(&statistics, key)?.parse::<u64>().ok();
        let held = ["anon ", "shmem ", "total_rss ", "total_shmem "].map(stated);
        let [anon, shmem, total_rss, total_shmem] = held.map(|bytes| bytes.unwrap_or(0));
        // Past `memory.high` a process is not killed, but all but stopped.
        let own = ["memory.max", "memory.high", "memory.limit_in_bytes"];
        let own = own.map(|name| (name, number(&group.join(name))));
        // This tells of the groups above too, which a container cannot see.
        let inherited = ("memory.stat", stated("hierarchical_memory_limit "));
        let limits = own.into_iter().chain([inherited]);
        let limits = limits.filter_map(|(name, value)| Some((name, value?)));
        let (name, value) = limits.min_by_key(|&(_, value)| value)?;
        let held = (anon + shmem).max(total_rss + total_shmem);
        Some((Limit { value, file: group.join(name) }, held))
    };
    let limits = groups(root, "memory").into_iter().rev().filter_map(limit);
    limits.min_by_key(|(limit, held)| limit.value.saturating_sub(*held))
}

/// The folders of this process's group for a controller, and of those above it that can be seen.
fn groups(root: &Path, controller: &str) -> Vec<PathBuf> {
    let [memberships, mounts] = ["proc/self/cgroup", "proc/self/mountinfo"]
        .map(|file| read(&root.join(file)).unwrap_or_default());
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let memberships =
        memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    // Version 2 lists no controllers, and has those that version 1 leaves it.
    let versions =
        memberships.filter(|(controllers, _)| controllers.is_empty() || lists(controllers));
    let Some((controllers, path)) = versions.max_by_key(|(controllers, _)| controllers.len())
    else {
        return Vec::new();
    };
    let find = |mount: &str| {
        let (place, system) = mount.split_once(" - ")?;
        let holds = match system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => lists(options),
            ["cgroup2", ..] => controllers.is_empty(),
            _ => false,
        };
        // In a container, the group that is mounted is the container's own.
        let mut paths = place.split(' ').skip(3).map(unescape);
        let (mounted, point) = (paths.next()?, paths.next()?);
        let below = Path::new(path).strip_prefix(mounted).ok().filter(|_| holds)?;
        let point = root.join(point.trim_start_matches('/'));
        Some(below.ancestors().map(|group| point.join(group)).collect())
    };
    // A later mount covers an earlier one.
    mounts.lines().rev().find_map(find).unwrap_or_default()
}

/// systemd's names for groups have backslashes.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\134", "\\")
}

pub fn read(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().map(|text| text.trim().to_owned())
}

fn number(file: &Path) -> Option<u64> {
    read(file)?.parse().ok()
}

/// The rest of the line that begins with `key`.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}
