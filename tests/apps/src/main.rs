//! An app with a known answer that misbehaves on request, for the whole-program tests.
//!
//! Output `j` is the sum of `(i + 1) * (j % 7 + 1)` over the items `i`. All of it is exact in
//! `f64`, so an item that is lost or counted twice changes the result, which `finish` checks.

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use hetrun::{App, Error, Job, Kernel, RunOptions, Tile};
use serde_json::{Value, json};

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
    #[command(flatten)]
    options: RunOptions,
}

fn triangle(items: usize) -> f64 {
    (items * (items + 1) / 2) as f64
}

fn factor(output: usize) -> f64 {
    (output % 7 + 1) as f64
}

impl Triangle {
    fn fault_in(&self, items: &Range<usize>) -> Option<Fault> {
        let has_token =
            || self.fault_token.as_ref().is_none_or(|t| std::fs::remove_file(t).is_ok());
        self.fault.filter(|_| items.contains(&self.fault_item) && has_token())
    }
}

impl App for Triangle {
    const NAME: &'static str = "triangle";

    type Context = ();

    fn prepare(&self, _: &RunOptions) -> Result<(Job, ()), Error> {
        assert!(self.fault != Some(Fault::PanicInPrepare), "as asked");
        let job = Job::new(self.items, self.outputs, Vec::new()).block(self.block);
        Ok((job.bound(7.0 * triangle(self.items)), ()))
    }

    fn kernel<'a>(&'a self, _: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        match self.fault {
            Some(Fault::NoKernel) => Err(Error::failure("no kernel, as asked")),
            _ => Ok(self),
        }
    }

    fn finish(&self, (): (), sum: &[f64]) -> Result<Value, Error> {
        assert!(self.fault != Some(Fault::PanicInFinish), "as asked");
        let is_wrong =
            |(output, value): &(usize, &f64)| **value != triangle(self.items) * factor(*output);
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
        let outputs = tile.outputs();
        let share = (items.len() * outputs.len()) as f64 / self.outputs as f64;
        std::thread::sleep(Duration::from_secs_f64(share * self.item_ms / 1e3));
        let sum = triangle(items.end) - triangle(items.start);
        outputs.clone().for_each(|output| tile.add(output, &[sum * factor(output)]));
        if self.fault == Some(Fault::Gorge) {
            std::hint::black_box(vec![1_u8; items.len() * (100 << 20)]);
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

fn main() -> ExitCode {
    hetrun::main(|app: Triangle, session| session.run(&app, &app.options))
}
