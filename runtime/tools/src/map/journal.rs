//! The results so far, as a file of lines. `docs/map.md` gives the format.
//!
//! A result belongs to a row by the row's *key*, a hash of its cells and its command. So rows may be
//! added, corrected or moved between two runs, and only new and changed ones lack a result.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use hetrun_core::Error;
use hetrun_engine::checkpoint::names::JOURNAL;
use hetrun_engine::job::attempt::Attempt;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::saver::Saver;
use super::spool::Spool;

const VERSION: u32 = 1;
/// A longer line is damaged.
const LINE_BYTES_MAX: u64 = 1 << 20;

/// What the results say of a row.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct TaskResult {
    pub(super) status: u8,
    pub(super) seconds: f64,
    pub(super) host: String,
    pub(super) device: String,
    pub(super) output: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    /// The first line. `launch` names the `hetrun launch` that started the job.
    Start {
        version: u32,
        launch: Option<String>,
    },
    Result(String, TaskResult),
    /// The last line of a job that has seen all its tasks end.
    End,
}

impl Entry {
    fn line(&self) -> Vec<u8> {
        let json = serde_json::to_string(self).expect("an entry has only text and numbers");
        format!("{:016x} {json}\n", xxh3_64(json.as_bytes())).into()
    }

    /// None if the line is damaged.
    fn parse(line: &[u8]) -> Option<Self> {
        let (checksum, json) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
        let is_intact = u64::from_str_radix(checksum, 16) == Ok(xxh3_64(json.as_bytes()));
        serde_json::from_str(json).ok().filter(|_| is_intact)
    }
}

/// Each row's key, and the row of each key.
pub(super) struct Keys {
    keys: Vec<u128>,
    /// The rows in the order of their keys.
    sorted: Vec<u32>,
}

impl Keys {
    /// From the rows' hashes. Rows that are alike are told apart by their order.
    pub(super) fn new(hashes: &[u128]) -> Self {
        let (mut keys, mut sorted) = (hashes.to_vec(), Vec::from_iter(0..hashes.len() as u32));
        sorted.sort_unstable_by_key(|row| (hashes[*row as usize], *row));
        for alike in sorted.chunk_by(|a, b| hashes[*a as usize] == hashes[*b as usize]) {
            for (count, row) in (1..).zip(&alike[1..]) {
                keys[*row as usize] =
                    xxh3_128_with_seed(&hashes[*row as usize].to_le_bytes(), count);
            }
        }
        sorted.sort_unstable_by_key(|row| keys[*row as usize]);
        Self { keys, sorted }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn of_row(&self, row: u32) -> u128 {
        self.keys[row as usize]
    }

    /// For a key in hexadecimal.
    fn row(&self, key: &str) -> Option<u32> {
        self.find(u128::from_str_radix(key, 16).ok()?)
    }

    /// The row that has this key.
    pub(super) fn find(&self, key: u128) -> Option<u32> {
        let place = self.sorted.binary_search_by_key(&key, |row| self.keys[*row as usize]);
        Some(self.sorted[place.ok()?])
    }
}

/// What a job has found in its checkpoint, beside the results that it keeps.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Inheritance {
    /// Failed tasks that are to run again.
    pub(super) retried: usize,
    /// Results that belong to no row of this table.
    pub(super) unmatched: usize,
    pub(super) damaged_lines: usize,
    /// Whether the last job ended without seeing all its tasks go.
    pub(super) may_have_tasks: bool,
}

pub(super) struct Journal {
    keys: Keys,
    lines: Spool,
    /// Where each row's line is. Empty if it has no result.
    places: Vec<Range<u64>>,
    pub(super) succeeded: usize,
    pub(super) failed: usize,
    saver: Option<Saver>,
}

impl Journal {
    /// Begins with the results in the checkpoint folder `root`, which this job must hold.
    pub(super) fn open(
        keys: Keys,
        root: Option<&Path>,
        attempt: Option<&Attempt>,
    ) -> Result<(Self, Inheritance), Error> {
        let (places, mut lines) = (vec![0..0; keys.keys.len()], Spool::new()?);
        let launch = attempt.map(|attempt| attempt.launch_id().into());
        lines.append(&Entry::Start { version: VERSION, launch }.line())?;
        let mut journal = Self { keys, lines, places, succeeded: 0, failed: 0, saver: None };
        let Some(root) = root else { return Ok((journal, Inheritance::default())) };
        let inheritance = journal.inherit(root, attempt)?;
        let length = journal.lines.flush()?;
        journal.saver = Some(Saver::start(journal.lines.file(), length, root.join(JOURNAL))?);
        Ok((journal, inheritance))
    }

