//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::io;

use hetrun::Error;
use zip::{CompressionMethod, ZipArchive};

use super::array::choose;
use super::npy;
use super::stored::Stored;
use super::table::{Selection, Sink, Table};
use super::text::describe;

/// An archive with no file in it starts with its end.
pub fn is_start(start: &[u8]) -> bool {
    matches!(start, [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..])
}

/// Reads the array of that `name`, or the only one.
pub fn read(
    file: &Stored,
    name: Option<&str>,
    selection: &Selection,
    sink: &mut dyn Sink,
) -> Result<Table, Error> {
    let unreadable = |cause| {
        Error::input(format!(
            "this zip archive is damaged, cut off or of an unusual kind ({cause})"
        ))
    };
    let mut archive = ZipArchive::new(file.clone()).map_err(unreadable)?;
    let names = archive.file_names().flatten();
    // The Finder adds a twin with the attributes of each file that it packs.
    let names = names.filter(|name| !name.starts_with("__MACOSX/"));
    let names: Vec<String> = names.filter_map(|it| Some(it.strip_suffix(".npy")?.into())).collect();
    if names.is_empty() {
        return Err(Error::input(
            "this is a zip archive without a NumPy array, such as .xlsx or .ods; save the table as \
             CSV or with numpy.save",
        ));
    }
    let name = choose(&names, name, "array")?;
    let mut entry = archive.by_name(&format!("{name}.npy")).map_err(unreadable)?;
    let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
    let whole = start.map(|start| file.part(start as usize, entry.compressed_size() as usize));
    let table = npy::read(&mut entry, whole, selection, sink)?;
    // The checksum is compared at the end.
    io::copy(&mut entry, &mut io::sink()).map_err(describe)?;
    Ok(table)
}
