//! Keeps the logs of different tables apart under `--log-dir`, where a log is named by its row's number.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use hetrun_core::Error;
use xxhash_rust::xxh3::Xxh3;

/// Holds a hash of the rows and the command that the logs beside it are of.
const MARKER: &str = ".hetrun-rows";

/// Makes `folder` that of the rows with these `hashes`. If it has logs of other rows, moves those to
/// a new folder inside, and returns that.
pub(super) fn claim(folder: &Path, hashes: &[u128]) -> Result<Option<PathBuf>, Error> {
    let mut hasher = Xxh3::new();
    hashes.iter().for_each(|hash| hasher.update(&hash.to_le_bytes()));
    let (own, marker) = (format!("{:032x}\n", hasher.digest128()), folder.join(MARKER));
    let earlier = fs::read_to_string(&marker).ok();
    if earlier.as_ref() == Some(&own) {
        return Ok(None);
    }
    let failed = |cause| Error::input(format!("cannot use {}: {cause}", folder.display()));
    let logs = list_logs(folder).map_err(failed)?;
    if let (None, Some(log)) = (earlier, logs.first()) {
        return Err(Error::input(format!(
            "{} is not a log of hetrun map, but a task's output would go there; give another --log-dir",
            log.display()
        )));
    }
    let mut places = (1..).map(|number| folder.join(format!("earlier-{number}")));
    let aside = places.find(|place| !place.exists()).filter(|_| !logs.is_empty());
    if let Some(aside) = &aside {
        fs::create_dir(aside).map_err(failed)?;
        for log in &logs {
            fs::rename(log, aside.join(log.file_name().unwrap_or_default())).map_err(failed)?;
        }
    }
    fs::write(marker, own).map_err(failed).map(|()| aside)
}

fn list_logs(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::create_dir_all(folder)?;
    let paths = fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let row = path.file_stem().and_then(|stem| stem.to_str()?.parse::<u32>().ok());
        row.is_some() && path.extension().is_some_and(|ending| ending == "out" || ending == "err")
    });
    Ok(paths)
}