    fn inherit(&mut self, root: &Path, attempt: Option<&Attempt>) -> Result<Inheritance, Error> {
        let mut found = Inheritance::default();
        // A task that failed runs again only if the user has started this job.
        let mut keeps_failures = attempt.is_some_and(|attempt| attempt.is_resubmitted);
        read(root, |entry, line| {
            found.may_have_tasks = !matches!(entry, Some(Entry::End));
            match entry {
                Some(Entry::Start { launch, .. }) => {
                    keeps_failures |=
                        attempt.is_some_and(|it| Some(it.launch_id()) == launch.as_deref());
                }
                Some(Entry::Result(key, result)) => match self.keys.row(&key) {
                    None => found.unmatched += 1,
                    Some(row) if self.has_result(row) => {}
                    Some(_) if result.status != 0 && !keeps_failures => found.retried += 1,
                    Some(row) => self.add_line(row, result.status, line)?,
                },
                Some(Entry::End) => {}
                // A job that is killed may leave half a line.
                None => found.damaged_lines += usize::from(line.ends_with(b"\n")),
            }
            Ok(true)
        })?;
        Ok(found)
    }

    pub(super) fn has_result(&self, row: u32) -> bool {
        !self.places[row as usize].is_empty()
    }

    pub(super) fn add(&mut self, row: u32, result: TaskResult) -> Result<(), Error> {
        let (key, status) = (format!("{:032x}", self.keys.of_row(row)), result.status);
        self.add_line(row, status, &Entry::Result(key, result).line())
    }

    fn add_line(&mut self, row: u32, status: u8, line: &[u8]) -> Result<(), Error> {
        self.places[row as usize] = self.lines.append(line)?;
        *(if status == 0 { &mut self.succeeded } else { &mut self.failed }) += 1;
        Ok(())
    }

    /// Passes what has been added on to the checkpoint.
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        let length = self.lines.flush()?;
        self.saver.iter().for_each(|saver| saver.extend_to(length));
        Ok(())
    }

    /// Takes no more results. Returns the saver, which may still be writing.
    pub(super) fn close(&mut self, are_tasks_gone: bool) -> Result<Option<Saver>, Error> {
        if are_tasks_gone {
            self.lines.append(&Entry::End.line())?;
        }
        self.flush().map(|()| self.saver.take())
    }

    /// The part of the rows that have a result.
    pub(super) fn share(&self) -> f64 {
        match self.places.len() {
            0 => 1.0,
            rows => (self.succeeded + self.failed) as f64 / rows as f64,
        }
    }

    pub(super) fn result(&self, row: u32) -> Result<TaskResult, Error> {
        match Entry::parse(&self.lines.read(self.places[row as usize].clone())?) {
            Some(Entry::Result(_, result)) => Ok(result),
            _ => Err(Error::failure(format!("the result of row {row} is damaged"))),
        }
    }
}

/// Refuses a journal of a later release, and one whose successes would all be dropped although its
/// job is not done. Changes nothing.
pub(super) fn examine(root: &Path, keys: &Keys, is_done: bool) -> Result<(), Error> {
    let (mut has_success, mut has_match) = (false, false);
    read(root, |entry, _| {
        if let Some(Entry::Result(key, result)) = entry {
            has_success |= result.status == 0;
            has_match |= keys.row(&key).is_some();
        }
        Ok(!has_match && !is_done)
    })?;
    if has_success && !has_match && !is_done {
        return Err(Error::input(format!(
            "the checkpoint in {} belongs to another job: none of its results is for a row of this \
             table; use another folder, or remove this one",
            root.display()
        )));
    }
    Ok(())
}

/// Whether `root` has a journal, in which no task has succeeded and no line is damaged.
pub(super) fn lacks_successes(root: &Path) -> Result<bool, Error> {
    let mut lacks_them = false;
    read(root, |entry, _| {
        lacks_them = !matches!(entry, None | Some(Entry::Result(_, TaskResult { status: 0, .. })));
        Ok(lacks_them)
    })?;
    Ok(lacks_them)
}

