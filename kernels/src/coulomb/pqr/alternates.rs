//! Alternate locations: a crystal structure may give an atom twice, under the letters A and B.

use std::collections::{HashMap, HashSet};

use super::choice::Location;
use super::flaw::Flaw;
use super::frames::{self, Site};
use super::record::AtomRecord;

/// Two atoms are never nearer than this, in Å, unless they are bonded or are one atom.
const CONTACT: f64 = 1.5;
/// No bond is as short as this.
const BOND_MIN: f64 = 0.7;
/// An atom's locations are at most so many records apart.
const RESIDUE_RECORDS: usize = 32;

/// An atom with a letter before its residue's name. `NALA` and `TIP3` look like that too, so only
/// a second letter for the same atom proves that there are alternate locations.
#[derive(Clone, Copy)]
struct Lettered {
    site: usize,
    letter: u8,
    atom: u64,
    residue: u64,
    residue_name: u64,
}

#[derive(Default)]
pub struct Alternates(Vec<Lettered>);

impl Alternates {
    /// `site` is the record's index among the sites.
    pub fn observe(&mut self, AtomRecord { names, .. }: &AtomRecord<'_>, site: usize) {
        self.0.extend(names.location.map(|letter| Lettered {
            site,
            letter,
            atom: names.atom_key(),
            residue: names.residue_key(),
            residue_name: names.residue_name_key(),
        }));
    }

    /// The kept atoms with a letter, and those without one that lie beside such a twin. Some programs
    /// leave the first location blank, so those count as A, or as B beside an A.
    fn locations(&self, sites: &[Site], is_kept: &[bool]) -> Vec<Lettered> {
        let mut all = Vec::new();
        for atom in self.0.iter().filter(|atom| is_kept[atom.site]) {
            let (own, name) = (&sites[atom.site], sites[atom.site].name ^ u64::from(atom.letter));
            let mut near = atom.site.saturating_sub(RESIDUE_RECORDS)
                ..sites.len().min(atom.site + RESIDUE_RECORDS);
            let blank = near.find(|&at| {
                sites[at].name == name
                    && is_kept[at]
                    && sites[at].atom.distance(&own.atom) < CONTACT
            });
            let letter = if atom.letter == b'A' { b'B' } else { b'A' };
            all.extend(
                blank.map(|site| Lettered { site, letter, ..*atom }).into_iter().chain([*atom]),
            );
        }
        all
    }

    /// Leaves only the `wanted` location of each residue that has several, or the residue's first
    /// location if it lacks that one.
    pub fn choose(
        &self,
        sites: &[Site],
        wanted: Option<Location>,
        is_kept: &mut [bool],
    ) -> Result<(), Flaw> {
        let lettered = self.locations(sites, is_kept);
        if wanted == Some(Location::All) || lettered.iter().all(|a| a.letter == lettered[0].letter)
        {
            return Ok(());
        }
        let sections = frames::sections(sites);
        let residue = |atom: &Lettered| (sections[atom.site], atom.residue);
        // For each residue with several locations, the letter to keep.
        let (mut firsts, mut kept) = (HashMap::new(), HashMap::new());
        let mut letters = HashSet::new();
        for atom in &lettered {
            let first: &Lettered = firsts.entry((residue(atom), atom.atom)).or_insert(atom);
            let (a, b) = (&sites[first.site], &sites[atom.site]);
            let is_usual =
                |atom: &Lettered| matches!(atom.letter, b'A'..=b'H' | b'a'..=b'h' | b'1'..=b'9');
            let is_same_kind =
                first.residue_name == atom.residue_name && is_usual(first) && is_usual(atom);
            if first.letter == atom.letter || !(is_same_kind || a.atom.distance(&b.atom) < CONTACT)
            {
                continue;
            }
            let Some(Location::Letter(wanted)) = wanted else {
                let [one, other] = [first.letter, atom.letter].map(char::from);
                let cause = format!(
                    "this is the atom of line {} again, at the alternate location {other}; choose \
                     one with --altloc {one} or --altloc {other}, or add them up with --altloc all",
                    a.line
                );
                return Err(Flaw::in_line(b.line, cause));
            };
            letters.extend([first.letter, atom.letter]);
            let letter = kept.entry(residue(atom)).or_insert(first.letter);
            if [first.letter, atom.letter].contains(&wanted) {
                *letter = wanted;
            }
        }
        if let Some(Location::Letter(wanted)) = wanted
            && !(letters.is_empty() || letters.contains(&wanted))
        {
            return Err(Flaw::in_file(format!(
                "no atom has the alternate location {}",
                char::from(wanted)
            )));
        }
        for atom in lettered.iter().filter(|atom| letters.contains(&atom.letter)) {
            is_kept[atom.site] =
                kept.get(&residue(atom)).is_none_or(|letter| *letter == atom.letter);
        }
        Ok(())
    }
}

/// Refuses two records of one atom in nearly one place, as when a program has dropped the letters.
pub fn refuse_unlettered(sites: &[Site], is_kept: &[bool]) -> Result<(), Flaw> {
    for (at, site) in sites.iter().enumerate().filter(|(at, _)| is_kept[*at]) {
        let near = at.saturating_sub(RESIDUE_RECORDS)..sites.len().min(at + RESIDUE_RECORDS);
        let mut twins = near.filter(|&k| k != at && sites[k].name == site.name && is_kept[k]);
        // Point charges that all have one name may lie as near as they like.
        if let Some(other) = twins.next().filter(|&other| other < at && twins.next().is_none())
            && sites[other].atom.charge == site.atom.charge
            && sites[other].atom.distance(&site.atom) < BOND_MIN
        {
            let cause = format!(
                "this is the atom of line {} again, in nearly the same place; remove one of them, or \
                 add them up with --altloc all",
                sites[other].line
            );
            return Err(Flaw::in_line(site.line, cause));
        }
    }
    Ok(())
}
