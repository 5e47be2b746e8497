//! Reads and changes the directives at the top of a job script, and leaves all else as it is.

use hetrun_engine::cluster::batch::qstat::{self, FLAGS};
use hetrun_engine::job::values;

use super::quote::{directive_words, for_directive};

const PREFIX: &str = "#PBS";
/// The count travels in the script, so that submitting the first one again starts a new chain.
const COUNT_MARK: &str = "# hetrun: this is resubmission ";

/// A size for PBS, rounded up to whole megabytes.
pub(crate) fn size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 20) {
        megabytes if megabytes % 1024 == 0 => format!("{}gb", megabytes / 1024),
        megabytes => format!("{megabytes}mb"),
    }
}

/// A time for PBS, rounded up to whole seconds.
pub(crate) fn time(seconds: f64) -> String {
    let s = seconds.ceil() as u64;
    format!("{:02}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60)
}

#[derive(Clone)]
pub(crate) struct Script {
    lines: Vec<Vec<u8>>,
}

impl Script {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self { lines: bytes.split(|byte| *byte == b'\n').map(Vec::from).collect() }
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.lines.join(&b'\n')
    }

    /// The comments before the first command, where `qsub` looks, each with its place.
    fn head(&self) -> impl Iterator<Item = (usize, &str)> {
        let lines = self.lines.iter().map(|line| line.trim_ascii());
        let head = lines.take_while(|line| line.is_empty() || line.starts_with(b"#"));
        head.enumerate().filter_map(|(place, line)| Some((place, str::from_utf8(line).ok()?)))
    }

    fn directives(&self) -> impl Iterator<Item = (usize, Vec<String>)> {
        self.head()
            .filter_map(|(at, line)| Some((at, directive_words(line.strip_prefix(PREFIX)?)?)))
    }

    /// Whether it was written for `sbatch`, and not for `qsub`.
    pub(crate) fn is_for_sbatch(&self) -> bool {
        let first =
            self.head().find(|(_, line)| line.starts_with(PREFIX) || line.starts_with("#SBATCH"));
        first.is_some_and(|(_, line)| !line.starts_with(PREFIX))
    }

    /// Whether it has an option such as `-A`.
    pub(crate) fn has(&self, option: &str) -> bool {
        self.directives().flat_map(|(_, words)| words).any(|word| word.starts_with(option))
    }

    /// Whether it has one of these options, perhaps joined to flags as in `-VJ`.
    pub(crate) fn has_after_flags(&self, letters: [char; 2]) -> bool {
        let is_flag = |letter| FLAGS.contains(letter);
        let has = |word: String| {
            word.strip_prefix('-')
                .is_some_and(|it| it.trim_start_matches(is_flag).starts_with(letters))
        };
        self.directives().flat_map(|(_, words)| words).any(has)
    }

    /// The value of an option such as `-A`.
    pub(crate) fn value(&self, option: &str) -> Option<String> {
        self.directives().find_map(|(_, mut words)| values(&mut words, option).next().cloned())
    }

    /// The value that a list such as that of `-W` gives to `name`.
    pub(crate) fn item(&self, option: &str, name: &str) -> Option<String> {
        let find = |(_, mut words): (usize, Vec<String>)| {
            let value = |item: String| Some(item.strip_prefix(name)?.strip_prefix('=')?.to_owned());
            values(&mut words, option).find_map(|list| items(list).into_iter().find_map(value))
        };
        self.directives().find_map(find)
    }

    pub(crate) fn resource(&self, name: &str) -> Option<String> {
        self.item("-l", name)
    }

    /// The words of its `#SBATCH` lines.
    pub(crate) fn slurm_words(&self) -> impl Iterator<Item = String> {
        self.head().filter_map(|(_, line)| directive_words(line.strip_prefix("#SBATCH")?)).flatten()
    }

    /// Changes each value of `option`. One that is left empty goes, and the option with it.
    pub(crate) fn edit(&mut self, option: &str, change: impl Fn(&str) -> String) {
        for (place, old) in self.directives().collect::<Vec<_>>() {
            let mut words = old.clone();
            values(&mut words, option).for_each(|value| *value = change(value));
            if words != old {
                while let Some(at) = words.windows(2).position(|pair| pair == [option, ""]) {
                    words.drain(at..at + 2);
                }
                self.lines[place] = if words.is_empty() { "#".into() } else { line(&words) };
            }
        }
    }

    fn edit_items(&mut self, option: &str, change: impl Fn(&str) -> Option<String>) {
        let change = |item: String| change(&item);
        self.edit(option, |list| {
            items(list).into_iter().filter_map(change).collect::<Vec<_>>().join(",")
        });
    }

    /// Takes `name` out of the lists of `option`.
    pub(crate) fn remove_item(&mut self, option: &str, name: &str) {
        self.edit_items(option, |item| (item.split('=').next() != Some(name)).then(|| item.into()));
    }

    /// Gives `option` this value in place of its own. In the lists of `-l` and `-W`, only the items
    /// of the same names give way, as they do to the command line of `qsub`.
    pub(crate) fn set(&mut self, option: &str, value: &str) {
        if self.value(option).is_some_and(|own| own == value) {
            return;
        }
        if ["-l", "-W"].contains(&option) {
            for item in items(value) {
                self.remove_item(option, item.split('=').next().unwrap_or_default());
            }
        } else {
            self.edit(option, |_| String::new());
        }
        self.add(&[option.into(), value.into()]);
    }

    pub(crate) fn walltime_s(&self) -> Option<f64> {
        qstat::seconds(&self.resource("walltime")?)
    }

    /// Unless it is told to scatter them, PBS packs the chunks of a `select` on its `nodes`.
    fn chunks_per_node(&self, nodes: Option<u64>) -> u64 {
        let count = |chunk: &str| chunk.split(':').next().and_then(|n| n.parse::<u32>().ok());
        let select = self.resource("select").unwrap_or_default();
        let chunks: u64 = select.split('+').map(|chunk| count(chunk).map_or(1, u64::from)).sum();
        nodes.map_or(1, |nodes| (chunks / nodes).max(1))
    }

    /// The memory that it asks for on the node with the least. Without the number of `nodes` that
    /// share it, each `mem` is that of one node.
    pub(crate) fn memory_bytes(&self, nodes: Option<u64>) -> Option<u64> {
        let of_chunk = |chunk: &str| {
            values::size(chunk.split(':').find_map(|part| part.strip_prefix("mem="))?).ok()
        };
        let by_chunk =
            self.resource("select").and_then(|all| all.split('+').map(of_chunk).min()?);
        let by_job = || Some(values::size(&self.resource("mem")?).ok()? / nodes.unwrap_or(1));
        by_chunk.map(|bytes| bytes.saturating_mul(self.chunks_per_node(nodes))).or_else(by_job)
    }

    /// Asks for at least `bytes` on each node.
    pub(crate) fn raise_memory(&mut self, bytes: u64, nodes: Option<u64>) {
        let chunk_bytes = bytes.div_ceil(self.chunks_per_node(nodes));
        let raise = |chunk: &str| {
            let (old, others): (Vec<&str>, _) =
                chunk.split(':').partition(|p| p.starts_with("mem="));
            let old = old.first().and_then(|part| values::size(&part["mem=".len()..]).ok());
            format!("{}:mem={}", others.join(":"), size(chunk_bytes.max(old.unwrap_or(0))))
        };
        let change = |item: &str| match item.split_once('=') {
            Some(("select", all)) => {
                Some(format!("select={}", all.split('+').map(raise).collect::<Vec<_>>().join("+")))
            }
            Some(("mem" | "pmem", _)) => None,
            _ => Some(item.to_owned()),
        };
        let has_chunks = self.resource("select").is_some();
        self.edit_items("-l", change);
        let is_slurms = |line: &str| {
            let rest = line.strip_prefix("#SBATCH").unwrap_or_default().trim();
            rest.starts_with("--mem") && !rest.starts_with("--mem-bind") && !rest.contains(" -")
        };
        let overruled: Vec<_> =
            self.head().filter(|(_, line)| is_slurms(line)).map(|at| at.0).collect();
        overruled.into_iter().for_each(|place| self.lines[place] = "#".into());
        if !has_chunks {
            let total = size(bytes.saturating_mul(nodes.unwrap_or(1)));
            self.add(&["-l".into(), format!("mem={total}")]);
        }
    }

    /// Adds a directive after the others.
    pub(crate) fn add(&mut self, words: &[String]) {
        self.insert(line(words));
    }

    pub(crate) fn insert(&mut self, line: Vec<u8>) {
        let leads = |line: &str| [PREFIX, "#SBATCH", "#!"].iter().any(|own| line.starts_with(own));
        let last = self.head().filter(|(_, line)| leads(line)).last();
        self.lines.insert(last.map_or(0, |(place, _)| place + 1), line);
    }

    fn count_line(&self) -> Option<(usize, u32)> {
        self.head().find_map(|(at, line)| Some((at, line.strip_prefix(COUNT_MARK)?.parse().ok()?)))
    }

    /// How many jobs of its chain have come before this script's.
    pub(crate) fn resubmissions(&self) -> u32 {
        self.count_line().map_or(0, |(_, count)| count)
    }

    pub(crate) fn count_resubmission(&mut self) {
        let line = format!("{COUNT_MARK}{}", self.resubmissions().saturating_add(1)).into_bytes();
        match self.count_line() {
            Some((place, _)) => self.lines[place] = line,
            None => self.insert(line),
        }
    }
}

