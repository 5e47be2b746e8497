//! Finds a dataset among a file's groups.

use std::collections::VecDeque;

use hdf5_pure::{ChunkCacheConfig, Dataset, DatasetAccessProperties, File, FormatError};
use hetrun::Error;

use super::errors::unreadable;
use crate::formats::array::choose;

/// Links may lead in circles, so only so many groups are searched.
const GROUPS_MAX: usize = 200;

/// The dataset at `path`, or else the only one.
pub fn open(file: &File, path: Option<&str>) -> Result<Dataset, Error> {
    // Each chunk is read once, but their index for each.
    let cache = ChunkCacheConfig::disabled().with_index_cache(true);
    let open = |path: &str| {
        file.dataset_with_options(path, DatasetAccessProperties::new().with_chunk_cache(cache))
    };
    let wanted = path.map(|path| format!("/{}", path.trim_start_matches('/')));
    match wanted.as_deref().map(open) {
        Some(Ok(dataset)) => return Ok(dataset),
        Some(Err(hdf5_pure::Error::Format(FormatError::ExternalLinkUnsupported { .. }))) => {
            return Err(Error::input("this is a link to another file; name that file"));
        }
        _ => {}
    }
    let (paths, is_complete) = search(file)?;
    if !is_complete && paths.len() < 2 {
        return Err(Error::input(
            "it has too many groups to search; name a dataset, as in FILE:/PATH",
        ));
    }
    open(choose(&paths, wanted.as_deref(), "dataset")?).map_err(unreadable)
}

/// The datasets' paths, and whether those are all.
fn search(file: &File) -> Result<(Vec<String>, bool), Error> {
    let (mut paths, mut waiting) = (Vec::new(), VecDeque::from([(String::new(), file.root())]));
    for _ in 0..GROUPS_MAX {
        let Some((path, group)) = waiting.pop_front() else { break };
        let names = group.datasets().map_err(unreadable)?;
        paths.extend(names.iter().map(|name| format!("{path}/{name}")));
        for name in group.groups().map_err(unreadable)?.iter().take(GROUPS_MAX) {
            if waiting.len() < GROUPS_MAX {
                waiting
                    .push_back((format!("{path}/{name}"), group.group(name).map_err(unreadable)?));
            }
        }
    }
    paths.sort();
    Ok((paths, waiting.is_empty()))
}
