//! Spreads the work of loading a model over the cores, before any graph has threads.

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::thread;

/// Less is done sooner than a thread starts.
const LEAST_BYTES: usize = 1 << 19;

/// Calls `visit` with each of the chunks of `size` items, and its index.
pub fn for_each_chunk<T: Send>(
    items: &mut [T],
    size: usize,
    visit: impl Fn(usize, &mut [T]) + Sync,
) {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZeroUsize::get));
    let threads = (size_of_val(items) / LEAST_BYTES).clamp(1, *CORES);
    let share = items.len().div_ceil(size).div_ceil(threads).max(1);
    let work = |(thread, part): (usize, &mut [T])| {
        (thread * share..).zip(part.chunks_mut(size)).for_each(|(index, chunk)| visit(index, chunk))
    };
    let mut parts = items.chunks_mut(share * size).enumerate();
    let own = parts.next();
    thread::scope(|scope| {
        parts.for_each(|part| drop(scope.spawn(move || work(part))));
        own.into_iter().for_each(work);
    });
}
