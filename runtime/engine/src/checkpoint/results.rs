//! The results of a program's finished sums, for a later run that begins again from the top.
//!
//! Short sums are kept as well as long ones. A sum that is computed again may differ in its last
//! bits, and all later sums that are fed from it would then be unlike those that were saved.
//!
//! Each run appends to a file of its own, `hetrun-results-N`. `docs/programs.md` describes the format.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::Xxh3;

use super::names::names_in;
use crate::os::files::open_regular;

const PREFIX: &str = "hetrun-results-";
const MAGIC: &[u8; 8] = b"hetrunR1";
/// The key, the probe's length in bytes and the number of values.
const HEADER_BYTES: u64 = 32;
const CHECKSUM_BYTES: u64 = 8;
/// A record counts as at least this large, which bounds the memory of the index.
const RECORD_BYTES_MIN: u64 = 4096;
/// What was appended is synced after so long, and so at once after a long sum.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);

/// One finished sum.
pub struct Record {
    /// Empty for a sum that needs none.
    pub probe: Vec<u8>,
    pub values: Vec<f64>,
}

/// The file of an earlier run.
struct Segment {
    path: PathBuf,
    /// Where the record of each key begins.
    index: HashMap<u128, u64>,
    /// What its records count towards the limit.
    bytes: u64,
    reused: usize,
}

pub struct Results {
    earlier: Vec<Segment>,
    path: PathBuf,
    /// This run's file, once it has a record.
    file: Option<BufWriter<File>>,
    own_bytes: u64,
    limit_bytes: u64,
    synced: Instant,
}

/// The files of results in `folder`, each with its number, oldest first.
pub fn files(folder: &Path) -> Vec<(u64, PathBuf)> {
    let parse = |name: String| Some((name.strip_prefix(PREFIX)?.parse().ok()?, folder.join(name)));
    let mut found: Vec<_> = names_in(folder).into_iter().filter_map(parse).collect();
    found.sort_unstable();
    found
}

/// The key, the probe's bytes and the values' bytes.
fn parse_header(header: &[u8; HEADER_BYTES as usize]) -> (u128, u64, u64) {
    let [low, high, probe_bytes, values] = bytemuck::pod_read_unaligned::<[u64; 4]>(header);
    (u128::from(high) << 64 | u128::from(low), probe_bytes, values.saturating_mul(8))
}

fn record_bytes(probe_bytes: u64, value_bytes: u64) -> u64 {
    probe_bytes.saturating_add(value_bytes).saturating_add(HEADER_BYTES + CHECKSUM_BYTES)
}

fn checksum(parts: [&[u8]; 3]) -> [u8; CHECKSUM_BYTES as usize] {
    let mut hash = Xxh3::new();
    parts.into_iter().for_each(|part| hash.update(part));
    hash.digest().to_le_bytes()
}

impl Segment {
    /// Lists the records, up to one that a crash has cut short.
    fn open(path: PathBuf) -> io::Result<Self> {
        let file = open_regular(&path)?;
        let (length, mut reader) = (file.metadata()?.len(), BufReader::new(file));
        let (mut magic, mut header) = ([0; MAGIC.len()], [0; HEADER_BYTES as usize]);
        reader.read_exact(&mut magic)?;
        let mut own = Self { path, index: HashMap::new(), bytes: 0, reused: 0 };
        let mut at = MAGIC.len() as u64;
        while magic == *MAGIC && reader.read_exact(&mut header).is_ok() {
            let (key, probe_bytes, value_bytes) = parse_header(&header);
            let bytes = record_bytes(probe_bytes, value_bytes);
            if value_bytes == 0 || bytes > length.saturating_sub(at) {
                break;
            }
            own.index.insert(key, at);
            (own.bytes, at) = (own.bytes + bytes.max(RECORD_BYTES_MIN), at + bytes);
            reader.seek_relative((bytes - HEADER_BYTES) as i64)?;
        }
        Ok(own)
    }

    /// None unless the record is intact, and has so many `values`.
    fn read(&self, key: u128, values: usize) -> Option<Record> {
        let (mut at, file) = (*self.index.get(&key)?, open_regular(&self.path).ok()?);
        let length = file.metadata().ok()?.len();
        let mut next = |bytes: &mut [u8]| {
            at += bytes.len() as u64;
            file.read_exact_at(bytes, at - bytes.len() as u64).ok()
        };
        let (mut header, mut saved) = ([0; HEADER_BYTES as usize], [0; CHECKSUM_BYTES as usize]);
        next(&mut header)?;
        let (found, probe_bytes, value_bytes) = parse_header(&header);
        if (found, value_bytes) != (key, 8 * values as u64) || probe_bytes > length {
            return None;
        }
        let (mut probe, mut values) = (vec![0; probe_bytes as usize], vec![0.0; values]);
        next(&mut probe)?;
        next(bytemuck::cast_slice_mut(&mut values))?;
        next(&mut saved)?;
        let is_intact = saved == checksum([&header, &probe, bytemuck::cast_slice(&values)]);
        is_intact.then_some(Record { probe, values })
    }
}

