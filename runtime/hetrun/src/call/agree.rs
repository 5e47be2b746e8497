//! Makes sure that all ranks mean the same sum, and counts its rows.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use hetrun_compiler::RunTime;
use hetrun_core::{Error, Join};
use hetrun_engine::master::ending::Stop;
use hetrun_engine::protocol::Comm;
use xxhash_rust::xxh3::xxh3_64;

use super::settings::{GpuSource, LocalRows, Place, Settings};

/// The items or the targets of all ranks.
#[derive(Clone)]
pub(crate) struct AgreedRows {
    pub(crate) count: usize,
    pub(crate) row_bytes: usize,
    /// The rows that this rank has passed.
    pub(crate) own: Range<usize>,
    /// The rows that each rank has to send, if any are sent.
    pub(crate) counts: Option<Vec<usize>>,
    /// Whether every rank has a copy from an earlier call that is up to date.
    pub(crate) is_resident: bool,
}

/// The sum that the ranks have agreed on.
pub(crate) struct Agreement {
    pub(crate) items: AgreedRows,
    pub(crate) targets: Option<AgreedRows>,
    /// The same for sums that take the same time for an item.
    pub(crate) key: u64,
}

impl Agreement {
    /// Whether the sum has no terms at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.items.count == 0 || self.targets.as_ref().is_some_and(|table| table.count == 0)
    }
}

/// Takes what the ranks must have in common, to hash it or to show it.
trait Facts {
    fn add(&mut self, name: &str, value: impl Hash + Debug);
}

impl Facts for DefaultHasher {
    fn add(&mut self, _: &str, value: impl Hash + Debug) {
        value.hash(self);
    }
}

impl Facts for Vec<String> {
    fn add(&mut self, name: &str, value: impl Hash + Debug) {
        self.push(format!("{name}: {value:?}").replace('"', ""));
    }
}

/// All that the ranks must have in common, and that their program depends on.
fn list_common(sum: &Settings<'_>, facts: &mut impl Facts) {
    facts.add("outputs", sum.outputs);
    facts.add("type", sum.output_type);
    facts.add("reduction", sum.fold.reduction);
    facts.add("item outputs", sum.item_outputs);
    facts.add("input", sum.items.place);
    facts.add("item bytes", sum.items.row_bytes());
    facts.add("registered input", sum.items.registration.is_some());
    facts.add("state bytes", sum.state.len());
    facts.add("tiled", sum.is_tiled);
    facts.add("to root", sum.is_for_root);
    facts.add("bits of the bound", sum.bound.map(f64::to_bits));
    facts.add("GPU scatter", sum.gpu.map(|source| matches!(source, GpuSource::Scatter(_))));
    facts.add("hash of the source", sum.source.map(|_| sum.kind));
    facts.add("parameters", &sum.source_options.parameters);
    facts.add("strict math", sum.source_options.strict_math);
    facts.add("fast math", sum.source_options.fast_math);
    facts.add("values", sum.source_options.values);
    facts.add("indices", sum.source_options.has_indices);
    facts.add("dimensions", sum.source_options.dimensions);
    let RunTime { settings, arrays, cutoff, periods } = &sum.source_options.run_time;
    facts.add("settings", settings.iter().map(|it| &it.name).collect::<Vec<_>>());
    facts.add("arrays", arrays.iter().map(|it| &it.name).collect::<Vec<_>>());
    facts.add("a cut-off", cutoff.is_some());
    facts.add("number of periods", periods.len());
    facts.add("targets", sum.targets.map(|rows| rows.place));
    facts.add("target bytes", sum.targets.map_or(0, |rows| rows.row_bytes()));
    facts.add("registered targets", sum.targets.is_some_and(|rows| rows.registration.is_some()));
    facts.add("one array for both", sum.has_one_array());
}

/// The rest: the numbers of rows that every rank passes in full, and the run-time values.
fn list_values(sum: &Settings<'_>, facts: &mut impl Facts) {
    let count =
        |rows: LocalRows<'_>| if rows.place == Place::Everywhere { rows.count() } else { 0 };
    facts.add("items", count(sum.items));
    facts.add("number of targets", sum.targets.map_or(0, count));
    let RunTime { settings, arrays, cutoff, periods } = &sum.source_options.run_time;
    let show =
        |values: &mut dyn Iterator<Item = &f64>| values.map(f64::to_string).collect::<Vec<_>>();
    facts.add("values of the settings", show(&mut settings.iter().map(|it| &it.value)));
    let hashes = arrays.iter().map(|it| (it.shape.columns, xxh3_64(&it.bytes)));
    facts.add("columns and hashes of the arrays", hashes.collect::<Vec<_>>());
    facts.add("cut-off", show(&mut cutoff.iter()));
    facts.add("periods", show(&mut periods.iter()));
}

