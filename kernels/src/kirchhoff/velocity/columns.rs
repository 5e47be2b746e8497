//! Finds the times and the velocities in a table, and the units that the table states for them.

use hetrun::Error;

use super::comments::{CommentUnits, brackets};
use super::units::{SpeedUnit, metres_in, per_second, words};
use crate::formats::table::{self, Table};

/// No first pick is this late in ms, and no RMS velocity of rock is slower in m/s.
const SPEED_LIKE: f64 = 1000.0;

/// What a velocity table says.
pub struct Picks {
    /// Each row's time and velocity, as they are written.
    pub rows: Vec<[f64; 2]>,
    pub times_per_s: Option<f64>,
    /// An error if the table states a unit that is not understood.
    pub speed_unit: Result<Option<SpeedUnit>, Error>,
    /// Units that the table's comments mention, and that may or may not be the velocities'.
    pub mentioned: Vec<SpeedUnit>,
}

/// A column's name and its field in the row of units, or else the text above the rows.
struct Label {
    text: String,
    words: Vec<String>,
}

impl Label {
    fn new(text: &str) -> Self {
        Self { text: text.trim().into(), words: words(text) }
    }

    fn has(&self, words: &[&str], starts: &[&str]) -> bool {
        let fits = |word: &String| starts.iter().any(|start| word.starts_with(start));
        self.words.iter().any(|word| words.contains(&word.as_str()) || fits(word))
    }

    fn is_rms(&self) -> bool {
        let is_kind =
            |word: &String| ["rms", "nmo", "stack", "stk"].iter().any(|k| word.contains(k));
        self.words.iter().any(is_kind) && !self.has(&["tnmo"], &[])
    }

    fn is_speed(&self) -> bool {
        self.is_rms()
            || self.has(&["v", "vmig", "speed"], &["vel"])
            || SpeedUnit::spelt_out(&self.words).is_some()
    }

    fn is_time(&self) -> bool {
        let has_unit = self.words.iter().any(|word| per_second(word).is_some());
        self.has(&["t", "tt", "tau", "tnmo", "traveltime"], &["time", "twt"])
            || has_unit && !self.is_speed() && self.foreign_speed().is_none()
    }

    fn is_depth(&self) -> bool {
        self.has(&["z", "md"], &["depth", "tvd", "elev"])
    }

    fn is_place(&self) -> bool {
        let words = ["sp", "shot", "shotpoint", "trace", "geometry", "il", "xl", "x", "y"];
        self.has(&words, &["cdp", "cmp", "inline", "iline", "xline", "crossline"])
    }

    fn is_one_way(&self) -> bool {
        let letters: String = self.text.to_lowercase().matches(char::is_alphanumeric).collect();
        self.has(&[], &["owt"]) || letters.contains("oneway") || letters.contains("1way")
    }

    /// What a column that stands for the times holds, if that is something else.
    fn foreign_time(&self) -> Option<&'static str> {
        let is_length = self.words.iter().any(|word| metres_in(word).is_some()) && !self.is_speed();
        match () {
            () if self.is_depth() || is_length => Some("depths"),
            () if self.is_one_way() => Some("one-way times"),
            () if self.is_place() && !self.is_time() => Some("CDP numbers or other places"),
            () if self.has(&[], &["sample"]) => Some("sample numbers"),
            () => None,
        }
    }

    /// What a table's comments say that it holds, if that is something else and the names of its
    /// columns leave it open.
    fn foreign_title(&self, time: &Self, speed: &Self) -> Option<&'static str> {
        let has_unit = brackets(&self.text).any(|unit| per_second(&unit).is_some());
        let is_unnamed = time.words.is_empty() && !has_unit && !self.has(&["two"], &["twt"]);
        let has_time = self.has(&["t"], &["time"]);
        let has_length = brackets(&self.text).any(|unit| metres_in(&unit).is_some());
        // Only a word such as `interval` that stands with `velocity` says what kind that is.
        let kinds =
            self.words.windows(2).filter(|pair| pair[1].starts_with("vel")).map(|pair| &pair[0]);
        let names =
            self.words.iter().filter(|word| word.starts_with('v') || word.starts_with("slown"));
        let speeds = Self { text: String::new(), words: kinds.chain(names).cloned().collect() };
        match () {
            () if self.is_one_way() && !time.has(&["two"], &["twt"]) => Some("one-way times"),
            () if is_unnamed && (has_length || self.is_depth() && !has_time) => Some("depths"),
            () if is_unnamed && self.is_place() && !has_time => Some("CDP numbers or other places"),
            () => speeds.foreign_speed().filter(|_| !speed.is_rms()),
        }
    }

    /// The unit may touch the name, as in `TWTms`.
    fn times_per_s(&self) -> Option<f64> {
        self.words.iter().find_map(|word| {
            let unit = ["twtt", "twt", "time"].iter().find_map(|name| word.strip_prefix(name));
            per_second(unit.filter(|_| word != "times").unwrap_or(word))
        })
    }

    /// What a column that stands for the velocities holds, if that is something else.
    fn foreign_speed(&self) -> Option<&'static str> {
        let interval = ["int", "vi", "vp", "dix", "velint"];
        match () {
            () if self.has(&interval, &["interv", "intv", "vint", "inst", "vinst"]) => {
                Some("interval velocities")
            }
            () if self.has(&["va", "av"], &["avg", "ave", "vav"]) && !self.is_rms() => {
                Some("average velocities")
            }
            () if self.has(&[], &["slow"]) => Some("slownesses"),
            () => None,
        }
    }
}

