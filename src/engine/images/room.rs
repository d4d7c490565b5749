//! The memory for pixels. A small file can hold a gigabyte of them, so readers take turns at it.

use super::ImageFault;
use std::sync::{Condvar, Mutex, PoisonError};

pub struct Room {
    bytes: u64,
    free: Mutex<u64>,
    freed: Condvar,
}

/// Gives its bytes back when it is dropped.
pub struct Claim<'a>(&'a Room, u64);

impl Room {
    pub fn new(bytes: u64) -> Room {
        Room { bytes, free: Mutex::new(bytes), freed: Condvar::new() }
    }

    /// Blocks until others have made way, unless the whole room is too small.
    pub fn claim(&self, bytes: u64) -> Result<Claim<'_>, ImageFault> {
        if bytes > self.bytes {
            return Err(ImageFault::Memory {
                needed: bytes.div_ceil(1 << 20),
                room: self.bytes >> 20,
            });
        }
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let free = self.freed.wait_while(free, |free| *free < bytes);
        *free.unwrap_or_else(PoisonError::into_inner) -= bytes;
        Ok(Claim(self, bytes))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let Claim(room, bytes) = *self;
        *room.free.lock().unwrap_or_else(PoisonError::into_inner) += bytes;
        room.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;
    use std::thread;

    #[test]
    fn claims_never_exceed_the_room_and_all_get_their_turn() {
        let (room, held) = (&Room::new(10), &AtomicU64::new(0));
        assert!(matches!(room.claim(11), Err(ImageFault::Memory { .. })));
        thread::scope(|scope| {
            for bytes in [10, 6, 5, 4].repeat(4) {
                scope.spawn(move || {
                    let _claim = room.claim(bytes).unwrap();
                    assert!(held.fetch_add(bytes, SeqCst) + bytes <= 10);
                    thread::yield_now();
                    held.fetch_sub(bytes, SeqCst);
                });
            }
        });
    }
}
