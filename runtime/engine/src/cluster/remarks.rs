//! Joins the remarks that hold for many hosts.

use std::collections::HashMap;

use crate::os::format;

/// Remarks on hosts. Those that differ only in the host's name are one.
#[derive(Clone, Default)]
pub(crate) struct Remarks {
    /// Each as it was first made, and how many other hosts it holds for.
    all: Vec<(String, usize)>,
    places: HashMap<String, usize>,
}

impl Remarks {
    /// Tells whether the remark is new.
    pub(crate) fn add(&mut self, host: &str, text: String) -> bool {
        let is_in_name = |letter: char| letter.is_alphanumeric() || "._-".contains(letter);
        let key = text.split(|letter| !is_in_name(letter)).filter(|word| *word != host).collect();
        let place = *self.places.entry(key).or_insert(self.all.len());
        match self.all.get_mut(place) {
            Some((_, others)) => *others += 1,
            None => self.all.push((text, 0)),
        }
        self.all[place].1 == 0
    }

    pub(crate) fn lines(self) -> Vec<String> {
        let line = |(text, others)| match others {
            0 => text,
            _ => format!("{text} (likewise on {})", format::count(others, "more node")),
        };
        self.all.into_iter().map(line).collect()
    }
}
