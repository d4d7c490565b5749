//! The cores and the memory that this process may use.

use super::FitError;
use super::cgroup::{self, Limit, field, read};
use std::collections::HashSet;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;
use std::thread;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};
use tracing::{info, warn};

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// Physical ones. Two threads on one core share its vector units, and gain nothing.
    pub(super) cores: usize,
    /// In CPUs' worth of time.
    pub(super) quota: Option<Limit<f64>>,
    pub memory: Memory,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Memory {
    pub bytes: u64,
    /// What sets that limit, unless it is all that the machine has.
    pub source: Option<String>,
    /// What others hold under that limit.
    pub taken: u64,
}

impl Memory {
    /// What this process may take.
    pub fn free(&self) -> u64 {
        self.bytes.saturating_sub(self.taken)
    }
}

impl Host {
    pub fn detect() -> Result<Host, FitError> {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system =
            System::new_with_specifics(memory).map_err(|e| FitError::Host(e.to_string()))?;
        Ok(Host::under(Path::new("/"), system.total_memory()))
    }

    /// With the operator's word for the memory, if there is one, in place of what was detected.
    pub fn with_memory(self, bytes: Option<NonZeroU64>) -> Host {
        let source = Some("--max-memory".into());
        let memory =
            bytes.map_or(self.memory, |bytes| Memory { bytes: bytes.get(), source, taken: 0 });
        Host { memory, ..self }
    }

    fn under(root: &Path, machine_bytes: u64) -> Host {
        let status = read(&root.join("proc/self/status")).unwrap_or_default();
        let own = field(&status, "RssAnon:").and_then(|kib| kib.strip_suffix(" kB")?.parse().ok());
        let memory = match cgroup::memory_limit(root) {
            Some((Limit { value, file }, held)) if value < machine_bytes => {
                let taken = held.saturating_sub(own.unwrap_or(0u64) << 10);
                Memory { bytes: value, source: Some(file.display().to_string()), taken }
            }
            _ => Memory { bytes: machine_bytes, source: None, taken: 0 },
        };
        let cores = allowed_cores(root, &status).unwrap_or_else(|| {
            let allowed = thread::available_parallelism().map_or(1, NonZeroUsize::get);
            System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
        });
        Host { cores, quota: cgroup::cpu_quota(root), memory }
    }

    /// A part of a CPU gets a thread too: it could not be used otherwise.
    fn usable_threads(&self) -> usize {
        let quota = self.quota.as_ref().map_or(usize::MAX, |quota| quota.value.ceil() as usize);
        self.cores.min(quota).max(1)
    }

    /// Settles the number, and logs why.
    pub(super) fn threads(&self, wish: Option<NonZeroUsize>) -> usize {
        let (cores, usable) = (self.cores, self.usable_threads());
        let quota = self.quota.as_ref().map_or("no CPU quota".into(), |Limit { value, file }| {
            format!("a quota of {value} CPUs ({})", file.display())
        });
        let host = format!("{cores} physical cores to run on and {quota}");
        match wish.map(NonZeroUsize::get) {
            None => info!("Threads: {usable}, for {host}"),
            Some(wish) if wish <= usable => info!("Threads: {wish}, by --n-threads, with {host}"),
            Some(wish) => warn!("Threads: {wish}, by --n-threads, but {usable} would suit {host}"),
        }
        wish.map_or(usable, NonZeroUsize::get)
    }
}

