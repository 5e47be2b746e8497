//! Whether a rank may leave the CPUs to which its launcher has bound it.
//!
//! A launcher binds each rank to a core or a socket, whereas one rank of hetrun uses a whole node.
//! So that binding is widened, unless the user has named CPUs. Some launchers show such a list only
//! in their command line, on the first node, so all ranks go by the word of one that can see it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use super::current::{CURRENT, local_launcher};
use super::table::{Launcher, OPEN_MPI_5};
use crate::os::proc;

/// Whether some rank of the job has found that the user named no CPUs.
static IS_FREE: AtomicBool = AtomicBool::new(false);

/// Whether this rank can tell that the user has named no CPUs.
pub fn sees_no_cpu_list() -> bool {
    let Some(launcher) = CURRENT.filter(|launcher| launcher.binding.sign.is_some()) else {
        return false;
    };
    let witness = if launcher.binding.exports_lists { local_launcher() } else { proc::mpirun() };
    let Some(pid) = witness else { return false };
    let own: Vec<OsString> = env::args_os().collect();
    let words: Vec<_> = proc::arguments(pid).filter(|word| !own.contains(word)).collect();
    // A rank that its launcher has not bound may have been by a wrapper, such as `numactl`.
    let is_unbound = has_any(&line(&words), &["-bind-to none", "-bind-to=none"]);
    !is_unbound && !launcher.names_cpus(Path::new(&format!("/proc/{pid}/exe")), &words)
}

/// Takes the word of the job's other ranks: whether any [`sees_no_cpu_list`].
pub fn settle_binding(is_free: bool) {
    IS_FREE.store(is_free, Ordering::Relaxed);
}

/// The launcher's process on this node, if it narrowed this rank's CPUs to less than the job's.
pub fn binder() -> Option<u32> {
    env::var_os((*CURRENT)?.binding.sign?)?;
    local_launcher().filter(|_| IS_FREE.load(Ordering::Relaxed))
}

impl Launcher {
    /// The options that make `program` bind nothing, unless the user's `words` choose a binding.
    pub fn unbound(&self, program: &Path, words: &[OsString]) -> &'static [&'static str] {
        let is_chosen = has_any(&line(words), self.binding.choices);
        if is_chosen || self.names_cpus(program, words) { &[] } else { self.binding.none }
    }

    /// The setting that allows `program` more ranks than cores. Open MPI 5 then binds some ranks to
    /// all CPUs, so it gets none if the user has excluded any.
    pub fn oversubscription(
        &self,
        program: &Path,
        words: &[OsString],
    ) -> Option<(&'static str, &'static str)> {
        self.oversubscribe.filter(|_| self != &OPEN_MPI_5 || !self.names_cpus(program, words))
    }

    /// Whether its `words`, its variables or the parameter files of `program` name CPUs.
    fn names_cpus(&self, program: &Path, words: &[OsString]) -> bool {
        let binding = &self.binding;
        let is_setting = |name: &OsString| {
            binding.variables.iter().any(|p| name.as_encoded_bytes().starts_with(p.as_bytes()))
        };
        let variables = env::vars_os().filter(|(name, _)| is_setting(name));
        let read = |file: &&str| {
            let path = match file.strip_prefix("~/") {
                Some(file) => env::home_dir()?.join(file),
                None => program.canonicalize().ok()?.parent()?.join(file),
            };
            let text = fs::read_to_string(path).ok()?;
            Some(text.lines().filter_map(|line| line.split('#').next()).collect::<String>())
        };
        let mut texts = variables
            .map(|(name, value)| line(&[name, value]))
            .chain([line(words)])
            .chain(binding.files.iter().filter_map(read));
        texts.any(|text| has_any(&text, binding.lists))
    }
}

fn line(words: &[OsString]) -> String {
    words.join(" ".as_ref()).to_string_lossy().into_owned()
}

fn has_any(text: &str, parts: &[&str]) -> bool {
    let text = text.to_ascii_lowercase();
    parts.iter().any(|part| text.contains(part))
}
