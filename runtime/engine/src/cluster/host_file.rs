//! Host files, in the forms of Open MPI, MPICH and PBS.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use hetrun_core::Error;

const FILE_BYTES_MAX: u64 = 16 << 20;
const HOSTS_MAX: usize = 1 << 16;
/// The most domains in which one name may stand.
const NAMESAKES_MAX: usize = 256;
const SLOTS_MAX: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ListedHost {
    pub name: String,
    /// The ranks to start there.
    pub slots: usize,
}

pub fn read(path: &Path) -> Result<Vec<ListedHost>, Error> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read =
        File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::input(format!("cannot read {name}: {cause}")))? as u64
        > FILE_BYTES_MAX
    {
        return Err(Error::input(format!("{name} is larger than {FILE_BYTES_MAX} bytes")));
    }
    parse(&String::from_utf8_lossy(&bytes))
        .map_err(|(line, cause)| Error::input(format!("{name}, line {line}: {cause}")))
}

/// Whether one name is the other, with or without more of its domain.
fn is_same(a: &str, b: &str) -> bool {
    a.split('.').zip(b.split('.')).all(|(a, b)| a.eq_ignore_ascii_case(b))
}

/// What all names of one host share. An address has no short form.
fn stem(name: &str) -> String {
    let is_address = name.rsplit('.').next().is_some_and(|last| last.parse::<u8>().is_ok());
    let first = name.split('.').next().filter(|_| !is_address);
    first.unwrap_or(name).to_ascii_lowercase()
}

/// A line is `host`, `host:N` or `host slots=N`. Lines for one host add up, under its first name.
pub fn parse(text: &str) -> Result<Vec<ListedHost>, (usize, String)> {
    let mut hosts: Vec<ListedHost> = Vec::new();
    // For each stem, its hosts' places and their longest names.
    let mut known: HashMap<String, Vec<(usize, &str)>> = HashMap::new();
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(first) = words.next() else { continue };
        let (name, mut count) = first.split_once(':').unwrap_or((first, "1"));
        let show = |word: &str| word.chars().take(40).collect::<String>();
        // The name goes to mpirun, and from there to ssh and a remote shell.
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c));
        if !is_plain || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err((number, format!("{:?} is not a host name", show(name))));
        }
        for word in words {
            match word.split_once('=') {
                Some(("slots" | "cpu" | "count", value)) => count = value,
                Some(("max_slots" | "max-slots", _)) => {}
                _ => {
                    return Err((
                        number,
                        format!("expected slots=N after the host, not {:?}", show(word)),
                    ));
                }
            }
        }
        let namesakes = known.entry(stem(name)).or_default();
        let is_full = hosts.len() == HOSTS_MAX || namesakes.len() == NAMESAKES_MAX;
        let index = match namesakes.iter_mut().find(|(_, longest)| is_same(longest, name)) {
            Some((index, longest)) => {
                *longest = std::cmp::max_by_key(*longest, name, |name| name.len());
                *index
            }
            None if is_full => return Err((number, "there are too many hosts".into())),
            None => {
                namesakes.push((hosts.len(), name));
                hosts.push(ListedHost { name: name.into(), slots: 0 });
                hosts.len() - 1
            }
        };
        let slots = count.parse().ok().filter(|n| (1..=SLOTS_MAX - hosts[index].slots).contains(n));
        hosts[index].slots +=
            slots.ok_or((number, format!("a host must have from 1 to {SLOTS_MAX} slots")))?;
    }
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_hosts_and_slots() {
        let hosts =
            parse("\u{feff}# nodes\r\nn1\r\nn2:3\n\n10.0.0.7 slots=2 max_slots=8 # new\nn1\n")
                .unwrap();
        let found: Vec<_> = hosts.iter().map(|host| (&*host.name, host.slots)).collect();
        assert_eq!(found, [("n1", 2), ("n2", 3), ("10.0.0.7", 2)]);
    }

    #[test]
    fn short_and_full_names_are_one_host() {
        let hosts =
            parse("n1\nn10\nN1.site\nn1.site.org\nn1.other\nn1\n10.0.0.1\n10.0.0.2").unwrap();
        let found: Vec<_> = hosts.iter().map(|host| (&*host.name, host.slots)).collect();
        assert_eq!(
            found,
            [("n1", 4), ("n10", 1), ("n1.other", 1), ("10.0.0.1", 1), ("10.0.0.2", 1)]
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in ["n1;reboot", "-oProxyCommand", "n1:0", "n1 slots=x", "n1 n2", "n1,n2"] {
            assert_eq!(parse(&format!("n0\n{line}\n")).unwrap_err().0, 2, "{line}");
        }
    }
}