/// Those that a cpuset or `taskset` leaves the process, where Linux tells.
fn allowed_cores(root: &Path, status: &str) -> Option<usize> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    let cpus = field(status, "Cpus_allowed_list:")?.split(',').filter_map(range).flatten();
    let core = |cpu| {
        read(&root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")))
    };
    Some(cpus.filter_map(core).collect::<HashSet<_>>().len()).filter(|&cores| cores > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    const MIB: u64 = 1 << 20;
    const MACHINE: u64 = 65_536 * MIB;
    const V2: &str = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw";

    /// The threads, the memory and what others hold of it, on a machine of eight cores with two
    /// threads each, for a process that holds 10 MiB. `files` are under `/sys/fs/cgroup`.
    fn host(cpus: &str, groups: &str, mounts: &str, files: &[(&str, &str)]) -> (usize, u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        };
        write("proc/self/status", &format!("RssAnon:\t   10240 kB\nCpus_allowed_list:\t{cpus}"));
        write("proc/self/cgroup", groups);
        write("proc/self/mountinfo", mounts);
        for cpu in 0..16 {
            let siblings = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            write(&siblings, &format!("{},{}", cpu % 8, cpu % 8 + 8));
        }
        files.iter().for_each(|(name, text)| write(&format!("sys/fs/cgroup/{name}"), text));
        let host = Host::under(root.path(), MACHINE);
        (host.usable_threads(), host.memory.bytes / MIB, host.memory.taken / MIB)
    }

    #[test]
    fn threads_follow_the_smaller_of_the_cpuset_and_the_quota() {
        for (cpus, quota, threads) in [
            ("0-15", "max 100000", 8),
            ("0-239", "max 100000", 8),
            ("0-1,8-9", "max 100000", 2),
            ("3,5-6", "800000 100000", 3),
            ("0-15", "150000 100000", 2),
            ("0-15", "200000 50000", 4),
            ("0-15", "10000 100000", 1),
        ] {
            let files = [("cpu.max", quota), ("memory.max", "max"), ("memory.high", "max")];
            assert_eq!(host(cpus, "0::/", V2, &files), (threads, 65_536, 0), "{cpus} {quota}");
        }
    }

    #[test]
    fn the_tightest_of_nested_groups_counts_and_its_page_cache_does_not() {
        let mut files = vec![
            ("pods/cpu.max", "1200000 100000"),
            ("pods/a/cpu.max", "250000 100000"),
            ("pods/a/b/cpu.max", "max 100000"),
            ("pods/a/b/memory.max", "1073741824"),
            ("pods/a/b/memory.stat", "anon 10485760\nfile 1000000000\nanon_thp 8388608\nshmem 0"),
            ("pods/a/memory.max", "2147483648"),
        ];
        assert_eq!(host("0-15", "0::/pods/a/b", V2, &files), (3, 1024, 0));
        // A neighbour in the pod, and a volume in memory.
        files.push(("pods/a/memory.stat", "anon 1084227584\nfile 900000000\nshmem 536870912"));
        assert_eq!(host("0-15", "0::/pods/a/b", V2, &files), (3, 2048, 1536));
        files.push(("pods/a/b/memory.high", "268435456"));
        assert_eq!(host("0-15", "0::/pods/a/b", V2, &files), (3, 256, 0));
    }

    #[test]
    fn version_1_is_read_in_a_container_and_beside_an_empty_version_2() {
        let groups = "5:cpuset:/other\n4:memory:/a\\x2db/c\n2:cpu,cpuacct:/a\\x2db/c\n0::/";
        let mounts = "\
            1 0 0:1 /a\\134x2db/c /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n\
            2 0 0:2 /a\\134x2db/c /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n\
            3 0 0:3 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n\
            4 0 0:4 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
        let host = |quota, limit, statistics| {
            let files = [
                ("cpu,cpuacct/cpu.cfs_quota_us", quota),
                ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
                ("memory/memory.limit_in_bytes", limit),
                ("memory/memory.stat", statistics),
            ];
            host("0-15", groups, mounts, &files)
        };
        let none = "9223372036854771712";
        assert_eq!(host("-1", none, "total_rss 999999999"), (8, 65_536, 0));
        let held = "shmem 1048576\ntotal_cache 400000000\ntotal_rss 10485760\ntotal_shmem 2097152";
        assert_eq!(host("150000", "536870912", held), (2, 512, 2));
        assert_eq!(host("-1", none, "hierarchical_memory_limit 268435456"), (8, 256, 0));
    }

    #[test]
    fn a_system_without_groups_has_no_limits() {
        assert_eq!(host("0-3", "", "", &[]), (4, 65_536, 0));
    }
}
