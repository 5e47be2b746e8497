//! The small files of a checkpoint folder, which are JSON with a version.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::files::{self, open_regular};

/// The version of every file in a checkpoint folder.
pub const VERSION: u32 = 1;
const SMALL_BYTES_MAX: u64 = 1 << 26;

/// A file that holds no sums, or as much of it as any such file has.
pub(crate) fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_regular(path)?.take(SMALL_BYTES_MAX).read_to_end(&mut bytes).map(|_| bytes)
}

/// An error of the kind `Unsupported` means that a later release wrote the JSON.
pub(crate) fn parse_versioned<T: DeserializeOwned>(text: &[u8]) -> io::Result<T> {
    let value: serde_json::Value = serde_json::from_slice(text)?;
    match value["version"].as_u64().filter(|version| *version > VERSION.into()) {
        Some(version) => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!("has format {version}, which needs a later hetrun than this one"),
        )),
        None => Ok(serde_json::from_value(value)?),
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    parse_versioned(&read_small(path)?)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    files::replace(path, None, |file| file.write_all(text.as_bytes()))?;
    sync_folder(path);
    Ok(())
}

/// Makes the names beside `path` durable. Some file systems cannot, and need not.
pub(crate) fn sync_folder(path: &Path) {
    let _ = path.parent().map(|folder| File::open(folder)?.sync_all());
}
