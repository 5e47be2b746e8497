//! Parses the values of options: counts, sizes and times.

/// The longest time that any option may give: about three years.
const SECONDS_MAX: f64 = 1e8;

/// A number of nodes, cores or GPUs.
pub fn count<const LEAST: usize>(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (LEAST..=4096).contains(count));
    count.ok_or(format!("expected a number from {LEAST} to 4096"))
}

/// Bytes, with units in powers of 1,024 as batch systems read them.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let is_unit = |prefix: &str| {
        unit.strip_prefix(prefix).is_some_and(|rest| ["", "b", "ib"].contains(&rest))
    };
    let power = ["", "k", "m", "g", "t"].into_iter().position(is_unit);
    let bytes =
        number.trim().parse::<f64>().ok().zip(power).map(|(n, p)| n * 1024_f64.powi(p as i32));
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("expected a size such as 200MiB or 4gb")
}

pub fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=SECONDS_MAX).contains(seconds));
    seconds.ok_or("expected seconds from 0.001 to 1e8")
}

pub fn walltime(text: &str) -> Result<f64, &'static str> {
    let add =
        |sum: f64, part: &str| Some(60.0 * sum + part.parse().ok().filter(|n: &f64| *n >= 0.0)?);
    let total = text.splitn(3, ':').try_fold(0.0, add);
    total
        .filter(|total| *total > 0.0 && *total <= SECONDS_MAX)
        .ok_or("expected a time such as 90, 30:00 or 12:00:00")
}
