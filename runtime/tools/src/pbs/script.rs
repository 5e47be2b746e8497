//! Writes the script of `hetrun pbs`.

use std::ffi::OsString;
use std::path::Path;

use hetrun_core::Error;

use super::environment;
use super::resources::Resources;
use super::site::{SiteSettings, Word};
use crate::batch::chain::RESUBMITS_DEFAULT;
use crate::batch::header::{self, Script};
use crate::batch::qsub::Dialect;
use crate::batch::quote::{for_bash, for_directive};
use crate::job_command::JobCommand;

/// Older servers refuse a longer name.
const NAME_CHARS_MAX: usize = 15;

pub(super) struct Writer<'a> {
    pub(super) dialect: Dialect,
    pub(super) resources: &'a Resources,
    pub(super) settings: &'a SiteSettings,
    pub(super) job: &'a JobCommand,
    /// This program, and the job's working folder.
    pub(super) program: &'a Path,
    pub(super) folder: &'a Path,
}

impl Writer<'_> {
    pub(super) fn name(&self) -> String {
        format!("hetrun-{}", self.job.app).chars().take(NAME_CHARS_MAX).collect()
    }

    /// Refuses a directive for which the server would refuse the script, or its job would fail.
    pub(super) fn check(&self) -> Result<(), Error> {
        let theirs = Script::new(self.given().join("\n").as_bytes());
        let is_array = |word: String| word.starts_with("-a") || word.starts_with("--array");
        if theirs.has_after_flags(['J', 't']) || theirs.slurm_words().any(is_array) {
            return Err(Error::input(
                "every task of an array would run the same job on the same files; \
                 run hetrun pbs once for each task, or write a script without --resubmit",
            ));
        }
        let has = |name: &&str| theirs.resource(name).is_some();
        match ["ncpus", "ngpus", "mem"].into_iter().find(has) {
            Some(name) if self.dialect == Dialect::OpenPbs && !has(&"nodes") => Err(Error::input(
                format!("PBS refuses the directive -l {name} beside a select; give --{name}"),
            )),
            _ => Ok(()),
        }
    }

    fn given(&self) -> Vec<String> {
        self.settings.directives.iter().map(|own| own.0.clone()).collect()
    }

    pub(super) fn write(&self) -> String {
        let mut lines = vec!["#!/bin/bash".to_owned()];
        lines.extend(self.directives());
        lines.push(String::new());
        if !self.settings.modules.is_empty() {
            lines.push("type module &>/dev/null || source /etc/profile".into());
        }
        let load = |Word(module): &Word| format!("module load {} || exit", for_bash(module));
        lines.extend(self.settings.modules.iter().map(load));
        // PBS gives a job none of its submitter's variables, so it would feed another history.
        let export = |folder| format!("export HETRUN_HISTORY={}", for_bash(folder));
        lines.extend(std::env::var_os("HETRUN_HISTORY").map(export));
        lines.extend(self.job.program.iter().flat_map(environment::exports));
        // Outside a job, the script's path may be relative.
        lines.push(r#"script=$(realpath -- "$0")"#.into());
        lines.push(format!("cd {} || exit", for_bash(self.folder)));
        lines.extend([self.launch(), String::new()]);
        lines.join("\n")
    }

    /// Servers differ on which of two values counts, so none is written that the user has given.
    fn directives(&self) -> Vec<String> {
        let given = self.given();
        let theirs = Script::new(given.join("\n").as_bytes());
        let SiteSettings { queue, account, .. } = self.settings;
        let word = |value: &Option<Word>| value.as_ref().map(|Word(text)| for_directive(text));
        let options = [
            ("-N", Some(self.name())),
            ("-q", word(queue)),
            ("-A", word(account)),
            ("-j", Some("oe".into())),
            // Some servers hand the script to the user's login shell, whatever its first line says.
            ("-S", Some("/bin/bash".into())),
        ];
        let options = options.into_iter().filter(|(option, _)| !theirs.has(option));
        let mut lines: Vec<String> = options
            .filter_map(|(option, value)| Some(format!("#PBS {option} {}", value?)))
            .collect();

        let has = |name| theirs.resource(name).is_some();
        let is_given = |name| match name {
            // The two ways to ask for nodes do not mix.
            "select" | "nodes" => has("select") || has("nodes"),
            // The user's chunks may be single cores, which are not to be scattered.
            "place" => has("place") || has("select") || has("nodes"),
            _ => has(name),
        };
        let resources = self.resource_list().into_iter().filter(|(name, _)| !is_given(name));
        lines.extend(resources.map(|(name, value)| format!("#PBS -l {name}={value}")));
        // PBS otherwise kills a job that has lost a node, though `launch` could go on.
        let may_lose_nodes = self.resources.nodes > 1 || is_given("select");
        let is_open = theirs.item("-W", "tolerate_node_failures").is_none();
        if may_lose_nodes && is_open && self.dialect.can_tolerate_node_failures() {
            lines.push("#PBS -W tolerate_node_failures=all".into());
        }
        // Slurm passes over the GPUs of a `select`.
        if self.dialect == Dialect::Slurm && self.resources.ngpus > 0 {
            lines.push(format!("#SBATCH --gpus-per-node={}", self.resources.ngpus));
        }
        [lines, given].concat()
    }

    fn ranks(&self) -> usize {
        // Each rank of a program has its own copy of the program's data.
        let usual = || self.resources.ranks(&self.job.options.devices);
        self.resources.ranks_per_node.or(self.job.program.as_ref().map(|_| 1)).unwrap_or_else(usual)
    }

    fn resource_list(&self) -> Vec<(&'static str, String)> {
        let Resources { nodes, ncpus, ngpus, memory_bytes, walltime_s, .. } = *self.resources;
        let gpus = |name| if ngpus > 0 { format!(":{name}={ngpus}") } else { String::new() };
        let memory =
            memory_bytes.map_or(String::new(), |bytes| format!(":mem={}", header::size(bytes)));
        let mut resources = match self.dialect {
            Dialect::OpenPbs => {
                let chunk = |count, ranks| {
                    format!("{count}:ncpus={ncpus}{}:mpiprocs={ranks}{memory}", gpus("ngpus"))
                };
                // An app's master needs a rank in the first chunk, but no core.
                let mut chunks =
                    vec![chunk(1, self.ranks() + usize::from(self.job.program.is_none()))];
                chunks.extend((nodes > 1).then(|| chunk(nodes - 1, self.ranks())));
                vec![("select", chunks.join("+")), ("place", "scatter".into())]
            }
            Dialect::Torque => {
                let total =
                    memory_bytes.map(|bytes| header::size(bytes.saturating_mul(nodes as u64)));
                let nodes = ("nodes", format!("{nodes}:ppn={ncpus}{}", gpus("gpus")));
                [nodes].into_iter().chain(total.map(|total| ("mem", total))).collect()
            }
            // It refuses a second kind of chunk, and deals the cores of `ppn` out unevenly.
            Dialect::Slurm => vec![("select", format!("{nodes}:ncpus={ncpus}:mpiprocs=1{memory}"))],
        };
        resources.push(("walltime", header::time(walltime_s)));
        resources
    }

    fn launch(&self) -> String {
        let SiteSettings { max_resubmits, mpirun, mpirun_args, .. } = self.settings;
        let mut lines = vec![format!("exec {} launch", for_bash(self.program))];
        let resubmits = max_resubmits.unwrap_or(RESUBMITS_DEFAULT);
        lines[0] += &format!(r#" --resubmit "$script" --max-resubmits {resubmits}"#);
        // Under OpenPBS, the node file has a line for each rank.
        let mut own = Vec::new();
        own.extend(
            (self.dialect != Dialect::OpenPbs)
                .then(|| format!("--ranks-per-node {}", self.ranks())),
        );
        own.extend(mpirun.iter().map(|program| format!("--mpirun={}", for_bash(program))));
        own.extend(mpirun_args.iter().map(|word| format!("--mpirun-arg={}", for_bash(word))));
        // A job that has asked for no GPU must leave those of a shared node alone.
        let names_devices = |word: &OsString| word.as_encoded_bytes().starts_with(b"--devices");
        let may_have_gpus = self.resources.ngpus > 0
            || self
                .settings
                .directives
                .iter()
                .any(|own| own.0.contains("gpu") || own.0.contains("gres"));
        let of_program = self.job.program.as_ref().map_or(0, |program| program.words.len());
        if !may_have_gpus
            && !self.job.words[..self.job.words.len() - of_program].iter().any(names_devices)
        {
            own.push("--devices cpu".into());
        }
        lines.extend((!own.is_empty()).then(|| own.join(" ")));
        let words = self.job.words.iter().map(for_bash).collect::<Vec<_>>().join(" ");
        lines.push(if self.job.program.is_some() { words } else { format!("-- {words}") });
        lines.join(" \\\n    ")
    }
}
