//! `hetrun report`: one run as a page of HTML that needs no other file and no script.

mod costs;
mod diagnosis;
mod from_events;
mod gpu_waits;
mod json;
mod read;
mod run;
mod sections;
mod table;
mod text;
mod timeline;

use std::io::Write;
use std::path::PathBuf;

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::job::output_file::OutputFile;
use hetrun_engine::os::stdio;

/// Draws a run as a page of HTML: its timeline, devices and faults, and what limited it
#[derive(Clone, Debug, clap::Args)]
pub struct PageOptions {
    /// What --report, --trace or --events wrote, or a run in the history folder
    file: PathBuf,

    /// The page to write [default: FILE, ending in .html]
    #[arg(short, long, value_name = "F.html")]
    output: Option<PathBuf>,

    /// Replace a file that has the page's default name
    #[arg(long)]
    overwrite: bool,
}

/// Writes the page. For this command `--events` names a log to read, for a report that has no
/// timeline of its own.
pub(crate) fn write(page: &PageOptions, options: &RunOptions) -> Result<(), Error> {
    let mut run = read::run(&page.file)?;
    if let Some(path) = &options.events {
        read::add_log(&mut run, path)?;
    }
    let path = page.output.clone().unwrap_or_else(|| page.file.with_extension("html"));
    let file = match page.output.is_some() || page.overwrite {
        true => OutputFile::new(&path)?,
        false => OutputFile::with_default_name(&path, options)?,
    };
    if options.events.iter().chain([&page.file]).any(|input| file.collides_with(input)) {
        let path = path.display();
        return Err(Error::input(format!("the page would replace {path}; name another with -o")));
    }
    file.check_name()?;
    let diagnosis = diagnosis::diagnose(&run);
    let html = sections::render(&run, &diagnosis)?;
    file.write(|file| file.write_all(html.as_bytes()))?;
    if !options.quiet {
        let summary = format!("{} {}", diagnosis.finding, diagnosis.advice);
        stdio::notice(&format!("{}\nwrote {}", text::printable(&summary), path.display()));
    }
    Ok(())
}
