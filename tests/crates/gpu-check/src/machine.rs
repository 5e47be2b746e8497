//! The machine under test: its GPUs, a folder to work in, and the tally of the checks.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hetrun_device::{Api, DriverScope, Gpu, Inventory};
use serde_json::Value;
use tempfile::TempDir;

use crate::outcome::{Outcome, median};

/// No command takes nearly this long.
const TIMEOUT: Duration = Duration::from_secs(150);

pub struct Machine {
    /// Under each API that can drive them.
    pub gpus: Vec<Gpu>,
    /// The stand-in is slow and proves nothing about speed, so jobs are tiny and no target is judged.
    pub is_stand_in: bool,
    folder: TempDir,
    failed: Vec<String>,
}

/// A program that lies beside this one, or else its bare name.
pub fn program(name: &str) -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name(name));
    beside.ok().filter(|path| path.exists()).unwrap_or(name.into())
}

impl Machine {
    pub fn find() -> Outcome<Self> {
        let inventory = Inventory::discover(DriverScope::Gpus);
        for gpu in inventory.gpus.iter().filter(|gpu| !gpu.is_cpu) {
            println!(
                "{gpu}: {}{}",
                gpu.name,
                gpu.problem.as_ref().map_or(String::new(), |p| format!(", unusable: {p}"))
            );
        }
        let gpus: Vec<Gpu> = inventory
            .gpus
            .iter()
            .filter(|gpu| !gpu.is_cpu && gpu.problem.is_none())
            .cloned()
            .collect();
        if gpus.is_empty() {
            let causes: Vec<_> = inventory
                .absences
                .iter()
                .map(|(api, why)| format!("{}: {why}", api.name()))
                .collect();
            return Err(format!("there is no usable GPU ({})", causes.join("; ")).into());
        }
        let is_stand_in = gpus.iter().any(|gpu| gpu.name.contains("stand-in"));
        // OpenCL on the same card must not hide that CUDA was never tried.
        let unusable = inventory
            .gpus
            .iter()
            .filter(|gpu| gpu.problem.is_some())
            .map(|gpu| format!("{gpu} is unusable"));
        let failed = unusable.chain(inventory.shortfall.clone()).collect();
        Ok(Self { gpus, is_stand_in, folder: tempfile::tempdir()?, failed })
    }

    /// The first GPU of each API. The others are taken to be like it.
    pub fn one_of_each(&self) -> Vec<Gpu> {
        [Api::Cuda, Api::OpenCl]
            .iter()
            .filter_map(|api| self.gpus.iter().find(|gpu| gpu.api == *api).cloned())
            .collect()
    }

    /// `real` on a GPU, and `tiny` on the stand-in.
    pub fn size<T>(&self, real: T, tiny: T) -> T {
        if self.is_stand_in { tiny } else { real }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A command whose words have no spaces in them. Its programs are looked for beside this one.
    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace().enumerate().map(|(index, word)| match word {
            _ if index == 0 || word.starts_with("hetrun") => program(word),
            _ => word.into(),
        });
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("HETRUN_CACHE", self.path("cache")).env("HETRUN_HISTORY", "");
        command
    }

    /// Starts a command, whose output goes to a log.
    pub fn start(&self, line: &str) -> Outcome<Child> {
        let log = File::create(self.path("log"))?;
        let started = self.command(line).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(started.map_err(|cause| format!("cannot run {line}: {cause}"))?)
    }

    /// Waits for a command, which must succeed in time, and does `meanwhile` again and again.
    pub fn finish(&self, mut child: Child, mut meanwhile: impl FnMut()) -> Outcome {
        let started = Instant::now();
        while child.try_wait()?.is_none() && started.elapsed() < TIMEOUT {
            meanwhile();
            std::thread::sleep(Duration::from_millis(2));
        }
        let is_late = child.try_wait()?.is_none() && child.kill().is_ok();
        match child.wait()? {
            status if status.success() => Ok(()),
            _ if is_late => {
                Err(format!("no end after {} s\n{}", TIMEOUT.as_secs(), self.log()).into())
            }
            status => Err(format!("{status}\n{}", self.log()).into()),
        }
    }

    /// What the latest command has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path("log")).unwrap_or_default()).into()
    }

    pub fn run(&self, line: &str) -> Outcome {
        Ok(self.finish(self.start(line)?, || {}).map_err(|cause| format!("{line}: {cause}"))?)
    }

    /// Runs a job in which no worker may fail, and returns its report.
    pub fn job(&self, line: &str) -> Outcome<Value> {
        self.run(&format!("{line} --max-restarts 0 --report report.json"))?;
        let report = self.report()?;
        let failures =
            report["devices"].as_array().into_iter().flatten().map(|device| &device["failures"][0]);
        match failures.into_iter().find(|failure| !failure.is_null()) {
            Some(failure) => Err(format!("{line}: {}", failure["cause"]).into()),
            None => Ok(report),
        }
    }

    pub fn report(&self) -> Outcome<Value> {
        Ok(serde_json::from_slice(&std::fs::read(self.path("report.json"))?)?)
    }

    /// The whole lines of `events.jsonl`.
    pub fn events(&self) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path("events.jsonl")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// A job would add its events to those of the last.
    pub fn forget_events(&self) {
        let _ = std::fs::remove_file(self.path("events.jsonl"));
    }

    /// Runs an iterative job, and returns its report and the median time from the end of one round
    /// to the end of the next. The first round starts the device, and the last may be of another
    /// kind, so they do not count.
    pub fn time_rounds(&self, line: &str) -> Outcome<(Value, f64)> {
        self.forget_events();
        let report = self.job(&format!("{line} --events events.jsonl"))?;
        let rounds = self.events().into_iter().filter(|event| event["event"] == "round_finished");
        match &rounds.filter_map(|round| round["duration_s"].as_f64()).collect::<Vec<_>>()[..] {
            [_, times_s @ .., _] if !times_s.is_empty() => Ok((report, median(times_s.into()))),
            _ => Err(format!("{line}: too few rounds to time").into()),
        }
    }

    /// Fails with a `finding` whose target is not met, except on the stand-in.
    pub fn judge(&self, finding: String, is_met: bool) -> Outcome<String> {
        match self.is_stand_in {
            true => Ok(format!("not judged on the stand-in: {finding}")),
            false if is_met => Ok(finding),
            false => Err(finding.into()),
        }
    }

    /// Shows what `check` has found, or why it has failed.
    pub fn check(&mut self, name: &str, check: impl FnOnce(&Self) -> Outcome<String>) {
        let started = Instant::now();
        match check(self) {
            Ok(finding) => {
                println!("  ok      {name:44} {:5.1} s  {finding}", started.elapsed().as_secs_f64())
            }
            Err(cause) => {
                println!("  FAILED  {name}: {cause}");
                self.failed.push(name.into());
            }
        }
    }

    pub fn conclude(&self) -> Outcome {
        if !self.failed.is_empty() {
            return Err(format!("these failed: {}", self.failed.join("; ")).into());
        }
        println!("{}", self.size("all passed", "all passed on the stand-in, which is not a GPU"));
        Ok(())
    }
}