impl Results {
    /// Those in `folder`, which together may take `limit_bytes`, and half of the disk's free space.
    pub fn open(folder: &Path, limit_bytes: u64) -> Self {
        let found = files(folder);
        let number = found.last().map_or(1, |(latest, _)| latest.saturating_add(1));
        let earlier: Vec<_> = found.into_iter().flat_map(|(_, path)| Segment::open(path)).collect();
        let taken: u64 = earlier.iter().map(|segment| segment.bytes).sum();
        let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
        let room = disk.map_or(u64::MAX, |disk| (taken + disk.f_bavail * disk.f_frsize) / 2);
        Self {
            earlier,
            path: folder.join(format!("{PREFIX}{number}")),
            file: None,
            own_bytes: 0,
            limit_bytes: limit_bytes.min(room),
            synced: Instant::now(),
        }
    }

    /// What an earlier run has kept under `key`, if that has so many `values`.
    pub fn find(&mut self, key: u128, values: usize) -> Option<Record> {
        self.earlier
            .iter_mut()
            .rev()
            .find_map(|segment| segment.read(key, values).inspect(|_| segment.reused += 1))
    }

    /// Removes all that earlier runs have kept.
    pub fn discard_earlier(&mut self) {
        self.earlier.drain(..).for_each(|segment| drop(fs::remove_file(segment.path)));
    }

    /// Fails at the limit. After a failure, no more may be added.
    pub fn add(&mut self, key: u128, probe: &[u8], values: &[f64]) -> io::Result<()> {
        let sizes = [probe.len(), values.len()].map(|count| (count as u64).to_le_bytes());
        let header = [&key.to_le_bytes(), sizes.as_flattened()].concat();
        let parts = [&header, probe, bytemuck::cast_slice(values)];
        self.reserve(record_bytes(probe.len() as u64, size_of_val(values) as u64))?;
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let file = none.insert(BufWriter::new(File::create(&self.path)?));
                file.write_all(MAGIC).map(|()| file)?
            }
        };
        parts.into_iter().try_for_each(|part| file.write_all(part))?;
        file.write_all(&checksum(parts))?;
        file.flush()?;
        if self.synced.elapsed() > SYNC_INTERVAL {
            file.get_ref().sync_data()?;
            self.synced = Instant::now();
        }
        Ok(())
    }

    fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        self.own_bytes += bytes.max(RECORD_BYTES_MIN);
        let fits = |own: &Self| {
            own.own_bytes + own.earlier.iter().map(|it| it.bytes).sum::<u64>() <= own.limit_bytes
        };
        if !fits(self) {
            // A program that restarts from files of its own has skipped most of what was kept.
            let is_spent = |segment: &mut Segment| 2 * segment.reused < segment.index.len();
            self.earlier.extract_if(.., is_spent).for_each(|it| drop(fs::remove_file(it.path)));
        }
        let limit = crate::os::format::bytes(self.limit_bytes as f64);
        fits(self).then_some(()).ok_or_else(|| io::Error::other(format!("they may take {limit}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(results: &mut Results, key: u128) -> Option<Vec<f64>> {
        results.find(key, 2).map(|record| record.values)
    }

    #[test]
    fn a_damaged_file_gives_the_right_values_or_none() {
        let folder = tempfile::tempdir().unwrap();
        let mut results = Results::open(folder.path(), u64::MAX);
        (1..=3).for_each(|key| results.add(key, b"probe", &[key as f64, 0.5]).unwrap());
        let whole = fs::read(&results.path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x81;
            for damaged in [&flipped, &whole[..at]] {
                fs::write(&results.path, damaged).unwrap();
                let mut later = Results::open(folder.path(), u64::MAX);
                let found = [1, 2, 3].map(|key| values(&mut later, key));
                for (key, found) in (1..).zip(&found) {
                    assert!(found.as_ref().is_none_or(|it| *it == [f64::from(key), 0.5]));
                }
                assert!(found.contains(&None));
                assert!(found[0].is_some() || at < whole.len() / 2);
            }
        }
    }

    #[test]
    fn at_the_limit_only_what_a_run_has_skipped_makes_room() {
        for (reused, has_room) in [(1, true), (4, false)] {
            let folder = tempfile::tempdir().unwrap();
            let open = || Results::open(folder.path(), 4 * RECORD_BYTES_MIN);
            let mut first = open();
            (1..=4).for_each(|key| first.add(key, b"", &[1.0, 2.0]).unwrap());
            assert!(first.add(5, b"", &[1.0, 2.0]).is_err());
            let mut second = open();
            assert!((1..=reused).all(|key| values(&mut second, key).is_some()));
            assert_eq!(second.add(5, b"", &[1.0, 2.0]).is_ok(), has_room);
            assert_eq!(values(&mut open(), 2).is_none(), has_room);
        }
    }
}
