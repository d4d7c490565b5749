//! The pictures that were seen last, within a bound on the memory that they take once encoded.

use crate::backend::{CacheScope, Picture};
use std::collections::HashMap;
use std::sync::Arc;

/// Callers share nothing, or the time of a reply would tell what another has sent.
type Key = (CacheScope, blake3::Hash);

pub struct Cache {
    entries: HashMap<Key, Entry>,
    /// Rows that it may hold, and that it does.
    capacity: usize,
    rows: usize,
    clock: u64,
}

struct Entry {
    picture: Arc<Picture>,
    last_use: u64,
}

impl Cache {
    pub fn new(capacity: usize) -> Cache {
        Cache { entries: HashMap::new(), capacity, rows: 0, clock: 0 }
    }

    pub fn get(&mut self, key: Key) -> Option<Arc<Picture>> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        entry.last_use = self.clock;
        Some(entry.picture.clone())
    }

    /// Returns the picture to use, which is another if that has come meanwhile.
    pub fn add(&mut self, key: Key, picture: Arc<Picture>) -> Arc<Picture> {
        if let Some(known) = self.get(key) {
            return known;
        }
        let rows = picture.tokens().len();
        if rows <= self.capacity {
            while self.rows + rows > self.capacity {
                self.drop_oldest();
            }
            (self.rows, self.clock) = (self.rows + rows, self.clock + 1);
            self.entries.insert(key, Entry { picture: picture.clone(), last_use: self.clock });
        }
        picture
    }

    pub fn clear(&mut self, scope: CacheScope) {
        let gone = self.entries.extract_if(|key, _| key.0 == scope);
        self.rows -= gone.map(|(_, entry)| entry.picture.tokens().len()).sum::<usize>();
    }

    fn drop_oldest(&mut self) {
        let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use);
        let oldest = *oldest.expect("the rows are those of entries").0;
        self.rows -= self.entries.remove(&oldest).map_or(0, |entry| entry.picture.tokens().len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::llama::Part;

    #[test]
    fn the_least_recently_used_gives_way() {
        let mut cache = Cache::new(100);
        let key = |name: u8| (CacheScope::default(), blake3::hash(&[name]));
        for (name, rows) in [(0, 40), (1, 40), (0, 40), (2, 101), (3, 60)] {
            cache.add(key(name), Picture::new(&[Part::Tile { rows }], &[name]).into());
        }
        let kept = [0, 1, 2, 3].map(|name| cache.get(key(name)).is_some());
        assert_eq!(kept, [true, false, false, true]);
    }
}
