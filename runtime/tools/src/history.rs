//! `hetrun history`.

use hetrun_core::Error;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::{format, stdio};
use hetrun_engine::records::history::folder::HistoryFolder;
use hetrun_engine::records::history::profile::Profile;

/// Prints the runs, oldest first.
pub(crate) fn list(options: &RunOptions, as_json: bool) -> Result<(), Error> {
    let folder = HistoryFolder::of(options).ok_or(Error::input(
        "there is no history to list; name its folder with --history or HETRUN_HISTORY",
    ))?;
    let place = folder.path().display();
    let mut found = folder
        .read_all()
        .map_err(|cause| Error::input(format!("cannot read the history in {place}: {cause}")))?;
    found.warnings.iter().for_each(|warning| stdio::warning(warning));
    found.profiles.reverse();
    if as_json {
        let text = serde_json::to_string_pretty(&found.profiles).expect("it is plain data");
        return stdio::print(&(text + "\n"));
    } else if found.profiles.is_empty() {
        stdio::notice(&format!("there are no runs in {place}"));
        return Ok(());
    }
    let header = [
        "ended (UTC)",
        "app",
        "state",
        "items",
        "outputs",
        "rounds",
        "nodes",
        "first node",
        "wall",
        "pairs/s",
        "memory",
    ];
    stdio::print(&(format::table(header, found.profiles.iter().map(row)) + "\n"))
}

fn row(run: &Profile) -> [String; 11] {
    [
        date(run.time),
        run.subject.app.escape_debug().to_string(),
        format!("{:?}", run.state).to_lowercase(),
        run.subject.items.to_string(),
        run.subject.outputs.to_string(),
        run.rounds.to_string(),
        run.nodes.to_string(),
        format::threads_and_gpus(run.first_node.cpu_threads, run.first_node.gpus),
        format::time(run.wall_s),
        format::scaled(run.pairs_per_s()),
        run.peak_memory_bytes.map_or("-".into(), |bytes| format::bytes(bytes as f64)),
    ]
}

fn date(unix_s: f64) -> String {
    let time = unix_s as libc::time_t;
    // SAFETY: zeros are a valid `tm`, and `gmtime_r` writes nothing else.
    let parts = unsafe {
        let mut parts = std::mem::zeroed();
        (!libc::gmtime_r(&time, &mut parts).is_null()).then_some(parts)
    };
    parts.map_or(
        "-".into(),
        |libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. }| {
            let (year, month) = (i64::from(tm_year) + 1900, tm_mon + 1);
            format!("{year}-{month:02}-{tm_mday:02} {tm_hour:02}:{tm_min:02}:{tm_sec:02}")
        },
    )
}
