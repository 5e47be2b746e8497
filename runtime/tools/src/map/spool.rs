//! A temporary file that only grows. The rows and their results lie in such files, so that the
//! master's memory does not depend on their length.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use hetrun_core::Error;

const BUFFER_BYTES: usize = 1 << 16;

pub(super) struct Spool {
    file: Arc<File>,
    written: u64,
    buffer: Vec<u8>,
}

fn explain(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::failure(format!(
        "cannot use a temporary file in {}: {cause}; set TMPDIR to another folder",
        folder.display()
    ))
}

impl Spool {
    pub(super) fn new() -> Result<Self, Error> {
        let file = Arc::new(tempfile::tempfile().map_err(explain)?);
        Ok(Self { file, written: 0, buffer: Vec::new() })
    }

    /// Returns where the bytes will lie after [`Self::flush`].
    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>, Error> {
        let start = self.written + self.buffer.len() as u64;
        self.buffer.extend(bytes);
        if self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
        }
        Ok(start..start + bytes.len() as u64)
    }

    /// Returns the length of the file.
    pub(super) fn flush(&mut self) -> Result<u64, Error> {
        self.file.write_all_at(&self.buffer, self.written).map_err(explain)?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(self.written)
    }

    pub(super) fn read(&self, place: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.read_exact_at(&mut bytes, place.start).map_err(explain)?;
        Ok(bytes)
    }

    /// For another thread to read.
    pub(super) fn file(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }
}
