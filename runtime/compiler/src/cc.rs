//! Runs the node's C compiler, and puts its errors in the user's terms.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use hetrun_core::Error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::MemfdFlags;

use crate::caller::Caller;
use crate::interrupt;
use crate::scratch::Scratch;
use crate::source::Source;

/// The language, and the warnings that mean a wrong result.
const FLAGS: &str = "-std=gnu11 -fgnu89-inline -Werror=implicit-function-declaration -Werror=return-type \
    -Werror=int-conversion -Werror=incompatible-pointer-types -Werror=overflow \
    -Werror=shift-count-overflow -Werror=shift-overflow";

/// Runs its arguments, and prints their messages, and then `SUCCEEDED` if they did. A process that
/// ignores `SIGCHLD`, as a library's caller may, cannot learn a child's exit status in any other way.
const REPORTER: &str = r#"(exec "$@") 2>&1 >/dev/null && printf '\0'"#;
const SUCCEEDED: &[u8] = b"\0";

/// What `command` prints on its standard output. Its exit status is not asked for.
pub fn printed_by(command: &mut Command) -> io::Result<Vec<u8>> {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let printed = read_until_interrupted(child.stdout.take().expect("it is piped"));
    if printed.is_err() {
        let _ = child.kill();
    }
    // This fails where `SIGCHLD` is ignored, but only once the child has ended.
    let _ = child.wait();
    printed
}

fn read_until_interrupted(mut pipe: ChildStdout) -> io::Result<Vec<u8>> {
    const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    rustix::io::ioctl_fionbio(&pipe, true)?;
    let mut bytes = Vec::new();
    loop {
        match pipe.read_to_end(&mut bytes) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            read => return read.map(|_| bytes),
        }
        interrupt::proceed().map_err(io::Error::other)?;
        // A signal only ends the wait early.
        let _ = poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&PATIENCE));
    }
}

/// `$CC`, whose words no shell ever interprets.
fn compiler() -> String {
    std::env::var("CC").ok().filter(|words| !words.trim().is_empty()).unwrap_or("cc".into())
}

fn version(compiler: &str) -> Result<Vec<u8>, Error> {
    let mut words = compiler.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).arg("--version").env("LC_ALL", "C").stdin(Stdio::null());
    printed_by(&mut command).map_err(|cause| {
        Error::unsupported(format!(
            "cannot run the C compiler {compiler}: {cause}; install gcc, load its module, or set CC"
        ))
    })
}

/// What the `compiler` makes of `files`, or else its messages.
fn invoke(compiler: &str, flags: &str, files: &[&str]) -> io::Result<Result<Vec<u8>, Vec<u8>>> {
    let (scratch, mut command) = (Scratch::open()?, Command::new("/bin/sh"));
    scratch.admit(&mut command).env("LC_ALL", "C").stdin(Stdio::null());
    command.args(["-c", REPORTER, "hetrun-cc"]);
    command.args(compiler.split_whitespace()).args(flags.split_whitespace());
    for (number, text) in files.iter().enumerate() {
        let path = scratch.folder().join(format!("kernel{number}.c"));
        fs::write(&path, text)?;
        command.arg(path);
    }
    let result = scratch.folder().join("result");
    let log = printed_by(command.arg("-o").arg(&result).arg("-lm"))?;
    Ok(match log.strip_suffix(SUCCEEDED) {
        Some(log) => fs::read(result).map_err(|_| log.into()),
        None => Err(log),
    })
}

/// What `-march=native` goes by. Nodes of several kinds may share one cache.
fn processor() -> String {
    let lines =
        File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let first = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    first
        .filter(|line| {
            ["model", "flags", "Features", "CPU "].iter().any(|key| line.starts_with(key))
        })
        .collect()
}

/// What the compiler makes of some `files`, which hold the user's `source`. It comes from the cache
/// if it is there. An error is bad input if the source is at fault, and unsupported if this node is.
pub fn run(
    flags: &str,
    files: &[&str],
    source: &Source<'_>,
    caller: Caller,
) -> Result<Vec<u8>, Error> {
    static PROCESSOR: OnceLock<String> = OnceLock::new();
    let (name, flags) = (compiler(), format!("{FLAGS} {flags}"));
    let (version, processor) = (version(&name)?, PROCESSOR.get_or_init(processor));
    let settings = [name.as_bytes(), &version, flags.as_bytes(), processor.as_bytes()];
    let key: Vec<&[u8]> =
        settings.into_iter().chain(files.iter().map(|text| text.as_bytes())).collect();
    let failed = |cause: &str| Error::unsupported(format!("the C compiler {name} failed: {cause}"));
    hetrun_device::cached(&key, || {
        invoke(&name, &flags, files).map_err(|cause| failed(&cause.to_string()))?.map_err(|log| {
            let log = String::from_utf8_lossy(&log);
            explain(&log, source, caller).map_or_else(|| failed(log.trim()), Error::input)
        })
    })
}

/// The first error in a compiler's `log`, at the user's own line, if the source has one.
fn explain(log: &str, source: &Source<'_>, caller: Caller) -> Option<String> {
    let name = source.name();
    if let Some((_, function)) = log.split_once("undefined reference to ") {
        return Some(format!("{name} calls {}, and does not define it", function.lines().next()?));
    }
    let from_error: Vec<&str> = log.lines().skip_while(|line| !line.contains("error: ")).collect();
    let (place, message) = from_error.first()?.split_once("error: ")?;
    // An error inside a macro of hetrun's is followed by the place where it was used.
    let notes = from_error[1..]
        .iter()
        .take_while(|line| !line.contains("error: ") && !line.contains("warning: "));
    let line_in =
        |text: &&str| text.strip_prefix(name)?.strip_prefix(':')?.split(':').next()?.parse().ok();
    let is_about_context = message.to_lowercase().contains("hetrun_context");
    let message = match (is_about_context, message.contains("before 'hetrun_context'")) {
        (true, true) => {
            "the name of a setting, an array or a row number is used for something else here"
        }
        (true, false) => {
            "settings, arrays and row numbers are known only inside functions, which must be \
             declared outside other functions and without a macro"
        }
        (false, _) => message,
    };
    let (line, message) = match from_error[..1].iter().chain(notes).find_map(line_in) {
        Some(line) => (line, message.split(" [-W").next()?.replace("hetrun_", "")),
        None if place.starts_with("hetrun's loops") => match source.unclosed_line() {
            Some(line) => (line, "expected a brace that closes this one".into()),
            None => return Some(format!("{name} does not fit the loops around it: {message}")),
        },
        None => return None,
    };
    let hint = match message.contains("undeclared") {
        true => caller.undeclared_hint(),
        false if !place.starts_with(name) && source.line(line).contains('M') => {
            "; M is the number of columns"
        }
        false => "",
    };
    Some(source.at_line(line, &format!("{message}{hint}")))
}

/// A file in memory, and a path to it that holds while the file is open. Clusters often forbid
/// running code from /tmp and from homes.
pub fn in_memory(bytes: &[u8]) -> io::Result<(File, String)> {
    let memory = rustix::fs::memfd_create("hetrun-kernel", MemfdFlags::CLOEXEC)?;
    // If the caller has closed a standard stream, the file gets its number, which a child reuses.
    let mut file = File::from(rustix::io::fcntl_dupfd_cloexec(memory, 3)?);
    file.write_all(bytes)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path))
}
