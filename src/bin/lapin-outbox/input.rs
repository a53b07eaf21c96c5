//! Opens a file, or standard input.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// `-` is standard input. Also returns the length, if it is known.
pub fn open(path: &Path) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
    if path.as_os_str() == "-" {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    let length = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
    Ok((Box::new(file), length))
}

/// The whole of a file of at most `largest_mib`.
pub fn read_bytes(path: &Path, largest_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = open(path)?.0.take((largest_mib << 20) + 1).read_to_end(&mut bytes);
    let length = read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(length as u64 <= largest_mib << 20, "{path:?} is over {largest_mib} MiB");
    Ok(bytes)
}

/// The same, for a file in UTF-8.
pub fn read_text(path: &Path, largest_mib: u64) -> Result<String> {
    String::from_utf8(read_bytes(path, largest_mib)?)
        .ok()
        .with_context(|| format!("{path:?} is not UTF-8; save it as UTF-8"))
}
