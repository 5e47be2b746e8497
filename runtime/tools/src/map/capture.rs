//! Takes in a task's stdout and stderr, in bounded memory and bounded space on disk.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::path::PathBuf;

/// A spreadsheet's cell holds 32,767 characters.
const OUTPUT_BYTES_MAX: usize = 32_000;
/// How much of a failed task's stderr is shown.
const TAIL_BYTES: usize = 600;
const TAIL_LINES: usize = 3;

/// One of the two streams.
pub(super) struct Stream {
    /// None after its end.
    pub(super) pipe: Option<PipeReader>,
    pub(super) log: Option<Log>,
}

impl Stream {
    /// Reads once from a pipe that is ready, and returns what has come.
    pub(super) fn read<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        match self.pipe.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(count @ 1..)) => {
                self.log.iter_mut().for_each(|log| log.write(&buffer[..count]));
                return &buffer[..count];
            }
            Some(Err(cause)) if cause.kind() == io::ErrorKind::Interrupted => {}
            _ => self.pipe = None,
        }
        &[]
    }
}

/// A file under `--log-dir`. It is made at the first byte, so silent tasks leave none.
pub(super) struct Log {
    path: PathBuf,
    file: Option<File>,
    room_bytes: u64,
    /// Why it takes no more.
    pub(super) omission: Option<String>,
}

impl Log {
    pub(super) fn new(path: PathBuf, room_bytes: u64) -> Self {
        Self { path, file: None, room_bytes, omission: None }
    }

    fn write(&mut self, bytes: &[u8]) {
        if self.omission.is_some() {
            return;
        }
        let kept = &bytes[..self.room_bytes.min(bytes.len() as u64) as usize];
        self.room_bytes -= kept.len() as u64;
        let cause = match self.append(kept) {
            Ok(()) if kept.len() == bytes.len() => return,
            Ok(()) => "it has reached --log-limit".into(),
            Err(cause) => cause.to_string(),
        };
        self.omission = Some(format!("{} is cut short: {cause}", self.path.display()));
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => File::options().create(true).append(true).open(&self.path)?,
        };
        self.file.insert(file).write_all(bytes)
    }
}

/// The last line of a stream that is not blank. A carriage return ends a line too, as in a progress bar.
#[derive(Default)]
pub(super) struct LastLine {
    ended: Line,
    open: Line,
}

#[derive(Default)]
struct Line {
    start: Vec<u8>,
    is_cut: bool,
    has_text: bool,
}

impl Line {
    fn push(&mut self, bytes: &[u8]) {
        let room = OUTPUT_BYTES_MAX - self.start.len();
        self.is_cut |= bytes.len() > room;
        self.has_text |= !bytes.trim_ascii().is_empty();
        self.start.extend(&bytes[..bytes.len().min(room)]);
    }
}

fn is_end(byte: &u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

impl LastLine {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        let mut parts = bytes.split(is_end);
        self.open.push(parts.next().unwrap_or_default());
        let Some(rest) = parts.next_back() else { return };
        let mut line = std::mem::take(&mut self.open);
        if let Some(later) = parts.rfind(|part| !part.trim_ascii().is_empty()) {
            line = Line::default();
            line.push(later);
        }
        if line.has_text {
            self.ended = line;
        }
        self.open.push(rest);
    }

    /// The line, and what to say if it is not whole.
    pub(super) fn finish(&self) -> (String, Option<String>) {
        let Line { start, is_cut, .. } = if self.open.has_text { &self.open } else { &self.ended };
        let cut = || format!("its output is cut to {OUTPUT_BYTES_MAX} bytes; --log-dir keeps more");
        (printable(start) + if *is_cut { "…" } else { "" }, is_cut.then(cut))
    }
}

/// The end of a stream.
#[derive(Default)]
pub(super) struct Tail(Vec<u8>);

impl Tail {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// Its last lines, each indented on a new line.
    pub(super) fn lines(&self) -> String {
        let lines: Vec<_> = self.0.split(is_end).filter(|it| !it.trim_ascii().is_empty()).collect();
        let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
        last.iter().map(|line| format!("\n  {}", printable(line))).collect()
    }
}

/// Replaces what is not UTF-8, and the control characters that a terminal would obey.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|it: char| it.is_control() && it != '\t', "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_last_line_does_not_depend_on_how_it_arrives(
            parts in prop::collection::vec("[ab \r\n]{0,5}", 0..8),
        ) {
            let mut line = LastLine::default();
            parts.iter().for_each(|part| line.push(part.as_bytes()));
            let whole = parts.concat().replace("\r\n", "\n").replace('\r', "\n");
            let last = whole.lines().rfind(|line| !line.trim().is_empty());
            prop_assert_eq!(line.finish(), (last.unwrap_or("").into(), None));
        }
    }

    #[test]
    fn only_a_last_line_that_is_too_long_is_cut() {
        let mut line = LastLine::default();
        (0..10).for_each(|_| line.push(&[b'x'; 9000]));
        assert_eq!(line.finish().0, "x".repeat(32_000) + "…");
        line.push(b"\n\x1b[0m\xff\tok\n");
        assert_eq!(line.finish(), ("\u{fffd}[0m\u{fffd}\tok".into(), None));
    }
}