/// The index of the only label that passes the test.
fn only(labels: &[Label], test: impl Fn(&Label) -> bool) -> Option<usize> {
    let mut found = (0..labels.len()).filter(|index| test(&labels[*index]));
    found.next().filter(|_| found.next().is_none())
}

/// The columns of time and velocity, by their names or else by their order.
fn find(labels: &[Label]) -> Result<[usize; 2], Error> {
    let time = only(labels, |label| label.is_time() && label.foreign_time().is_none());
    let speed = only(labels, Label::is_rms)
        .or(only(labels, |label| label.is_speed() && label.foreign_speed().is_none()));
    match (time, speed, labels.len()) {
        (Some(time), Some(speed), _) if time != speed => Ok([time, speed]),
        (Some(1), _, 2) | (None, Some(0), 2) => Ok([1, 0]),
        (_, _, 2) => Ok([0, 1]),
        _ => Err(Error::input(format!(
            "it has {} of numbers; expected two-way time and RMS velocity, or a header or \
             --columns that names those two",
            table::count(labels.len(), "column")
        ))),
    }
}

/// Refuses a reading that the names, or the lack of them, leave in doubt.
fn check_unchosen(table: &Table, labels: &[Label], [time, speed]: [usize; 2]) -> Result<(), Error> {
    let column = |index: usize| table.values.iter().skip(index).step_by(table.columns);
    let varies = |index: usize| column(index).any(|value| *value != table.values[index]);
    let [t, v] = [time, speed].map(|index| table.sources[index].index + 1);
    let is_other_place =
        |index: &usize| ![time, speed].contains(index) && labels[*index].is_place();
    if let Some(index) = (0..labels.len()).filter(is_other_place).find(|index| varies(*index)) {
        return Err(Error::input(format!(
            "column {} varies, but one function serves the whole survey; keep the rows of one \
             place, or give --columns {t},{v} to take all rows as one function",
            table.sources[index]
        )));
    }
    let [is_time, is_speed] = [labels[time].is_time(), labels[speed].is_speed()];
    let is_named = |index: usize| !labels[index].words.is_empty();
    let has_speed_unit = SpeedUnit::find(&labels[speed].words).is_some();
    let doubt = match () {
        () if is_named(time) && !is_time => {
            format!("column {} is not named as a time", table.sources[time])
        }
        () if is_named(speed) && !is_speed && !has_speed_unit => {
            format!("column {} is not named as a velocity", table.sources[speed])
        }
        () if !is_time
            && !is_speed
            && table.values[time] >= SPEED_LIKE
            && column(speed).is_sorted() =>
        {
            "either column may hold the velocities".into()
        }
        () => return Ok(()),
    };
    Err(Error::input(format!(
        "{doubt}; give --columns {t},{v} for two-way time and RMS velocity in that order, or \
         --columns {v},{t} for the other"
    )))
}

impl Picks {
    /// If the user `has_chosen` the columns, they are the time and the velocity in that order.
    pub fn of(table: &Table, has_chosen: bool) -> Result<Self, Error> {
        let label = |(index, column): (usize, &table::Column)| {
            let unit = table.units.get(index).map_or("", String::as_str);
            Label::new(&format!("{} {unit}", column.name))
        };
        let labels: Vec<Label> = table.sources.iter().enumerate().map(label).collect();
        let [time, speed] = match labels.len() {
            2 if has_chosen => [0, 1],
            _ if has_chosen => {
                return Err(Error::input("--columns takes two: the time and the velocity"));
            }
            _ => find(&labels)?,
        };
        let convert = "convert the table to two-way time and RMS velocity";
        let depths = labels[speed].is_depth().then_some("depths");
        let faults = [
            (time, labels[time].foreign_time()),
            (speed, labels[speed].foreign_speed().or(depths)),
        ];
        if let Some((index, Some(what))) = faults.into_iter().find(|(_, what)| what.is_some()) {
            return Err(Error::input(format!(
                "column {} holds {what}; {convert}",
                table.sources[index]
            )));
        }
        let above = table.comments.join("\n");
        if !has_chosen {
            check_unchosen(table, &labels, [time, speed])?;
        }
        if !has_chosen
            && let Some(what) = Label::new(&above).foreign_title(&labels[time], &labels[speed])
        {
            return Err(Error::input(format!(
                "its text speaks of {what}; {convert}, or give --columns {},{} if it has those",
                table.sources[time].index + 1,
                table.sources[speed].index + 1
            )));
        }
        let CommentUnits { times_per_s, speed_unit: speed_above, mentioned } =
            CommentUnits::read(&above);
        // Under a header, a time in brackets may be another column's.
        let time_above = times_per_s.filter(|_| labels[time].words.is_empty());
        let Label { text, words } = &labels[speed];
        let speed_unit = match SpeedUnit::find(words) {
            None if text.contains('/') || words.iter().any(|word| metres_in(word).is_some()) => {
                Err(Error::input(format!(
                    "the unit of column {} is unknown; give --velocity-unit",
                    table.sources[speed]
                )))
            }
            own => Ok(own.or(speed_above)),
        };
        Ok(Self {
            rows: table
                .values
                .chunks_exact(table.columns)
                .map(|row| [row[time], row[speed]])
                .collect(),
            times_per_s: labels[time].times_per_s().or(time_above),
            speed_unit,
            mentioned,
        })
    }
}