fn line(words: &[String]) -> Vec<u8> {
    let words: Vec<String> = words.iter().map(|word| for_directive(word)).collect();
    format!("{PREFIX} {}", words.join(" ")).into_bytes()
}

/// Each value of `option`. One that was joined to it is first made a word of its own.
fn values<'a>(words: &'a mut Vec<String>, option: &'a str) -> impl Iterator<Item = &'a mut String> {
    let is_joined = |word: &String| word.starts_with(option) && word.len() > option.len();
    while let Some(at) = words.iter().position(is_joined) {
        let value = words[at].split_off(option.len());
        words.insert(at + 1, value.trim_start_matches('-').into());
    }
    let mut follows_option = false;
    words.iter_mut().filter(move |word| std::mem::replace(&mut follows_option, *word == option))
}

/// Each `name=value` of a list. A value may have commas of its own.
fn items(list: &str) -> Vec<String> {
    let parts: Vec<&str> = list.split(',').collect();
    parts.chunk_by(|_, next| !next.contains('=')).map(|item| item.join(",")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn raised(text: &str, nodes: u64) -> String {
        let mut script = Script::new(text.as_bytes());
        script.raise_memory(3 * GIB, Some(nodes));
        assert_eq!(script.memory_bytes(Some(nodes)), Some(3 * GIB));
        String::from_utf8(script.bytes()).unwrap()
    }

    #[test]
    fn each_chunk_gets_more_memory_unless_it_has_enough() {
        assert_eq!(
            raised(
                "#!/bin/sh\n#PBS -lselect=1:mem=8gb:ncpus=4+3:ncpus=2,walltime=9 -j oe\nrun\n",
                4
            ),
            "#!/bin/sh\n#PBS -l select=1:ncpus=4:mem=8gb+3:ncpus=2:mem=3gb,walltime=9 -j oe\nrun\n"
        );
    }

    #[test]
    fn chunks_on_one_node_add_up() {
        let text = "#PBS -l select=8:ncpus=1:mem=256mb";
        let asked = |nodes| Script::new(text.as_bytes()).memory_bytes(nodes);
        assert_eq!([asked(Some(2)), asked(None)], [Some(GIB), Some(GIB / 4)]);
        assert_eq!(raised(text, 2), "#PBS -l select=8:ncpus=1:mem=768mb");
    }

    #[test]
    fn without_chunks_the_memory_is_for_all_nodes() {
        assert_eq!(
            raised(
                "#!/bin/sh\n#PBS -l nodes=2:ppn=4,pmem=1gb\n#PBS -l mem=2gb\nrun\n#PBS -l mem=1",
                2
            ),
            "#!/bin/sh\n#PBS -l nodes=2:ppn=4\n#PBS -l mem=6gb\n#\nrun\n#PBS -l mem=1"
        );
        assert_eq!(
            raised("#!/bin/sh\n#SBATCH -N 2\n#SBATCH --mem-per-cpu=1G\nrun\n", 1),
            "#!/bin/sh\n#SBATCH -N 2\n#PBS -l mem=3gb\n#\nrun\n"
        );
    }

    #[test]
    fn only_the_head_is_read() {
        let mut script = Script::new(
            b"#!/bin/sh\r\n# caf\xe9\n\n#PBS -l walltime=1:00:05 # -A no\r\n##PBS -q old\nrun\n#PBS -q late\n",
        );
        assert_eq!(
            (script.walltime_s(), script.has("-A"), script.has("-q")),
            (Some(3605.0), false, false)
        );
        assert_eq!((script.resubmissions(), script.memory_bytes(None)), (0, None));
        script.count_resubmission();
        script.count_resubmission();
        assert_eq!(Script::new(&script.bytes()).resubmissions(), 2);
    }
}
