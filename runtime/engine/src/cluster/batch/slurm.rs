//! Slurm's short forms for lists of nodes, counts and times.

use super::qstat;

/// More nodes than any job has. A few characters can stand for many more.
const NODES_MAX: usize = 1 << 16;
/// No host's name is longer, in bytes.
const NAME_MAX: usize = 255;
const DIGITS_MAX: usize = 20;

/// The names in a list such as `gpu[01-03,7],rack[1-2]n[1-2]`.
pub(super) fn node_names(list: &str) -> Option<Vec<String>> {
    let mut is_inside = false;
    let is_between = |letter| {
        is_inside = letter == '[' || (is_inside && letter != ']');
        letter == ',' && !is_inside
    };
    let mut all = Vec::new();
    for pattern in list.trim().split(is_between) {
        let (mut names, mut rest) = (vec![String::new()], pattern);
        while let Some((stem, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            let numbers = numbers(ranges, (NODES_MAX - all.len()) / names.len())?;
            let next_stem_bytes = after.find('[').unwrap_or(after.len());
            if names[0].len() + stem.len() + next_stem_bytes > NAME_MAX {
                return None;
            }
            let longer = |name| numbers.iter().map(move |number| format!("{name}{stem}{number}"));
            (names, rest) = (names.iter().flat_map(longer).collect(), after);
        }
        all.extend(names.into_iter().map(|name| name + rest));
        if all.len() > NODES_MAX {
            return None;
        }
    }
    Some(all)
}

fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) =
            (first.len(), first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
        if last.checked_sub(first)? >= (most - numbers.len()) as u64 || width > DIGITS_MAX {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// The counts in a list such as `32(x2),16`, one for each node.
pub(super) fn counts(list: &str) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for entry in list.trim().split(',') {
        let (count, times) = entry.trim_end_matches(')').split_once("(x").unwrap_or((entry, "1"));
        let times = times.parse().ok().filter(|times| *times <= NODES_MAX - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<usize>().ok()?, times));
    }
    Some(counts)
}

/// The seconds in `[D-][HH:]MM:SS`. None for `UNLIMITED`.
pub(super) fn seconds(time: &str) -> Option<f64> {
    let (days, rest) = time.split_once('-').unwrap_or(("0", time));
    Some(86400.0 * f64::from(days.parse::<u32>().ok()?) + qstat::seconds(rest)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_spelled_out_as_scontrol_does() {
        let names = node_names("gpu[09-10,7],login,r[1-2]n[1-2]b").unwrap();
        assert_eq!(names, ["gpu09", "gpu10", "gpu7", "login", "r1n1b", "r1n2b", "r2n1b", "r2n2b"]);
        assert_eq!(counts("72(x2),36").unwrap(), [72, 72, 36]);
        let times = ["0:07", "4-04:00:01", "UNLIMITED"].map(seconds);
        assert_eq!(times, [Some(7.0), Some(360_001.0), None]);
    }

    #[test]
    fn a_broken_or_endless_list_is_refused() {
        for list in ["n[1-", "n[2-1]", "n[a]", "n[0-99999999999]", "a[1-999]b[1-999]"] {
            assert_eq!(node_names(list), None, "{list}");
        }
        assert_eq!([counts("1(x99999999999)"), counts("")], [None, None]);
    }
}