/// Gives `take` each line of the journal in `root` and its entry, for as long as it returns true.
fn read(
    root: &Path,
    mut take: impl FnMut(Option<Entry>, &[u8]) -> Result<bool, Error>,
) -> Result<(), Error> {
    let path = root.join(JOURNAL);
    let unreadable = |cause| Error::input(format!("cannot read {}: {cause}", path.display()));
    let mut reader = match File::open(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => BufReader::new(other.map_err(unreadable)?),
    };
    let mut line = Vec::new();
    while (&mut reader).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).map_err(unreadable)? > 0 {
        let entry = Entry::parse(&line);
        if let Some(Entry::Start { version, .. }) = entry
            && version > VERSION
        {
            return Err(Error::input(format!(
                "{} has format {version}, which needs a later hetrun than this one",
                path.display()
            )));
        }
        if !take(entry, &line)? {
            break;
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn attempt(id: &str, is_resubmitted: bool) -> Attempt {
        format!("{id},false,0,0,false,{is_resubmitted}").parse().unwrap()
    }

    /// Rows 10, 11, 11 and 12, of which the second has failed and the last has no result.
    fn saved() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let (keys, first) = (Keys::new(&[10, 11, 11, 12]), attempt("a-1", false));
        let (mut journal, _) = Journal::open(keys, Some(root.path()), Some(&first)).unwrap();
        for (row, status) in [(2, 0), (0, 0), (1, 3)] {
            let (host, device, output) = ("h".into(), "cpu:1".into(), format!("was {row}"));
            journal.add(row, TaskResult { status, seconds: 1.0, host, device, output }).unwrap();
        }
        journal.close(true).unwrap().unwrap().finish().unwrap();
        root
    }

    fn reopen(
        root: &Path,
        hashes: &[u128],
        attempt: Option<Attempt>,
    ) -> (Vec<String>, Inheritance) {
        let (mut journal, found) =
            Journal::open(Keys::new(hashes), Some(root), attempt.as_ref()).unwrap();
        journal.close(false).unwrap().unwrap().finish().unwrap();
        let output = |row| journal.result(row).map_or(String::new(), |result| result.output);
        ((0..hashes.len() as u32).map(output).collect(), found)
    }

    #[test]
    fn only_the_user_has_failed_tasks_run_again() {
        for (attempt, failed) in [
            (Some(attempt("a-2", false)), "was 1"),
            (Some(attempt("b-1", true)), "was 1"),
            (Some(attempt("b-2", false)), ""),
            (None, ""),
        ] {
            let (outputs, _) = reopen(saved().path(), &[10, 11, 11, 12], attempt);
            assert_eq!(outputs, ["was 0", failed, "was 2", ""]);
        }
    }

    #[test]
    fn results_follow_their_rows_through_an_edit() {
        let root = saved();
        let (outputs, found) = reopen(root.path(), &[13, 11, 12, 11, 11], None);
        assert_eq!(outputs, ["", "", "", "was 2", ""]);
        assert_eq!(found, Inheritance { retried: 1, unmatched: 1, ..Inheritance::default() });
        assert!(examine(root.path(), &Keys::new(&[7]), false).is_err());
        assert!(examine(root.path(), &Keys::new(&[7]), true).is_ok());
    }

    #[test]
    fn a_damaged_or_cut_line_loses_only_its_own_result() {
        let root = saved();
        let text = fs::read_to_string(root.path().join(JOURNAL)).unwrap().replace("was 2", "was 9");
        fs::write(root.path().join(JOURNAL), &text[..text.find("was 1").unwrap()]).unwrap();
        let (outputs, found) = reopen(root.path(), &[10, 11, 11, 12], Some(attempt("a-2", false)));
        assert_eq!(outputs, ["was 0", "", "", ""]);
        assert_eq!((found.damaged_lines, found.may_have_tasks), (1, true));
    }

    #[test]
    fn a_later_format_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let start = Entry::Start { version: VERSION + 1, launch: None };
        fs::write(root.path().join(JOURNAL), start.line()).unwrap();
        let refusal = examine(root.path(), &Keys::new(&[]), true).unwrap_err();
        assert!(refusal.to_string().contains("needs a later hetrun"));
    }
}
