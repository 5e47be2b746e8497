//! The master's progress display and warnings.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::rc::Rc;

use crate::comm::launcher;
use crate::job::options::{ProgressStyle, RunOptions};
use crate::os::caller::{self, Observer};
use crate::os::format;
use crate::os::stdio::{show, warning};

const BAR_INTERVAL_S: f64 = 0.125;
/// A log gets a line after a quarter more of the time so far, within these bounds.
const LINE_INTERVAL_S: (f64, f64) = (2.0, 300.0);
/// The rate is taken over this many of the latest updates.
const RATE_SAMPLES: usize = 40;
const ERASE_LINE: &str = "\r\x1b[K";

/// An observed call shows its progress only after this time, so that a loop of short calls shows none.
const OBSERVED_DELAY_S: f64 = 1.0;

/// This process's terminal, or that of its launcher.
fn find_terminal() -> Option<File> {
    let own = io::stderr().as_fd().try_clone_to_owned().ok().map(File::from);
    own.filter(File::is_terminal).or_else(launcher::terminal)
}

fn can_draw_on(terminal: &Option<File>) -> bool {
    terminal.is_some() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// The master's stderr during a job.
pub struct Console {
    is_quiet: bool,
    style: ProgressStyle,
    terminal: Option<File>,
    /// The size of the job, and what that counts.
    size: (f64, &'static str),
    /// `(time_s, done)` at the latest updates.
    samples: VecDeque<(f64, f64)>,
    next_line_s: f64,
    is_bar_shown: bool,
    /// A library keeps its warnings for the caller.
    kept: Option<Vec<String>>,
    /// Whether the caller's [`Observer`] is offered the progress first.
    is_observed: bool,
}

impl Console {
    /// For a job of so many `pairs`.
    pub(crate) fn new(options: &RunOptions, pairs: f64) -> Self {
        let is_silent = options.quiet && options.progress == ProgressStyle::Auto;
        let terminal = if is_silent { None } else { find_terminal() };
        let style = match options.progress {
            ProgressStyle::Auto if options.quiet => ProgressStyle::None,
            ProgressStyle::Auto if can_draw_on(&terminal) => ProgressStyle::Bar,
            ProgressStyle::Auto => ProgressStyle::Lines,
            chosen => chosen,
        };
        Self {
            is_quiet: options.quiet,
            style,
            terminal,
            size: (pairs, "pairs"),
            samples: VecDeque::new(),
            // Whoever asks for lines by name gets one even from a short job.
            next_line_s: if options.progress == style { 0.0 } else { LINE_INTERVAL_S.0 },
            is_bar_shown: false,
            kept: None,
            is_observed: false,
        }
    }

    /// For a job of `hetrun map`.
    pub fn for_tasks(options: &RunOptions, tasks: usize) -> Self {
        let mut console = Self::new(options, 0.0);
        console.size = (tasks as f64, "tasks");
        console
    }

    /// Shows nothing but the progress that the caller has asked for, or observes.
    pub fn for_library(options: &RunOptions, pairs: f64) -> Self {
        Self::new(options, pairs).in_library(options)
    }

    /// The same console, inside someone else's program.
    pub fn in_library(mut self, options: &RunOptions) -> Self {
        self.kept = Some(Vec::new());
        self.is_observed = options.progress == ProgressStyle::Auto && caller::observer().is_some();
        self
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        self.kept.take().unwrap_or_default()
    }

    pub fn note(&mut self, text: &str) {
        if !self.is_quiet {
            self.erase_bar();
            show(&format!("{text}\n"));
        }
    }

    pub fn warn(&mut self, text: &str) {
        if let Some(kept) = &mut self.kept {
            return kept.push(text.into());
        }
        self.erase_bar();
        warning(text);
    }

    /// Shows that `done` of the job, from 0 to 1, has been computed after `now_s`, if it is time.
    pub fn progress(&mut self, now_s: f64, done: f64) {
        let is_due = self.samples.back().is_none_or(|last| now_s >= last.0 + BAR_INTERVAL_S);
        if (self.style == ProgressStyle::None && !self.is_observed) || !(is_due || done >= 1.0) {
            return;
        }
        let (then_s, done_then) = self.samples.front().copied().unwrap_or((now_s, done));
        // Old samples are kept while they are all that shows any progress.
        if self.samples.len() >= RATE_SAMPLES {
            self.samples.remove(usize::from(self.samples[1].1 >= done));
        }
        self.samples.push_back((now_s, done));
        let rate = (done - done_then) / (now_s - then_s);
        let mut text = format!("{:3.0}%", (100.0 * done).floor());
        if rate > 0.0 {
            let (size, unit) = self.size;
            let (speed, left) = (format::scaled(rate * size), (1.0 - done) / rate);
            text += &format!("  {speed}{unit}/s  {} left", format::duration(left));
        }
        if self.is_observed {
            self.offer_to_observer(now_s, done, &text);
        } else if self.style == ProgressStyle::Bar {
            self.draw_bar(done, &text);
        } else if now_s >= self.next_line_s && rate > 0.0 {
            self.next_line_s = now_s + (now_s / 4.0).clamp(LINE_INTERVAL_S.0, LINE_INTERVAL_S.1);
            show(&format!("progress: {text}\n"));
        }
    }

    fn offer_to_observer(&mut self, now_s: f64, done: f64, text: &str) {
        let is_shown = |observer: Rc<dyn Observer>| observer.show_progress(done, text);
        if now_s < OBSERVED_DELAY_S || caller::observer().is_some_and(is_shown) {
            return;
        }
        (self.is_observed, self.terminal) = (false, find_terminal());
        if can_draw_on(&self.terminal) {
            self.style = ProgressStyle::Bar;
            self.draw_bar(done, text);
        }
    }

    fn draw_bar(&mut self, done: f64, text: &str) {
        let size = self.terminal.as_ref().and_then(|t| rustix::termios::tcgetwinsize(t).ok());
        let columns = size.map(|size| size.ws_col.into()).filter(|n| *n > 0).unwrap_or(80_usize);
        let width = columns.saturating_sub(44).clamp(5, 50);
        let mut line = format!("[{:width$}] {text}", "#".repeat((done * width as f64) as usize));
        // A line that wraps cannot be erased.
        line.truncate(columns - 1);
        show(&format!("{ERASE_LINE}{line}"));
        self.is_bar_shown = true;
    }

    pub fn erase_bar(&mut self) {
        if std::mem::take(&mut self.is_bar_shown) {
            show(ERASE_LINE);
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.erase_bar();
    }
}
