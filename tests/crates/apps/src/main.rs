//! An app with a known answer that misbehaves on request, for the whole-program tests.
//!
//! Output `j` is the sum of `(i + 1) * (j % 7 + 1)` over the items `i`. All of it is exact in
//! `f64`, so an item that is lost or counted twice changes the result, which `finish` checks. In a
//! job too long for that, `i` starts again from 0 every [`PERIOD`] items.

use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use hetrun::{App, Error, Job, Kernel, RunOptions, Tile};
use hetrun_tools::LaunchOptions;
use serde_json::{Value, json};

const PERIOD: usize = 1 << 16;
/// The most items whose sums are exact without it.
const PLAIN_ITEMS_MAX: usize = 50_000_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fault {
    Panic,
    Segfault,
    Exit,
    Hang,
    /// Takes 100 MiB for each item of a call.
    Gorge,
    /// Prints a line, and does no harm.
    Chatter,
    Nan,
    NoKernel,
    PanicInPrepare,
    PanicInFinish,
}

#[derive(Parser)]
struct Triangle {
    #[arg(long, default_value = "1000")]
    items: usize,
    #[arg(long, default_value = "1")]
    outputs: usize,
    #[arg(long, default_value = "1")]
    block: usize,
    /// Sleep this long for each item, so that a job takes time but no CPU
    #[arg(long, default_value = "0")]
    item_ms: f64,
    #[arg(long)]
    fault: Option<Fault>,
    /// The item at which a kernel's fault strikes
    #[arg(long, default_value = "0")]
    fault_item: usize,
    /// Strike only if this file can be removed, and so only once
    #[arg(long)]
    fault_token: Option<PathBuf>,
    /// Keep this much memory for good, for each item
    #[arg(long, default_value = "0")]
    leak_kib: usize,
    /// Take this much for each item of a call, and give it back
    #[arg(long, default_value = "0")]
    scratch_kib: usize,
    /// Take this much when a worker starts
    #[arg(long, default_value = "0")]
    hold_mib: usize,
    /// Have an input of this size, which each worker reads when it starts
    #[arg(long, default_value = "0")]
    input_mib: usize,
    /// Have the master take this much more each second
    #[arg(long, default_value = "0")]
    master_mib_per_s: usize,
    /// Read all of this file in each call
    #[arg(long)]
    read: Option<PathBuf>,
    /// Sleep ten times as long while this file exists; {} stands for the host's name
    #[arg(long)]
    slow_token: Option<String>,
    /// Panic in a call that has more items than this
    #[arg(long)]
    call_items_max: Option<usize>,
    #[command(flatten)]
    options: RunOptions,
}

/// Takes memory and touches it.
fn take(bytes: usize) -> Vec<u8> {
    std::hint::black_box(vec![1; bytes])
}

fn factor(output: usize) -> f64 {
    (output % 7 + 1) as f64
}

impl Triangle {
    /// The sum over the first so many `items`.
    fn triangle(&self, items: usize) -> f64 {
        let plain = |items: usize| items * (items + 1) / 2;
        match self.items {
            ..=PLAIN_ITEMS_MAX => plain(items) as f64,
            _ => (items / PERIOD * plain(PERIOD) + plain(items % PERIOD)) as f64,
        }
    }

    fn slowness(&self) -> f64 {
        let is_there = |token: &String| {
            let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
            fs::exists(token.replace("{}", host.trim())).unwrap()
        };
        if self.slow_token.as_ref().is_some_and(is_there) { 10.0 } else { 1.0 }
    }
    fn fault_in(&self, items: &Range<usize>) -> Option<Fault> {
        let has_token = || self.fault_token.as_ref().is_none_or(|t| fs::remove_file(t).is_ok());
        self.fault.filter(|_| items.contains(&self.fault_item) && has_token())
    }
}

impl App for Triangle {
    const NAME: &'static str = "triangle";

    type Context = ();

    fn prepare(&self, _: &RunOptions) -> Result<(Job, ()), Error> {
        assert!(self.fault != Some(Fault::PanicInPrepare), "as asked");
        if let bytes @ 1.. = (self.master_mib_per_s << 20) / 20 {
            std::thread::spawn(move || {
                loop {
                    take(bytes).leak();
                    std::thread::sleep(Duration::from_millis(50));
                }
            });
        }
        let job = Job::new(self.items, self.outputs, take(self.input_mib << 20)).block(self.block);
        Ok((job.bound(7.0 * self.triangle(self.items)), ()))
    }

    fn kernel<'a>(&'a self, input: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        assert!(input.iter().step_by(4096).all(|byte| *byte == 1));
        take(self.hold_mib << 20).leak();
        match self.fault {
            Some(Fault::NoKernel) => Err(Error::failure("no kernel, as asked")),
            _ => Ok(self),
        }
    }

    fn finish(&self, (): (), sum: &[f64]) -> Result<Value, Error> {
        assert!(self.fault != Some(Fault::PanicInFinish), "as asked");
        let is_wrong = |(output, value): &(usize, &f64)| {
            **value != self.triangle(self.items) * factor(*output)
        };
        match sum.iter().enumerate().find(is_wrong) {
            Some((output, value)) => {
                Err(Error::failure(format!("output {output} is wrong: {value}")))
            }
            None => Ok(json!({"first": sum[0], "checked": sum.len()})),
        }
    }
}

impl Kernel for &Triangle {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        assert!(self.call_items_max.is_none_or(|most| items.len() <= most), "too many items");
        let outputs = tile.outputs();
        let share = (items.len() * outputs.len()) as f64 / self.outputs as f64;
        std::thread::sleep(Duration::from_secs_f64(share * self.slowness() * self.item_ms / 1e3));
        let sum = self.triangle(items.end) - self.triangle(items.start);
        outputs.clone().for_each(|output| tile.add(output, &[sum * factor(output)]));
        if self.fault == Some(Fault::Gorge) {
            take(items.len() * (100 << 20));
        }
        take(items.len() * (self.leak_kib << 10)).leak();
        take(items.len() * (self.scratch_kib << 10));
        if let Some(path) = &self.read {
            std::io::copy(&mut File::open(path).unwrap(), &mut std::io::sink()).unwrap();
        }
        // The terms are in the partial by now, so a fault that let them count would show.
        match self.fault_in(&items) {
            Some(Fault::Panic) => panic!("as asked"),
            Some(Fault::Exit) => std::process::exit(0),
            // SAFETY: raising a signal touches no memory.
            Some(Fault::Segfault) => drop(unsafe { libc::raise(libc::SIGSEGV) }),
            Some(Fault::Hang) => std::thread::sleep(Duration::MAX),
            Some(Fault::Chatter) => eprintln!("chatter"),
            Some(Fault::Nan) => tile.add(outputs.start, &[f64::NAN]),
            _ => {}
        }
    }
}

/// `hetrun launch` for this app, whose jobs take time but no CPU.
#[derive(Parser)]
struct Launch {
    #[arg(value_parser = ["launch"])]
    command: String,
    #[command(flatten)]
    launch: LaunchOptions,
    #[arg(last = true)]
    job: Vec<OsString>,
}

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|word| word == "launch") {
        return hetrun::main(|Launch { launch, job, .. }, session| {
            let app = Triangle::parse_from([OsString::new()].iter().chain(&job));
            let job = hetrun_tools::JobCommand {
                app: Triangle::NAME.into(),
                words: job,
                options: app.options,
                map: None,
                program: None,
            };
            hetrun_tools::launch(session, &launch, &job)
        });
    }
    hetrun::main(|app: Triangle, session| session.run(&app, &app.options))
}
