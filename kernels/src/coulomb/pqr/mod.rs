//! Reads PQR files: PDB records with a charge and a radius after the coordinates.

mod alternates;
mod atom;
mod choice;
mod flaw;
mod frames;
#[cfg(test)]
mod fuzz;
mod models;
mod names;
mod occupancy;
mod record;
#[cfg(test)]
mod tests;

use std::path::Path;

use hetrun::Error;

use self::alternates::Alternates;
pub use self::atom::{Atom, COORDINATE_MAX};
pub use self::choice::Choice;
use self::choice::Location;
use self::flaw::Flaw;
use self::frames::{Break, Site};
use self::models::Models;
use self::occupancy::Occupancies;
use self::record::{AtomRecord, Record};
use crate::arguments::cannot_read;
use crate::formats::text::Lines;

const ATOMS_MAX: usize = 50_000_000;
/// After this many radii with equally many decimals, a shorter last one has been cut.
const PATTERN_ATOMS: usize = 10;

/// Reads the chosen atoms, which are never none. An error names the file and the line.
pub fn read(path: &Path, choice: &Choice) -> Result<Vec<Atom>, Error> {
    let lines = Lines::open(path).map_err(cannot_read(path))?;
    parse(lines, choice).map_err(|flaw| flaw.into_error(path))
}

fn parse(mut lines: Lines<'_>, choice: &Choice) -> Result<Vec<Atom>, Flaw> {
    let mut models = Models::default();
    let (mut decimals, mut occupancies) = (Decimals::default(), Occupancies::default());
    let (mut sites, mut alternates) = (Vec::<Site>::new(), Alternates::default());
    let (mut gap, mut first_line, mut is_blank) = (Break::File, None, true);
    loop {
        let number = lines.number() + 1;
        let here = |cause| Flaw::in_line(number, cause);
        let Some(line) = lines.next_line().map_err(here)? else {
            break;
        };
        is_blank &= line.text.trim().is_empty();
        match record::parse(line.text).map_err(here)? {
            Record::Model(number) => {
                models.begin(number);
                gap = Break::File;
            }
            Record::EndModel => {
                models.end();
                gap = Break::File;
            }
            Record::EndFile => gap = Break::File,
            Record::EndChain => gap = gap.max(Break::Chain),
            Record::Atom(record) => {
                first_line.get_or_insert(number);
                decimals.observe(&record, line.is_terminated).map_err(here)?;
                occupancies.observe(&record);
                if models.takes_atom(choice) {
                    alternates.observe(&record, sites.len());
                    let gap = std::mem::replace(&mut gap, Break::None);
                    sites.push(Site::new(&record, number, gap, sites.last()));
                }
            }
            Record::Other => {}
        }
        if sites.len() > ATOMS_MAX {
            return Err(Flaw::in_line(number, format!("the limit is {ATOMS_MAX} atoms")));
        }
    }
    match first_line {
        None if is_blank => return Err(Flaw::in_file("the file is empty")),
        None => {
            return Err(Flaw::in_file("there is no ATOM or HETATM record; is this a PQR file?"));
        }
        Some(line) if occupancies.are_likely() && !choice.trust_charges => {
            let cause = "this is a PDB file, with an occupancy and a B-factor where a PQR file has \
                         a charge and a radius; convert it with pdb2pqr, or give --trust-charges if \
                         they are charges";
            return Err(Flaw::in_line(line, cause));
        }
        Some(_) => {}
    }
    let (mut is_kept, frame) = models.choose(choice).map_err(Flaw::in_file)?;
    frames::choose(&sites, frame, choice, &mut is_kept)?;
    alternates.choose(&sites, choice.altloc, &mut is_kept)?;
    if !choice.join && choice.altloc != Some(Location::All) {
        alternates::refuse_unlettered(&sites, &is_kept)?;
    }
    // The atoms take the sites' memory. A second list would stay in the heap for the whole job.
    let kept = sites.into_iter().zip(is_kept).filter(|(_, is_kept)| *is_kept);
    Ok(kept.map(|(site, _)| site.atom).collect())
}

/// The decimals of the latest record's numbers, and how many records in a row have had those.
#[derive(Default)]
struct Decimals {
    usual: [usize; 5],
    streak: usize,
}

impl Decimals {
    /// Refuses a record that has five numbers, but not those of the records before it.
    fn observe(&mut self, record: &AtomRecord<'_>, is_terminated: bool) -> Result<(), Error> {
        let Self { usual, streak } = *self;
        let is_shortened = streak >= PATTERN_ATOMS && record.decimals[4] < usual[4];
        // Where a chain is a digit, a record without its radius still ends with six numbers.
        let is_shifted = record.decimals[0] == 0 && record.decimals[1..4] == usual[..3];
        if (is_shortened && !is_terminated) || (is_shifted && usual[0] >= 3) {
            return Err(Error::input(
                "the record is cut off or lacks a field, going by those before it",
            ));
        }
        self.streak = if record.decimals == usual { streak + 1 } else { 1 };
        self.usual = record.decimals;
        Ok(())
    }
}
