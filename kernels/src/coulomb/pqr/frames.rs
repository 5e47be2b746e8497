//! Finds frames: blocks of records that list the same atoms again, as a trajectory does.
//!
//! The sum over all frames is wrong, but the sum over the chains of an oligomer is right, and they
//! have the same names too. What tells them apart is that a frame repeats the serial numbers, or
//! follows an END record, or lies where the first frame lies.

use std::collections::HashMap;
use std::ops::Range;

use super::atom::Atom;
use super::choice::Choice;
use super::flaw::Flaw;
use super::record::AtomRecord;

/// The largest serial number that fits its columns. Programs go on with 0, stars or letters.
const SERIAL_MAX: u32 = 99_999;
/// A block of so many atoms is more than a molecule of solvent.
const LARGE_ATOMS: usize = 10;
/// In two real copies of a small or of a large molecule, most atoms are farther from their twins
/// than this, in Å. Stacked rings come nearest, at 3.4 Å.
const APART: [f64; 2] = [1.5, 3.0];
/// A block is compared with so many that start with the same name, which keeps the time linear.
const RIVALS_MAX: usize = 64;

/// What parts an atom from the one before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Break {
    None,
    /// TER.
    Chain,
    /// The serial numbers go back.
    Restart,
    /// END, MODEL or ENDMDL, or the start of the file.
    File,
}

/// An atom, and what is needed to recognise it again.
pub struct Site {
    pub atom: Atom,
    pub line: usize,
    /// As `Names::key`.
    pub name: u64,
    /// Goes on rising where the file's numbers have overflowed.
    serial: u32,
    /// Whether the file gave a number which 0 or 1 may follow without a new start.
    may_wrap: bool,
    gap: Break,
}

impl Site {
    pub fn new(record: &AtomRecord<'_>, line: usize, gap: Break, before: Option<&Self>) -> Self {
        let (given, name) = (record.names.serial, record.names.key());
        let before = before.filter(|_| gap != Break::File);
        let serial = match (given, before) {
            (Some(serial), None) => serial,
            (Some(serial), Some(before)) if before.serial < SERIAL_MAX => serial,
            (Some(1), Some(before)) if !before.may_wrap => 1,
            (_, before) => before.map_or(1, |before| before.serial.saturating_add(1)),
        };
        let is_restart = before.is_some_and(|before| serial < before.serial);
        let gap = if is_restart { Break::Restart } else { gap };
        let may_wrap = matches!(given, Some(0 | SERIAL_MAX));
        Self { atom: record.atom, line, name, serial, may_wrap, gap }
    }

    fn is_twin_of(&self, other: &Self) -> bool {
        (self.name, self.serial, self.atom.charge) == (other.name, other.serial, other.atom.charge)
    }
}

/// For each site, the number of its section: one of the files that were joined, or one frame.
pub fn sections(sites: &[Site]) -> Vec<u32> {
    let count = |section: &mut u32, site: &Site| {
        *section += u32::from(site.gap >= Break::Restart);
        Some(*section)
    };
    sites.iter().scan(0, count).collect()
}

/// Cuts at every break, and wherever an atom has the name of one that follows a break.
fn blocks(sites: &[&Site]) -> Vec<Range<usize>> {
    let mut names: Vec<u64> =
        sites.iter().filter(|s| s.gap != Break::None).map(|s| s.name).collect();
    names.sort_unstable();
    names.dedup();
    let is_start = |index: &usize| {
        let (site, before) = (sites[*index], sites[index - 1]);
        site.gap != Break::None
            || site.name != before.name && names.binary_search(&site.name).is_ok()
    };
    let (mut blocks, mut start) = (Vec::new(), 0);
    for end in (1..sites.len()).filter(is_start).chain([sites.len()]) {
        // The frames of a single atom have nothing between them to cut at.
        match sites[start..end].iter().all(|site| site.is_twin_of(sites[start])) {
            true => blocks.extend((start..end).map(|index| index..index + 1)),
            false => blocks.push(start..end),
        }
        start = end;
    }
    blocks
}

