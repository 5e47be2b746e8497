//! Numbers and tables as people read them.

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Three digits and an SI prefix, to be followed by a unit.
pub fn scaled(mut value: f64) -> String {
    let mut prefixes = ["", "k", "M", "G", "T", "P", "E"].as_slice();
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1000.0, &prefixes[1..]);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", prefixes[0])
}

pub fn bytes(bytes: f64) -> String {
    scaled(bytes) + "B"
}

/// `12 s`, `3:05` or `1:02:03`.
pub fn duration(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        s @ ..60 => format!("{s} s"),
        s @ ..3600 => format!("{}:{:02}", s / 60, s % 60),
        s => format!("{}:{:02}:{:02}", s / 3600, s / 60 % 60, s % 60),
    }
}

/// As [`duration`], but with decimals below a minute.
pub fn time(seconds: f64) -> String {
    match seconds {
        ..9.995 => format!("{seconds:.2} s"),
        ..59.0 => format!("{seconds:.1} s"),
        _ => duration(seconds),
    }
}

/// `8 threads, 2 GPUs`, without what there is none of.
pub fn threads_and_gpus(threads: usize, gpus: usize) -> String {
    let parts = [(threads, "thread"), (gpus, "GPU")].into_iter().filter(|part| part.0 > 0);
    parts.map(|(number, noun)| count(number, noun)).collect::<Vec<_>>().join(", ")
}

/// CPU numbers as Linux lists them: `0-3,8`.
pub fn cpu_list(cpus: &[u32]) -> String {
    let mut cpus = cpus.to_vec();
    cpus.sort_unstable();
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Rows under a header, each column as wide as its widest cell.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_into_the_next_unit() {
        assert_eq!([999.4, 999.6, 12_345e6].map(bytes), ["999 B", "1.00 kB", "12.3 GB"]);
        assert_eq!([0.2, 59.5, 3723.0].map(duration), ["1 s", "1:00", "1:02:03"]);
        assert_eq!(cpu_list(&[8, 0, 2, 1, 10, 11]), "0-2,8,10-11");
    }
}
