//! Gives a user's program, in its batch job, the surroundings that it has where it is submitted.
//!
//! PBS passes on none of the submitter's variables, so a job would otherwise run the system's
//! `python` in place of that of the user's virtual environment.

use std::env;
use std::path::{Path, PathBuf};

use crate::batch::quote::for_bash;
use crate::job_command::{PROGRAM_VARIABLES, ProgramCommand};

/// Every job finds these. At the front of its `PATH` they would hide what its modules bring.
const SYSTEM_FOLDERS: [&str; 3] = ["/bin", "/usr/bin", "/usr/local/bin"];

/// The lines of the script, which follow those that load the modules.
pub(super) fn exports(program: &ProgramCommand) -> Vec<String> {
    let set = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    let is_by_name = !program.words[0].as_encoded_bytes().contains(&b'/');
    let found = program.locate().ok().filter(|_| is_by_name);
    let own = found.and_then(|path| Path::new(&path).parent().map(PathBuf::from));
    // A script may begin with `#!/usr/bin/env python`.
    let active = set("VIRTUAL_ENV").or(set("CONDA_PREFIX")).map(|it| Path::new(&it).join("bin"));
    let mut folders: Vec<PathBuf> = own.into_iter().chain(active).collect();
    folders.retain(|folder| !SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system)));
    folders.dedup();
    let path = env::join_paths(folders).ok().filter(|path| !path.is_empty());
    let others = PROGRAM_VARIABLES.into_iter().filter_map(|name| Some((name, set(name)?)));
    let export = |(name, value): (&str, _)| match name.ends_with("PATH") {
        true => format!(r#"export {name}={}"${{{name}:+:${name}}}""#, for_bash(value)),
        false => format!("export {name}={}", for_bash(value)),
    };
    path.map(|path| ("PATH", path)).into_iter().chain(others).map(export).collect()
}
