//! Reads PQR files: PDB records with a charge and a radius after the coordinates.

#[cfg(test)]
mod hostile;
mod record;
#[cfg(test)]
mod tests;

use std::path::Path;

use self::record::{AtomRecord, Record};
use crate::text::Lines;

/// The largest coordinate, in Å. With it, no squared distance overflows an `f32`.
pub const COORDINATE_MAX: f64 = 1e6;
const ATOMS_MAX: usize = 50_000_000;
/// After this many radii with equally many decimals, a shorter last one has been cut.
const PATTERN_ATOMS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Atom {
    pub position: [f64; 3],
    pub charge: f64,
}

#[derive(Debug)]
pub struct Molecule {
    /// The atoms of one model, never none.
    pub atoms: Vec<Atom>,
    /// The numbers of all models in the file.
    pub models: Vec<u64>,
}

/// Reads the model with this number, or else the first. An error names the file and the line.
pub fn read(path: &Path, model: Option<u64>) -> Result<Molecule, String> {
    let name = path.display();
    let lines = Lines::open(path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
    parse(lines, model).map_err(|(line, cause)| match line {
        Some(line) => format!("{name}, line {line}: {cause}"),
        None => format!("{name}: {cause}"),
    })
}

/// The line, if one is to blame, and the cause.
type Flaw = (Option<usize>, String);

fn parse(mut lines: Lines<'_>, wanted: Option<u64>) -> Result<Molecule, Flaw> {
    let mut models = Models { wanted, ..Models::default() };
    let mut habits = Habits::default();
    let (mut atoms, mut is_blank) = (Vec::new(), true);
    loop {
        let number = lines.number() + 1;
        let here = |cause| (Some(number), cause);
        let Some(line) = lines.next_line().map_err(here)? else {
            break;
        };
        is_blank &= line.text.trim().is_empty();
        match record::parse(line.text).map_err(here)? {
            Record::Model(number) => models.begin(number),
            Record::EndModel => models.end(),
            Record::Atom(record) => {
                habits.observe(&record, number, line.is_terminated).map_err(here)?;
                atoms.extend(models.takes_atom().then_some(record.atom));
            }
            Record::Other => {}
        }
        if atoms.len() > ATOMS_MAX {
            return Err(here(format!("the limit is {ATOMS_MAX} atoms")));
        }
    }
    let cause = match habits.first_line {
        None if is_blank => "the file is empty".into(),
        None => "there is no ATOM or HETATM record; is this a PQR file?".into(),
        Some(line) if 10 * habits.like_pdb > 9 * habits.records && !habits.has_negative_charge => {
            let cause = "this is a PDB file, with an occupancy and a B-factor where a PQR file has \
                         a charge and a radius; convert it with pdb2pqr";
            return Err((Some(line), cause.into()));
        }
        Some(_) => match models.complaint(atoms.len()) {
            Some(cause) => cause,
            None => return Ok(Molecule { atoms, models: models.numbers }),
        },
    };
    Err((None, cause))
}

/// Follows the MODEL and ENDMDL records.
#[derive(Default)]
struct Models {
    wanted: Option<u64>,
    numbers: Vec<u64>,
    /// The number of the wanted model, once it has begun.
    chosen: Option<u64>,
    current: u64,
    is_inside: bool,
    has_model_records: bool,
}

impl Models {
    fn begin(&mut self, number: Option<u64>) {
        // Atoms before the first MODEL record were not a model after all.
        if !std::mem::replace(&mut self.has_model_records, true) && self.is_inside {
            (self.numbers, self.chosen) = (Vec::new(), None);
        }
        // Files that were joined may each have a model 1, and those are parts of one molecule.
        self.enter(number);
    }

    fn enter(&mut self, number: Option<u64>) {
        let number = number.unwrap_or(self.numbers.len() as u64 + 1);
        if self.wanted.is_none_or(|wanted| wanted == number) {
            self.chosen.get_or_insert(number);
        }
        if self.numbers.first() != Some(&number) {
            self.numbers.push(number);
        }
        (self.current, self.is_inside) = (number, true);
    }

    fn end(&mut self) {
        self.is_inside = false;
    }

    /// Atoms outside every model belong to each. Without MODEL records, ENDMDL parts the models.
    fn takes_atom(&mut self) -> bool {
        if !self.is_inside && !self.has_model_records {
            self.enter(None);
        }
        !self.is_inside || self.chosen == Some(self.current)
    }

    fn complaint(&self, atoms: usize) -> Option<String> {
        let wanted = self.wanted.unwrap_or_default();
        match (self.chosen, &self.numbers[..]) {
            (Some(number), _) => (atoms == 0).then(|| format!("model {number} has no atoms")),
            (None, [first, .., last]) => Some(format!(
                "there is no model {wanted}; its {} models run from {first} to {last}",
                self.numbers.len()
            )),
            (None, _) => Some(format!("there is no model {wanted}; the file has only one")),
        }
    }
}

/// What the atom records so far have in common.
#[derive(Default)]
struct Habits {
    first_line: Option<usize>,
    records: usize,
    like_pdb: usize,
    has_negative_charge: bool,
    /// The decimals of the latest record's numbers, and how many in a row have had those.
    decimals: ([usize; 5], usize),
}

impl Habits {
    fn observe(
        &mut self,
        record: &AtomRecord,
        line: usize,
        is_terminated: bool,
    ) -> Result<(), String> {
        self.first_line.get_or_insert(line);
        self.records += 1;
        self.like_pdb += usize::from(record.is_like_pdb);
        self.has_negative_charge |= record.atom.charge < 0.0;
        let (usual, streak) = self.decimals;
        let is_shortened = streak >= PATTERN_ATOMS && record.decimals[4] < usual[4];
        // Where a chain is a digit, a record without its radius still ends with six numbers.
        let is_shifted = record.decimals[0] == 0 && record.decimals[1..4] == usual[..3];
        if (is_shortened && !is_terminated) || (is_shifted && usual[0] >= 3) {
            return Err("the record is cut off or lacks a field, going by those before it".into());
        }
        self.decimals = (record.decimals, if record.decimals == usual { streak + 1 } else { 1 });
        Ok(())
    }
}
