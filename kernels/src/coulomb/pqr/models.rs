//! Follows the MODEL and ENDMDL records, and chooses among the models.

use std::ops::Range;

use hetrun::Error;

use super::choice::Choice;

/// Consecutive atoms of one model.
struct Model {
    number: u64,
    atoms: Range<usize>,
}

/// Atoms outside every model belong to each. Without MODEL records, ENDMDL parts the models.
#[derive(Default)]
pub struct Models {
    /// Joined files may each have a model 1, so a number may come twice.
    models: Vec<Model>,
    is_inside: bool,
    has_model_records: bool,
    /// The atoms that were kept so far.
    atoms: usize,
    has_several: bool,
}

impl Models {
    pub fn begin(&mut self, number: Option<u64>) {
        // Atoms before the first MODEL record were not a model after all.
        if !std::mem::replace(&mut self.has_model_records, true) && self.is_inside {
            self.models.pop();
        }
        self.enter(number);
    }

    fn enter(&mut self, number: Option<u64>) {
        let number = number.unwrap_or(self.models.len() as u64 + 1);
        self.has_several |= self.models.first().is_some_and(|first| first.number != number);
        self.models.push(Model { number, atoms: self.atoms..self.atoms });
        self.is_inside = true;
    }

    pub fn end(&mut self) {
        self.is_inside = false;
    }

    /// Whether the next atom may be needed. The other models of a long trajectory take no memory.
    pub fn takes_atom(&mut self, choice: &Choice) -> bool {
        if !self.is_inside && !self.has_model_records {
            self.enter(None);
        }
        if let Some(model) = self.models.last_mut().filter(|_| self.is_inside) {
            if self.has_several && !is_wanted(model, choice) {
                return false;
            }
            model.atoms.end += 1;
        }
        self.atoms += 1;
        true
    }

    /// Marks the atoms of the chosen model among those that were taken. Also returns the frame to
    /// choose among them, which is what `--model` means in a file with only one model number.
    pub fn choose(&self, choice: &Choice) -> Result<(Vec<bool>, Option<u64>), Error> {
        let mut is_kept = vec![true; self.atoms];
        let (first, last) = match &self.models[..] {
            [first, .., last] if self.has_several => (first.number, last.number),
            [only] if choice.model == Some(only.number) => return Ok((is_kept, Some(1))),
            _ => return Ok((is_kept, choice.model)),
        };
        let (count, has_wanted) =
            (self.models.len(), self.models.iter().any(|model| is_wanted(model, choice)));
        for model in self.models.iter().filter(|model| !is_wanted(model, choice)) {
            is_kept[model.atoms.clone()].fill(false);
        }
        let times = |number| self.models.iter().filter(|model| model.number == number).count();
        match choice.model {
            None if !choice.join => Err(Error::input(format!(
                "it has {count} models, numbered from {first} to {last}; choose one with --model \
                 {first}, or add them up with --join"
            ))),
            Some(wanted) if !has_wanted => Err(Error::input(format!(
                "there is no model {wanted}; its {count} models run from {first} to {last}"
            ))),
            Some(wanted) if times(wanted) < times(first) => Err(Error::input(format!(
                "model {first} comes more often than model {wanted}, as when a receptor's file was \
                 joined with its poses; remove the MODEL and ENDMDL records around the atoms that \
                 belong to every model"
            ))),
            Some(wanted) if !is_kept.contains(&true) => {
                Err(Error::input(format!("model {wanted} has no atoms")))
            }
            _ => Ok((is_kept, None)),
        }
    }
}

fn is_wanted(model: &Model, choice: &Choice) -> bool {
    choice.model.map_or(choice.join, |wanted| wanted == model.number)
}
