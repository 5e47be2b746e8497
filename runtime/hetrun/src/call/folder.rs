//! Finds the checkpoint folder of one sum among those of a program.
//!
//! A folder is named `sum-HASH-N`. The hash is of all that hetrun can see of the sum, and `N` tells
//! apart the sums that differ only in their [`Probe`]. The first release wrote `sum-HASH`, with no probe.
//! A sum from source needs no probe, since the hash covers its text.

use std::io;
use std::path::{Path, PathBuf};

use hetrun_core::{Error, cannot};
use hetrun_engine::checkpoint;
use hetrun_engine::checkpoint::generation::{Checkpoint, JobWork};
use hetrun_engine::checkpoint::identity::{Axis, Identity};
use hetrun_engine::checkpoint::names::PROBE;
use hetrun_engine::checkpoint::probe::Probe;
use hetrun_engine::checkpoint::program_folder::SUM;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::round;
use hetrun_engine::os::halt::into_error;
use hetrun_engine::os::isolation;

use super::context::{Call, Computation};

pub(crate) struct SumFolder {
    pub(crate) path: PathBuf,
    identity: Identity,
    /// That of the sums that are there. None if there are none.
    pub(crate) axis: Option<Axis>,
    /// Whether this call must write a probe.
    pub(crate) needs_probe: bool,
    warnings: Vec<String>,
}

pub(super) fn identify(call: &Call<'_>, options: &RunOptions) -> Result<Identity, Error> {
    let settings = call.settings;
    let mut identity = Identity::new(settings.name, call.job, options.is_reproducible(), true)?;
    identity.input_fingerprint = round::fingerprint(call.input);
    let is_one_kind = options.is_reproducible() && settings.is_rounded();
    identity.parameters.extend([
        ("the state".into(), round::fingerprint(settings.state)),
        ("the step".into(), format!("{:?}, call {}", settings.step, call.number)),
        ("the GPU source".into(), round::fingerprint(format!("{:?}", settings.gpu).as_bytes())),
        ("the bound".into(), format!("{:?}", settings.bound)),
        (
            "the kind of device".into(),
            if is_one_kind { call.cluster.devices[0].spec.kind() } else { "any" }.into(),
        ),
    ]);
    if let Computation::Source { program, kernel, .. } = call.computation {
        identity.parameters.extend(program.identity());
        let targets = kernel.targets.map(|buffer| round::fingerprint(buffer.bytes()));
        identity.parameters.extend(targets.map(|targets| ("the targets".into(), targets)));
    }
    Ok(identity)
}

impl SumFolder {
    /// The folder whose sums this call may continue, or else one without sums. The sums of another
    /// computation stay, so that it can still continue.
    pub(crate) fn find(root: &Path, call: &Call<'_>, options: &RunOptions) -> Result<Self, Error> {
        let (identity, subject) = (identify(call, options)?, call.probe_subject());
        let text = serde_json::to_vec(&identity).expect("it holds only text and numbers");
        let stem = format!("{SUM}{}", &round::fingerprint(&text)[..16]);
        let entries = root.read_dir().into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<String> = names.filter(|name| name.starts_with(&stem)).collect();
        // A folder that can be checked comes before the one that may have no probe.
        names.sort_unstable_by(|a, b| b.cmp(a));
        let (mut warnings, mut taken) = (Vec::new(), Vec::new());
        for name in names {
            let path = root.join(&name);
            let axis @ Some(_) = checkpoint::examine(&path, &identity)? else { continue };
            let Some(subject) = subject else {
                return Ok(Self { path, identity, axis, needs_probe: false, warnings });
            };
            let place = path.display();
            let why = match Probe::read(&path) {
                Ok(probe) => {
                    let matches = isolation::as_kernel(|| probe.matches(subject));
                    if matches.map_err(cannot("start a thread"))? {
                        let needs_probe = !probe.covers(subject);
                        return Ok(Self { path, identity, axis, needs_probe, warnings: vec![] });
                    }
                    "is of another computation: the kernel now gives other terms for the same items"
                        .into()
                }
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && name == stem => {
                    let warnings = vec![format!(
                        "the checkpoint in {place} is continued unchecked, since an earlier hetrun saved it with no probe; the result is wrong if the kernel or what it reads has changed since"
                    )];
                    return Ok(Self { path, identity, axis, needs_probe: true, warnings });
                }
                Err(cause) => format!("cannot be checked ({PROBE}: {cause})"),
            };
            warnings.push(format!(
                "the checkpoint in {place} {why}; it is left as it is, and this sum begins anew"
            ));
            taken.push(name);
        }
        let mut free = (1..=taken.len() + 1).map(|number| format!("{stem}-{number}"));
        let name = free.find(|name| !taken.contains(name)).expect("they outnumber the taken ones");
        Ok(Self {
            path: root.join(name),
            identity,
            axis: None,
            needs_probe: subject.is_some(),
            warnings,
        })
    }

    pub(crate) fn claim(
        &self,
        work: JobWork<'_>,
        options: &RunOptions,
    ) -> Result<Checkpoint, Error> {
        let claimed = Checkpoint::claim(&self.path, &self.identity, Some(work), options);
        let mut checkpoint = claimed.map_err(into_error)?;
        if self.axis.is_none() {
            if checkpoint.inherited_share > 0.0 {
                let place = self.path.display();
                return Err(Error::input(format!("another job has just saved sums in {place}")));
            }
            // The probe of a call that saved nothing must not vouch for the sums of this one.
            let _ = std::fs::remove_file(self.path.join(PROBE));
        }
        checkpoint.warnings.extend_from_slice(&self.warnings);
        Ok(checkpoint)
    }
}
