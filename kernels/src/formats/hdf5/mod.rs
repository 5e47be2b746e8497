//! Reads one dataset of an HDF5 file, through the `hdf5-pure` crate.

mod chunks;
mod datasets;
mod errors;
mod filters;
mod types;

use hdf5_pure::{File, Layout, ReadSeekSource};
use hetrun::Error;

use self::chunks::Chunked;
use self::errors::{explain, unreadable};
use super::array::Feed;
use super::stored::Stored;
use super::table::{Selection, Sink, Table};

pub const MAGIC: &[u8; 8] = b"\x89HDF\r\n\x1a\n";
const MATLAB: &[u8; 10] = b"MATLAB 7.3";

/// Whether `file` is one of HDF5 that starts with a block of its user's.
pub fn follows_user_block(file: &Stored) -> bool {
    let mut found = [0; MAGIC.len()];
    let starts = (9..usize::BITS).map(|power| 1 << power);
    starts
        .map_while(|start| file.read_at(start, &mut found).ok().map(|()| found))
        .any(|it| it == *MAGIC)
}

/// Reads the dataset at `path` in the file, or the only one.
pub fn read(
    stored: &Stored,
    path: Option<&str>,
    selection: &Selection,
    sink: &mut dyn Sink,
) -> Result<Table, Error> {
    let mut start = [0; MATLAB.len()];
    if stored.read_at(0, &mut start).is_ok() && start == *MATLAB {
        return Err(Error::input(
            "this is a MATLAB file, whose matrices are stored transposed; save the table with writematrix",
        ));
    }
    let source = ReadSeekSource::new(stored.clone()).map_err(unreadable)?;
    let file = File::from_source(source).map_err(explain)?;
    let dataset = datasets::open(&file, path)?;
    let lengths = dataset.shape().map_err(unreadable)?;
    let shape = types::shape(&lengths, &dataset.datatype().map_err(unreadable)?)?;
    let mut feed = Feed::new(&shape, selection, sink)?;
    match dataset.layout().map_err(explain)? {
        Layout::Contiguous { address: Some(start), size } => {
            let data = stored.part(start as usize, size as usize);
            shape.check_length(data.len())?;
            feed.offer(&data);
            feed.add_stream(data)?;
        }
        Layout::Compact { size } => {
            shape.check_length(size as usize)?;
            feed.add(&dataset.read_raw().map_err(unreadable)?)?;
        }
        Layout::Chunked { chunk_shape, .. } => {
            Chunked::new(stored, &dataset, [&lengths, &chunk_shape], &shape)?.read(&mut feed)?;
        }
        _ => {
            return Err(Error::input(
                "the dataset's values were never written, or lie in other files; name those files",
            ));
        }
    }
    Ok(feed.finish())
}
