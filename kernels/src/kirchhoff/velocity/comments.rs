//! Finds units in the titles and comments of a velocity table.
//!
//! A comment states a unit only if it speaks of nothing else, as `# velocities in ft/s` does. In
//! `# converted from ft/s` the unit is only mentioned.

use super::units::{SpeedUnit, metres_in, per_second, words};

/// Besides units, the words of a comment that states them.
const PLAIN_WORDS: &str = "in is are and the all of per unit units col column two way twt t time times \
    rms nmo stacking v vrms vnmo vel velocity velocities";

/// What the comments say about units.
pub struct CommentUnits {
    /// The unit of time, as in `time (ms)`, by how many make a second.
    pub times_per_s: Option<f64>,
    pub speed_unit: Option<SpeedUnit>,
    /// Any units of velocity, and bare lengths as in `units: feet`.
    pub mentioned: Vec<SpeedUnit>,
}

/// What stands in each pair of brackets, in lower case.
pub fn brackets(text: &str) -> impl Iterator<Item = String> {
    let opened = text.split(['(', '[']).skip(1);
    opened.filter_map(|rest| Some(rest.split_once([')', ']'])?.0.trim().to_lowercase()))
}

/// The one value that all of `found` agree on.
fn agreed<T: PartialEq>(mut found: impl Iterator<Item = T>) -> Option<T> {
    found.next().filter(|first| found.all(|other| other == *first))
}

/// Outside a column's name `ms` is a time, so only such contractions as `fps` count.
fn contraction(word: &String) -> Option<SpeedUnit> {
    SpeedUnit::find(std::slice::from_ref(word)).filter(|_| word.ends_with("ps"))
}

fn speed_units(text: &str) -> Vec<SpeedUnit> {
    let mut all = words(text);
    all.retain(|word| word != "per");
    all.windows(2)
        .filter_map(SpeedUnit::spelt_out)
        .chain(all.iter().filter_map(contraction))
        .collect()
}

/// A number of several digits would be the value that the unit belongs to.
fn is_plain(comment: &&str) -> bool {
    let is_unit = |word: &String| {
        metres_in(word).or(per_second(word)).is_some() || contraction(word).is_some()
    };
    let is_plain = |word: &String| is_unit(word) || PLAIN_WORDS.split(' ').any(|it| it == word);
    let has_value = comment.split(|c: char| !c.is_ascii_digit() && c != '.').any(|it| it.len() > 1);
    words(comment).iter().all(is_plain) && !has_value
}

impl CommentUnits {
    pub fn read(text: &str) -> Self {
        let plain = || text.split(['\n', ';']).filter(is_plain);
        let lengths =
            plain().flat_map(words).filter_map(|word| metres_in(&word).filter(|_| word.len() > 1));
        let lengths = lengths.map(|metres| SpeedUnit { metres, seconds: 1.0 });
        Self {
            times_per_s: agreed(plain().flat_map(brackets).filter_map(|unit| per_second(&unit))),
            speed_unit: agreed(plain().flat_map(speed_units)),
            mentioned: text.lines().flat_map(speed_units).chain(lengths).collect(),
        }
    }
}
