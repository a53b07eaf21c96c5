//! The hash for values that are stored.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

/// Its results are stored, and so must never change.
pub(crate) fn stable_hash(parts: [&[u8]; 3]) -> u64 {
    let mut hasher = XxHash3_64::new();
    parts.into_iter().for_each(|part| hasher.write(part));
    hasher.finish()
}
