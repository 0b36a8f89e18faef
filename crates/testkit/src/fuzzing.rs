//! Input for fuzzing. The seed is fixed, unless `scripts/fuzz` gives others.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

pub type Words = &'static [&'static str];

pub fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Up to `limit` of `words`, run together with a few other characters.
pub fn soup(words: Words, limit: usize) -> impl Strategy<Value = String> {
    let piece =
        prop_oneof![15 => select(words).prop_map(String::from), 1 => any::<char>().prop_map(String::from)];
    prop::collection::vec(piece, 0..=limit).prop_map(|pieces| pieces.concat())
}

/// One of `samples`, with a few stretches replaced by `words` or by any bytes.
pub fn mutated(samples: Words, words: Words) -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![7 => soup(words, 2).prop_map(String::into_bytes), 1 => prop::collection::vec(any::<u8>(), 1..3)];
    let edits = prop::collection::vec((any::<Index>(), 0..12_usize, any::<bool>(), piece), 0..4);
    (select(samples), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.as_bytes().to_vec();
        for (at, length, is_whole_word, piece) in edits {
            let at = at.index(bytes.len() + 1);
            let is_edge = |byte: &u8| b"\"' \r\n,[]{}".contains(byte);
            let stretch = match is_whole_word {
                true => {
                    let start = bytes[..at].iter().rposition(is_edge).map_or(0, |edge| edge + 1);
                    start..bytes[at..].iter().position(is_edge).map_or(bytes.len(), |edge| at + edge)
                }
                false => at..bytes.len().min(at + length),
            };
            bytes.splice(stretch, piece);
        }
        bytes
    })
}
