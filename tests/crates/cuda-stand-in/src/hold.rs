//! Makes the steps slow that are slow on a real node, or holds them until a test lets them go on.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::str::FromStr;
use std::time::Duration;

const STEPS: [&str; 4] = ["init", "context", "module", "exit"];

#[derive(Clone)]
enum Hold {
    For(Duration),
    /// Until this file exists.
    Until(CString),
}

impl Hold {
    /// Makes only calls that are safe after a fork.
    fn wait(&self) {
        match self {
            Self::For(time) => std::thread::sleep(*time),
            Self::Until(path) => {
                // SAFETY: the path ends with a NUL.
                while unsafe { libc::access(path.as_ptr(), libc::F_OK) } != 0 {
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
        }
    }
}

/// The value of `STAND_IN_HOLD`.
#[derive(Default)]
pub struct Holds(Vec<(String, Hold)>);

impl FromStr for Holds {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let parse = |entry: &str| {
            let (step, value) = entry.split_once(':').filter(|it| STEPS.contains(&it.0))?;
            let hold = match value.parse() {
                Ok(time_s) => Hold::For(Duration::try_from_secs_f64(time_s).ok()?),
                Err(_) => Hold::Until(CString::new(value).ok()?),
            };
            Some((step.into(), hold))
        };
        text.split(',').map(parse).collect::<Option<_>>().map(Self).ok_or(())
    }
}

impl Holds {
    fn of(&self, step: &str) -> Option<&Hold> {
        self.0.iter().find(|(own, _)| own == step).map(|(_, hold)| hold)
    }

    /// If `step` is to be held, calls `announce` and waits.
    pub fn pass(&self, step: &str, announce: impl FnOnce()) {
        if let Some(hold) = self.of(step) {
            announce();
            hold.wait();
        }
    }

    /// A killed process closes its files only when the kernel has freed its GPU, and nothing in the
    /// process can put that off. So a fork keeps those files open for it, all but stdout and stderr.
    pub fn put_off_exit(&self) {
        let Some(hold) = self.of("exit") else { return };
        let (reader, writer) = std::io::pipe().expect("a pipe can be made");
        // SAFETY: the fork makes only system calls, on its own descriptors and a byte of its stack.
        unsafe {
            let pid = libc::fork();
            if pid == 0 {
                [1, 2, writer.as_raw_fd()].into_iter().for_each(|file| _ = libc::close(file));
                libc::read(reader.as_raw_fd(), [0_u8].as_mut_ptr().cast(), 1);
                hold.wait();
                libc::_exit(0);
            }
            // The kill is for the whole group.
            libc::setpgid(pid, pid);
        }
        // The fork's read ends when this process does.
        std::mem::forget(writer);
    }
}
