//! Makes the script of a chain's next job ask for what this job asked for, however it was asked.

use std::path::Path;

use hetrun_engine::cluster::batch::qstat::{self, Attributes};
use hetrun_engine::cluster::batch::{allocation, environment};

use super::header::Script;

/// The options of `qsub` that hold for a whole chain. The others, such as a hold or a start time,
/// were meant for one job.
const LASTING: &str = "AcdejklmMnNopPqrRSuvVwW";
const OF_ONE_JOB: [&str; 3] = ["depend", "block", "run_count"];

/// This job's script, with the options of its `qsub` over the directives. This may wait for the server.
pub(crate) fn as_submitted(bytes: &[u8]) -> Script {
    let mut script = Script::new(bytes);
    for words in qstat::this_job().into_iter().flat_map(Attributes::submit_options) {
        match &words[..] {
            _ if !LASTING.contains(&words[0][1..]) || words.concat().contains(char::is_control) => {
            }
            [option, value] => script.set(option, value),
            _ => script.add(&words),
        }
    }
    script
}

/// Makes `script` that of the next job, which is submitted from `folder`.
pub(crate) fn advance(script: &mut Script, folder: &Path) {
    // The server has the last word on these two.
    for (option, value) in allocation::identity() {
        let Some(value) = value.filter(|value| !value.contains(char::is_control)) else { continue };
        // A queue may have a server after it, and under Slurm may be one of several.
        let names_it =
            |own: String| own.starts_with('@') || own.split(['@', ',']).any(|q| q == value);
        if !(option == "-q" && script.value(option).is_some_and(names_it)) {
            script.set(option, &value);
        }
    }
    OF_ONE_JOB.into_iter().for_each(|name| script.remove_item("-W", name));
    keep_logs(script, folder);
    script.count_resubmission();
}

/// Keeps the next job from overwriting a log that has a fixed name.
fn keep_logs(script: &mut Script, folder: &Path) {
    if environment::is_slurm() {
        const APPEND: &str = "--open-mode=append";
        if !script.slurm_words().any(|word| word == APPEND) {
            script.insert(format!("#SBATCH {APPEND}").into());
        }
        return;
    }
    let count = script.resubmissions();
    let number = |path: &str| {
        // A host's name may come first.
        let local = path.split_once(':').map_or(path, |(_, local)| local);
        let is_folder = local.ends_with('/') || folder.join(local).is_dir();
        if is_folder || local.starts_with("/dev/") || local.contains("PBS_JOBID") {
            return path.to_owned();
        }
        let first = path.strip_suffix(&format!(".{count}")).filter(|_| count > 0);
        format!("{}.{}", first.unwrap_or(path), count.saturating_add(1))
    };
    ["-o", "-e"].into_iter().for_each(|option| script.edit(option, number));
}