/// Whether the block `later` lists the atoms of `earlier` again. The two may end differently, since
/// a trajectory may be cut off, or keep only the water that is near a protein.
fn repeats(earlier: &[&Site], later: &[&Site]) -> bool {
    let mut pairs: Vec<_> =
        earlier.iter().zip(later).take_while(|(a, b)| a.name == b.name).collect();
    let is_alike = pairs.len() == earlier.len().max(later.len());
    // A frame may lack or rename an atom, as when its hydrogens were placed anew.
    if pairs.len() < earlier.len().min(later.len()) && earlier.len() >= LARGE_ATOMS {
        let rest: HashMap<_, _> = earlier[pairs.len()..].iter().map(|a| (a.name, a)).collect();
        let matched = later[pairs.len()..].iter().filter_map(|b| Some((*rest.get(&b.name)?, b)));
        pairs.extend(matched.collect::<Vec<_>>());
    }
    let pairs = || pairs.iter();
    let (shared, lengths) = (pairs().count(), [earlier.len(), later.len()]);
    let is_large = shared >= LARGE_ATOMS;
    let is_most = 2 * shared > lengths[0].max(lengths[1]) || is_large && lengths.contains(&shared);
    let near = pairs().filter(|(a, b)| a.atom.distance(&b.atom) < APART[usize::from(is_large)]);
    let overlaps = 2 * near.count() > shared;
    let is_renewed = earlier[0].serial == later[0].serial || later[0].gap == Break::File;
    // Different ligands may have the same names, such as C and H in the residue UNL.
    let agreeing = pairs().filter(|(a, b)| a.atom.charge == b.atom.charge).count();
    let is_same_molecule = is_alike && is_large || 10 * agreeing >= 9 * shared;
    overlaps && (is_most || is_large) || is_most && is_renewed && is_same_molecule
}

/// A block that is no repeat, and the number of frames that it has been found in.
struct Original {
    block: Range<usize>,
    frames: u64,
}

/// Leaves only the atoms of `frame`, counted from 1, and those that no block repeats, as a receptor
/// is beside a ligand's poses. Without a `frame`, refuses any repeat unless the user joins them.
pub fn choose(
    all: &[Site],
    frame: Option<u64>,
    choice: &Choice,
    is_kept: &mut [bool],
) -> Result<(), Flaw> {
    if frame.is_none() && choice.join {
        return Ok(());
    }
    let indices: Vec<usize> = (0..all.len()).filter(|index| is_kept[*index]).collect();
    let sites: Vec<&Site> = indices.iter().map(|index| &all[*index]).collect();
    let mut originals: Vec<Original> = Vec::new();
    let (mut by_name, mut by_serial) = (HashMap::<_, Vec<usize>>::new(), HashMap::new());
    // Each block, with its original and its frame.
    let mut found = Vec::new();
    for block in blocks(&sites) {
        let (start, own) = (sites[block.start], &sites[block.clone()]);
        let rivals = by_name.entry(start.name).or_default();
        let twin = *by_serial.entry((start.name, start.serial)).or_insert(originals.len());
        let is_repeated = |index: &usize| {
            originals.get(*index).is_some_and(|other| repeats(&sites[other.block.clone()], own))
        };
        let earlier = std::iter::once(twin).chain(rivals.iter().copied()).find(is_repeated);
        let index = earlier.unwrap_or(originals.len());
        if earlier.is_none() {
            rivals.extend((rivals.len() < RIVALS_MAX).then_some(index));
            originals.push(Original { block: block.clone(), frames: 0 });
        }
        originals[index].frames += 1;
        found.push((block, index, originals[index].frames));
    }
    let frames = originals.iter().map(|original| original.frames).max().unwrap_or(1);
    let Some(wanted) = frame else {
        let Some((block, index, _)) = found.iter().find(|(_, _, frame)| *frame > 1) else {
            return Ok(());
        };
        let remedy = match choice.model {
            None => format!("choose one of the {frames} with --model 1, or add them up"),
            Some(_) => "remove all but one, or add them up".into(),
        };
        let cause = format!(
            "the atoms from line {} on come again here, as in the frames of a trajectory; {remedy} \
             with --join",
            sites[originals[*index].block.start].line
        );
        return Err(Flaw::in_line(sites[block.start].line, cause));
    };
    if !(1..=frames).contains(&wanted) {
        let has = if frames == 1 { "only one".into() } else { format!("frames 1 to {frames}") };
        return Err(Flaw::in_file(format!("there is no model {wanted}; the file has {has}")));
    }
    // A block that is not repeated, such as a frame's own water, goes with the frame that it follows
    // in its section. Outside the frames' sections it belongs to every frame.
    let mut current = None;
    for (block, index, frame) in found {
        let outer = current.filter(|_| sites[block.start].gap < Break::Restart);
        current = if originals[index].frames > 1 { Some(frame) } else { outer };
        block.for_each(|at| is_kept[indices[at]] = current.is_none_or(|frame| frame == wanted));
    }
    Ok(())
}
