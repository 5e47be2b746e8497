//! Reads an array from start to end, with little of it in memory.

use std::io::{self, Read};

use hetrun::Error;

use super::header::Header;
use crate::formats::array::Feed;
use crate::formats::stored::Stored;
use crate::formats::table::{Selection, Sink, Table};
use crate::formats::text::describe;

/// `whole` has the bytes of `stream`, if they lie in a file as they are.
pub fn read(
    mut stream: impl Read,
    whole: Option<Stored>,
    selection: &Selection,
    sink: &mut dyn Sink,
) -> Result<Table, Error> {
    let Header { shape, is_by_column, bytes: start } = Header::read(&mut stream)?;
    let data = whole.map(|whole| whole.part(start, usize::MAX));
    data.iter().try_for_each(|data| shape.check_length(data.len()))?;
    let mut feed = Feed::new(&shape, selection, sink)?;
    let check_end = |stream: &mut dyn Read, bytes: usize| {
        shape.check_length(bytes + io::copy(stream, &mut io::sink()).map_err(describe)? as usize)
    };
    match (is_by_column, data) {
        (true, Some(data)) => feed.add_strips(&data, shape.members[0].dtype.bytes)?,
        (true, None) => {
            let data = Stored::copy_of(stream.by_ref().take(shape.bytes() as u64))?;
            check_end(&mut stream, data.len())?;
            feed.add_strips(&data, shape.members[0].dtype.bytes)?;
        }
        (false, data) => {
            data.inspect(|data| feed.offer(data));
            let bytes = feed.add_stream(&mut stream)?;
            check_end(&mut stream, bytes)?;
        }
    }
    Ok(feed.finish())
}
