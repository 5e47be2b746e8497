//! What `qstat -f` says of one job, under OpenPBS, PBS Pro and Torque.

use std::sync::LazyLock;
use std::time::Instant;

use hetrun_device::LimitSource;

use super::client;
use super::environment::{self, variable};
use super::grant::{self, HostGrant};
use crate::job::values;

/// The options of `qsub` that take no value.
pub const FLAGS: &str = "fGhInVxXz";
/// The server learns the time that a job has used this much later, as a rule and at worst.
const LAG_S: (f64, f64) = (120.0, 600.0);

/// The server's first answer about this job, and when it was asked.
static FIRST: LazyLock<Option<(Instant, Attributes)>> =
    LazyLock::new(|| Some((Instant::now(), ask()?)));

/// Asks about this job, if it is one of PBS.
pub(super) fn ask() -> Option<Attributes> {
    let is_pbs = variable("PBS_ENVIRONMENT").is_some() && !environment::is_slurm();
    let id = variable("PBS_JOBID").filter(|_| is_pbs)?;
    Some(Attributes::new(&client::ask("qstat", &["-f", &id])?))
}

/// Only the first call asks, and may wait.
pub fn this_job() -> Option<&'static Attributes> {
    FIRST.as_ref().map(|(_, attributes)| attributes)
}

pub(super) fn asked() -> Option<Instant> {
    FIRST.as_ref().map(|(asked, _)| *asked)
}

pub struct Attributes(String);

/// The seconds in `[[HH:]MM:]SS`.
pub fn seconds(time: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(60.0 * sum + f64::from(part.parse::<u32>().ok()?));
    time.splitn(3, ':').try_fold(0.0, add)
}

impl Attributes {
    pub(super) fn new(text: &str) -> Self {
        // A long value goes on in the next line, after a tab.
        Self(text.replace('\r', "").replace("\n\t", ""))
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" = "))
    }

    fn resource(&self, name: &str) -> Option<&str> {
        self.get(&format!("Resource_List.{name}"))
    }

    pub(super) fn used_s(&self) -> Option<f64> {
        seconds(self.get("resources_used.walltime")?)
    }

    /// The age of a job that began `since_s` ago, less any time that it must have been suspended.
    pub(super) fn without_suspensions_s(&self, since_s: f64) -> f64 {
        match self.used_s().zip(self.resource("walltime").and_then(seconds)) {
            Some((used_s, limit_s)) if since_s > limit_s.min(used_s + LAG_S.1) => {
                used_s + ((limit_s - used_s) / 2.0).clamp(0.0, LAG_S.0)
            }
            _ => since_s,
        }
    }

    /// The time that a job of at least this age has left.
    pub(super) fn left_s(&self, age_s: f64) -> Option<f64> {
        let used_s = self.used_s().unwrap_or(0.0).max(age_s);
        let by_limit = || Some(seconds(self.resource("walltime")?)? - used_s);
        let by_torque = self.get("Walltime.Remaining").and_then(|left| left.parse::<i32>().ok());
        by_torque.map(f64::from).or_else(by_limit)
    }

    fn is_placed(&self, how: &str) -> bool {
        self.resource("place").is_some_and(|place| place.split(':').any(|part| part == how))
    }

    /// Whether the job has asked to have its hosts to itself, in any dialect.
    pub(super) fn has_whole_hosts(&self) -> bool {
        self.is_placed("exclhost")
            || self.get("node_exclusive") == Some("True")
            || self
                .resource("naccesspolicy")
                .is_some_and(|own| own.eq_ignore_ascii_case("singlejob"))
    }

    /// The server writes a `select` with `ncpus` for a job that has `nodes` in its place, and for
    /// one that has neither, which it packs.
    fn names_cores(&self) -> bool {
        match (self.resource("nodes"), self.resource("select")) {
            (Some(nodes), _) => nodes.contains("ppn=") || nodes.contains("ncpus="),
            _ if self.is_placed("pack") && self.resource("ncpus") == Some("1") => false,
            (None, select) => select.is_none_or(|select| select.contains("ncpus=")),
        }
    }

    /// One for each chunk of an OpenPBS job. `exec_host` names their hosts, and `exec_vnode` their
    /// resources, each perhaps from several parts of its host.
    pub fn grants(&self) -> Option<Vec<HostGrant>> {
        let resources = self.get("exec_vnode")?;
        let chunks: Vec<&str> = resources.split(")+(").collect();
        let hosts: Vec<&str> = self.get("exec_host")?.split('+').collect();
        let total = |chunk: &str, name| {
            let values = chunk.split([':', '+', ')']).filter_map(|part| part.strip_prefix(name));
            values.filter_map(|value| values::size(value).ok()).fold(0, u64::saturating_add)
        };
        // `excl` is about vnodes, and a host may have several.
        let (has_vnodes, has_hosts) = (self.is_placed("excl"), self.has_whole_hosts());
        let source = match self.names_cores() {
            _ if has_vnodes => LimitSource::PbsVnodes,
            true => LimitSource::Pbs,
            false => LimitSource::PbsDefault,
        };
        // Many sites do not count GPUs at all.
        let counts_gpus = resources.contains(":ngpus=");
        let grant = |(host, chunk): (&&str, &&str)| {
            let host = host.split('/').next().unwrap_or_default();
            let vnode = chunk.trim_start_matches('(').split([':', ')']).next().unwrap_or_default();
            let is_one_vnode =
                environment::key(vnode) == environment::key(host) && !chunk.contains('+');
            HostGrant {
                gpus: counts_gpus.then(|| total(chunk, "ngpus=") as usize),
                memory_bytes: Some(total(chunk, "mem=")).filter(|bytes| *bytes > 0),
                is_exclusive: has_hosts || (has_vnodes && is_one_vnode),
                ..HostGrant::new(host.into(), total(chunk, "ncpus=") as usize, source)
            }
        };
        (hosts.len() == chunks.len()).then(|| hosts.iter().zip(&chunks).map(grant).collect())
    }

    /// Whether the answer has the job's resources at all.
    pub fn has_resources(&self) -> bool {
        ["select", "nodes", "mem"].into_iter().any(|name| self.resource(name).is_some())
    }

    /// The memory on the one of the job's `nodes` that has the least.
    pub fn memory_bytes(&self, nodes: u64) -> Option<u64> {
        match self.grants() {
            Some(chunks) => grant::by_host(chunks).values().map(|own| own.memory_bytes).min()?,
            None => Some(values::size(self.resource("mem")?).ok()? / nodes),
        }
    }

    /// The options on the command line of `qsub`, each with its value if it takes one.
    ///
    /// The server keeps no quotes there, so only its other attributes show where a value ends.
    pub fn submit_options(&self) -> Vec<Vec<String>> {
        let text = self.get("Submit_arguments").or(self.get("submit_args")).unwrap_or_default();
        let text = text.replace("<jsdl-hpcpa:Argument>", " ").replace("</jsdl-hpcpa:Argument>", "");
        let (mut words, mut all) = (text.split_whitespace().peekable(), Vec::new());
        // What follows these two is for the job itself.
        while let Some(word) = words.next().filter(|word| !["--", "-F"].contains(word)) {
            let Some((option, joined)) = word.split_at_checked(2).filter(|_| word.starts_with('-'))
            else {
                continue;
            };
            if FLAGS.contains(&option[1..]) {
                all.push(vec![option.into()]);
                continue;
            }
            let first = Some(joined).filter(|own| !own.is_empty()).or_else(|| words.next());
            let (mut value, shown) = (first.unwrap_or_default().to_owned(), self.shown_for(option));
            let goes_on = |value: &str, next: &str| {
                let (end, start) = (value.rsplit(',').next(), next.split(',').next());
                shown.contains(&bare(&format!("{} {}", end.unwrap_or(""), start.unwrap_or(""))))
            };
            while let Some(next) = words.next_if(|next| goes_on(&value, next)) {
                value = format!("{value} {next}");
            }
            all.push(vec![option.into(), value]);
        }
        all
    }

    /// The attributes that may hold the value of an option of `qsub`.
    fn shown_for(&self, option: &str) -> String {
        let may_hold = |line: &&str| match line.split_whitespace().next() {
            Some("Submit_arguments" | "submit_args") => false,
            name => (name == Some("Variable_List")) == (option == "-v"),
        };
        self.0.lines().filter(may_hold).map(bare).collect::<Vec<_>>().join("\n")
    }
}