/// Takes one small reduction unless something is wrong, and one more for spread rows that are not
/// resident. If any rank has a `stop`, for the walltime or for its launch, all stop. `runtime` is the ID of the caller.
pub(crate) fn on_sum(
    comm: &mut Comm,
    sum: Result<&Settings<'_>, Error>,
    runtime: u64,
    stop: Option<Stop>,
) -> Result<Agreement, Error> {
    // Each word is joined by its maximum. That of a value and that of its complement show whether
    // all ranks have the same value.
    let stop = stop.map_or(0, |stop| if stop == Stop::Walltime { 2 } else { 1 });
    let mut words = [u64::MAX, u64::MAX, stop, 0, 0, 0, 0, 0, 0, 0];
    if let Ok(sum) = sum {
        let mut common = DefaultHasher::new();
        list_common(sum, &mut common);
        let mut key = common.clone();
        list_values(sum, &mut common);
        (sum.name, sum.kind).hash(&mut key);
        let of_root = |word: u64| if comm.is_master() { word } else { 0 };
        [words[0], words[1], words[3]] = [common.finish(), !common.finish(), of_root(key.finish())];
        for (rows, own) in [sum.items].iter().chain(&sum.targets).zip(words[4..].chunks_mut(3)) {
            let transfer = rows
                .registration
                .and_then(|it| it.transfer(runtime, rows.row_bytes()))
                .unwrap_or(0);
            own.copy_from_slice(&[of_root(rows.count() as u64), transfer, !transfer]);
        }
    }
    let joined = greatest(comm, &words)?;
    if joined[0] != !joined[1] {
        let sum = comm.agree(sum)?;
        return Err(explain_difference(comm, sum)?);
    } else if joined[2] != 0 {
        return Err(if joined[2] == 2 { Stop::Walltime } else { Stop::Pause }.to_error());
    }
    let sum = sum?;
    let items = count_rows(comm, &sum.items, &joined[4..])?;
    let targets = match &sum.targets {
        Some(_) if sum.has_one_array() => Some(items.clone()),
        Some(rows) => Some(count_rows(comm, rows, &joined[7..])?),
        None => None,
    };
    let key = joined[3].wrapping_add(targets.as_ref().map_or(0, |table| table.count as u64));
    Ok(Agreement { items, targets, key })
}

fn greatest(comm: &mut Comm, words: &[u64]) -> Result<Vec<u64>, Error> {
    let joined =
        comm.all_reduce(words.iter().copied().map(f64::from_bits).collect(), Join::MaxBits)?;
    Ok(joined.into_iter().map(f64::to_bits).collect())
}

fn explain_difference(comm: &mut Comm, sum: &Settings<'_>) -> Result<Error, Error> {
    let mut own = Vec::new();
    list_common(sum, &mut own);
    list_values(sum, &mut own);
    let all = comm.exchange(&own)?;
    let rank = all.iter().position(|other| *other != all[0]).unwrap_or(0);
    let (first, other): (Vec<_>, Vec<_>) =
        all[0].iter().cloned().zip(all[rank].clone()).filter(|(a, b)| a != b).unzip();
    Ok(Error::input(format!(
        "the ranks describe different sums: rank 0 has {}, but rank {rank} has {}",
        first.join(", "),
        other.join(", ")
    )))
}

/// `joined` begins with rank 0's count, and the greatest number of a transfer and of its complement.
fn count_rows(comm: &mut Comm, rows: &LocalRows<'_>, joined: &[u64]) -> Result<AgreedRows, Error> {
    let (row_bytes, rank) = (rows.row_bytes(), comm.rank());
    let resident = rows.registration.filter(|_| joined[1] != 0 && joined[1] == !joined[2]);
    if let Some((count, own)) =
        resident.and_then(|it| it.lock().as_ref().map(|it| (it.count, it.own.clone())))
    {
        return Ok(AgreedRows { count, row_bytes, own, counts: None, is_resident: true });
    }
    if rows.place == Place::Everywhere || comm.size() == 1 {
        let count = rows.count();
        return Ok(AgreedRows {
            count,
            row_bytes,
            own: 0..count,
            counts: None,
            is_resident: false,
        });
    }
    let mut counts = vec![0; comm.size()];
    if rows.place == Place::Root {
        counts[0] = joined[0];
    } else {
        counts[rank] = rows.count() as u64;
        counts = greatest(comm, &counts)?;
    }
    let counts: Vec<usize> = counts.into_iter().map(|count| count as usize).collect();
    let first: usize = counts[..rank].iter().sum();
    let own = if counts[rank] > 0 { first..first + counts[rank] } else { 0..0 };
    Ok(AgreedRows {
        count: counts.iter().sum(),
        row_bytes,
        own,
        counts: Some(counts),
        is_resident: false,
    })
}
