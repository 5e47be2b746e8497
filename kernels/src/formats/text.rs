//! Reads text files as people save them: gzipped or not, in UTF-8 or UTF-16, with any line ends.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use hetrun::Error;

/// No record of a format with fixed fields comes near this.
const LINE_BYTES_MAX: usize = 1 << 16;
const BUFFER_BYTES: usize = 1 << 16;

/// The bytes of `source`, unpacked if they are gzipped.
///
/// Goes by the first bytes and not by a file's name, which browsers often get wrong.
pub fn decompressed<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut raw = BufReader::with_capacity(BUFFER_BYTES, source);
    Ok(match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(raw)),
        _ => Box::new(raw),
    })
}

/// Why reading failed, in a user's words.
pub fn describe(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::input("the compressed data are cut off"),
        _ => Error::input(error.to_string()),
    }
}

/// One line, without its end.
pub struct Line<'a> {
    pub text: &'a str,
    /// False for a last line that the file ends in.
    pub is_terminated: bool,
}

/// A file, read once from start to end, so that it may be a pipe.
pub struct Lines<'a> {
    reader: BufReader<Box<dyn Read + 'a>>,
    bytes: Vec<u8>,
    bytes_max: usize,
    number: usize,
    follows_carriage_return: bool,
}

impl<'a> Lines<'a> {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(File::open(path)?)
    }

    pub fn new(source: impl Read + 'a) -> io::Result<Self> {
        let plain = decompressed(source)?;
        let utf8 =
            DecodeReaderBytesBuilder::new().encoding(Some(UTF_8)).bom_override(true).build(plain);
        let reader = BufReader::with_capacity(BUFFER_BYTES, Box::new(utf8) as Box<dyn Read>);
        let (bytes, bytes_max) = (Vec::new(), LINE_BYTES_MAX);
        Ok(Self { reader, bytes, bytes_max, number: 0, follows_carriage_return: false })
    }

    /// Sets the length past which a line is refused.
    pub fn limited_to(self, bytes_max: usize) -> Self {
        Self { bytes_max, ..self }
    }

    /// The number of the line that was read last, or that could not be read, from 1.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The next line. Bytes that are not UTF-8, as in an old file's remarks, are replaced.
    pub fn next_line(&mut self) -> Result<Option<Line<'_>>, Error> {
        self.number += 1;
        let is_terminated = self.read_line().map_err(describe)?;
        if memchr::memchr(0, &self.bytes).is_some() {
            return Err(Error::input(
                "it holds NUL bytes, so this is not a text file, or it is damaged",
            ));
        }
        // Files that were joined end to end have a byte-order mark at each seam.
        let text = str::from_utf8(&self.bytes).map_err(|error| Error::input(error.to_string()))?;
        let text = text.trim_start_matches('\u{feff}');
        Ok((is_terminated || !text.is_empty()).then_some(Line { text, is_terminated }))
    }

    /// Tells whether the line had an end.
    fn read_line(&mut self) -> io::Result<bool> {
        self.bytes.clear();
        if std::mem::take(&mut self.follows_carriage_return)
            && self.reader.fill_buf()?.starts_with(b"\n")
        {
            self.reader.consume(1);
        }
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            self.bytes.extend(&buffer[..length]);
            self.follows_carriage_return = buffer.get(length) == Some(&b'\r');
            self.reader.consume(length + usize::from(end.is_some()));
            if self.bytes.len() > self.bytes_max {
                return Err(io::Error::other(format!(
                    "it is longer than {} bytes",
                    self.bytes_max
                )));
            }
            if end.is_some() || length == 0 {
                return Ok(end.is_some());
            }
        }
    }
}