/// Without the quotes, backslashes and runs of spaces in which two spellings of a value differ.
fn bare(text: &str) -> String {
    text.replace(['\\', '"', '\''], "").split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_pbs_gives_each_chunk_and_the_time_left() {
        let job = Attributes::new(
            "Job Id: 0.pbs1\n    resources_used.walltime = 00:02:08\n    \
             exec_host = n01/0*4+n02/0*16\n    exec_host2 = n01.site:15002/0*4+n02.site:15002/0*16\n    \
             exec_vnode = (n01:ncpus=4:mem=1048576kb)+(n02[0]:ncpus=8:ngpus=1+n02[1]:ncp\n\tus=8:ngpus=1)\n    \
             Resource_List.walltime = 100:00:00\n",
        );
        let grants = job.grants().unwrap();
        let found: Vec<_> = grants.iter().map(|own| (&*own.host, own.cores, own.gpus)).collect();
        assert_eq!(found, [("n01", 4, Some(0)), ("n02", 16, Some(2))]);
        assert_eq!([job.left_s(0.0), job.left_s(200.0)], [Some(359_872.0), Some(359_800.0)]);
    }

    #[test]
    fn a_long_suspension_before_the_start_is_not_time_used() {
        let job = Attributes::new(
            "    resources_used.walltime = 00:10:00\n    Resource_List.walltime = 01:00:00\n",
        );
        assert_eq!([700.0, 9000.0].map(|s| job.without_suspensions_s(s)), [700.0, 720.0]);
    }

    #[test]
    fn the_command_line_is_read_without_its_quotes() {
        let shown = "    Account_Name = geo 17\n    Job_Name = a b\n    \
            Variable_List = B=2,ARGS=in.pqr -o a.dx --at 1\\,2 -F x,PBS_O_QUEUE=workq\n";
        let read = |line| {
            Attributes::new(&format!("{shown}    Submit_arguments = {line}")).submit_options()
        };
        assert_eq!(
            read("-v ARGS='in.pqr -o a.dx --at 1,2 -F x',B=2 -q short my job.pbs").concat(),
            ["-v", "ARGS='in.pqr -o a.dx --at 1,2 -F x',B=2", "-q", "short"]
        );
        assert_eq!(
            read("-V -A geo 17 -p -5 -lwalltime=9 -N a b job.pbs").concat(),
            ["-V", "-A", "geo 17", "-p", "-5", "-l", "walltime=9", "-N", "a b"]
        );
        assert_eq!(read("-q short").concat(), ["-q", "short"]);
    }

    #[test]
    fn torque_gives_the_time_left_itself() {
        let job = Attributes::new(
            "Job Id: 7.head\n    exec_host = n01/0-3\n    Resource_List.walltime = 04:00:00\n    \
             Walltime.Remaining = 14266\n",
        );
        assert_eq!(job.left_s(0.0), Some(14266.0));
        assert!(job.grants().is_none());
        assert_eq!(Attributes::new("qstat: Unknown Job Id 7.head").left_s(0.0), None);
    }
}
