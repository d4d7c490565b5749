//! The memory that JSON will take once it is parsed, which can be a hundred times its length.

/// An item of an array, or half of a field.
const VALUE_BYTES: usize = 80;
/// An array or an object has room for four from the start.
const CONTAINER_BYTES: usize = 4 * VALUE_BYTES;

/// Weighs a text in pieces, as it arrives.
#[derive(Clone, Copy, Default)]
pub enum Scale {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

impl Scale {
    pub fn weigh(&mut self, piece: &[u8]) -> usize {
        let mut weight = piece.len();
        for byte in piece {
            match (*self, byte) {
                (Scale::Outside, b',' | b':') => weight += VALUE_BYTES,
                (Scale::Outside, b'[' | b'{') => weight += CONTAINER_BYTES,
                (Scale::Outside, b'"') | (Scale::AfterBackslash, _) => *self = Scale::InString,
                (Scale::InString, b'\\') => *self = Scale::AfterBackslash,
                (Scale::InString, b'"') => *self = Scale::Outside,
                _ => {}
            }
        }
        weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_weigh_their_length_however_they_are_cut() {
        let json = br#"{"a\\": ["[{,:\"[", 1]}"#;
        for size in 1..=json.len() {
            let mut scale = Scale::default();
            let weight: usize = json.chunks(size).map(|piece| scale.weigh(piece)).sum();
            assert_eq!(weight, json.len() + 2 * CONTAINER_BYTES + 2 * VALUE_BYTES);
        }
    }
}
