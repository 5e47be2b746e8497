//! What ties a checkpoint to its job.

use std::collections::BTreeMap;

use hetrun_core::{Error, Number, Partition};
use serde::{Deserialize, Serialize};

use crate::job::description::Job;
use crate::job::round::{self, Round};

const STARTING_STATE: &str = "the starting state";
const ITEM_OUTPUTS: &str = "the outputs of an item";

/// All that a sum's value depends on. Ranks, devices and schedules are no part of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub app: String,
    pub input_fingerprint: String,
    pub items: usize,
    pub outputs: usize,
    pub reproducible: bool,
    pub parameters: BTreeMap<String, String>,
    /// The first round and the number of outputs are not compared. See [`Job::new_start`].
    #[serde(skip)]
    pub has_new_start: bool,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.difference_from(other).is_none()
    }
}

/// What the ranges in a checkpoint count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    Items,
    Outputs,
}

impl From<Partition> for Axis {
    fn from(partition: Partition) -> Self {
        if partition == Partition::Output { Self::Outputs } else { Self::Items }
    }
}

impl Identity {
    /// Reads all of an input file if the job `is_saved`.
    pub fn new(app: &str, job: &Job, reproducible: bool, is_saved: bool) -> Result<Self, Error> {
        let fingerprint = job.fingerprint.unwrap_or_else(|| job.input.fingerprint());
        let checksum = if is_saved { job.input.file_checksum()? } else { None };
        let (Round { state, header }, fold) = (&job.first_round, job.shape.fold);
        // Each is left out where it has its default, as in the first checkpoints.
        let own = [
            ("the input file's checksum", checksum.map(|checksum| format!("{checksum:032x}"))),
            (STARTING_STATE, (!state.is_empty()).then(|| round::fingerprint(state))),
            (ITEM_OUTPUTS, (header.item_outputs > 0).then(|| header.item_outputs.to_string())),
            (
                "the reduction",
                (fold.is_exact() && !matches!(fold.number, Number::Stored(_)))
                    .then(|| format!("{:?} of {:?}", fold.reduction, fold.number)),
            ),
        ];
        let own = own.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Ok(Self {
            app: app.into(),
            input_fingerprint: format!("{fingerprint:032x}"),
            items: job.shape.items,
            outputs: job.shape.outputs,
            reproducible,
            parameters: job.parameters.clone().into_iter().chain(own).collect(),
            has_new_start: job.earlier_size.is_some(),
        })
    }

    /// All that is compared, apart from the app.
    fn facts(&self, has_new_start: bool) -> BTreeMap<String, String> {
        let input = format!("{} items, fingerprint {}", self.items, self.input_fingerprint);
        let mut facts = self.parameters.clone();
        facts.insert("the input".into(), input);
        if has_new_start {
            facts.retain(|name, _| name != STARTING_STATE && name != ITEM_OUTPUTS);
        } else {
            facts.insert("the number of outputs".into(), self.outputs.to_string());
        }
        facts.insert("--reproducible".into(), if self.reproducible { "on" } else { "off" }.into());
        facts
    }

    /// A name for this job's checkpoint, among those of a program's other library calls.
    pub(crate) fn folder_name(&self) -> String {
        let text = serde_json::to_vec(&self.facts(self.has_new_start)).expect("it holds only text");
        format!("sum-{}-{}", self.app, &round::fingerprint(&text)[..16])
    }

    /// How the job that `saved` a checkpoint differs from this one, if it does.
    pub(super) fn difference_from(&self, saved: &Self) -> Option<String> {
        let facts = |job: &Self| job.facts(self.has_new_start || saved.has_new_start);
        if self.app != saved.app {
            return Some(format!("the app was {}, and is {} now", saved.app, self.app));
        }
        let (then, now) = (facts(saved), facts(self));
        let names = then.keys().chain(now.keys().filter(|name| !then.contains_key(*name)));
        let differences = names.filter(|name| then.get(*name) != now.get(*name)).map(|name| {
            let [then, now] = [&then, &now].map(|facts| facts.get(name).map_or("not set", |v| v));
            format!("{name} was {then}, and is {now} now")
        });
        differences.reduce(|all, next| format!("{all}; {next}"))
    }
}
