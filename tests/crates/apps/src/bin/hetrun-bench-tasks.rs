//! hetrun's entry in `bench/run.sh peers`: an app whose items are those of `bench/peers/tasks/work.h`.

use std::ffi::{CStr, CString, c_void};
use std::mem::transmute;
use std::ops::Range;
use std::process::ExitCode;

use clap::Parser;
use hetrun::{App, Error, Job, Kernel, RunOptions, Tile};
use serde_json::{Value, json};

#[derive(Parser)]
struct Tasks {
    /// The shared library that was built from work.c
    library: CString,
    #[command(flatten)]
    options: RunOptions,
}

type Items = extern "C" fn() -> i64;
type Run = extern "C" fn(i64, i64) -> f64;
type Answer = extern "C" fn(f64);

struct Work {
    items: Items,
    run: Run,
    answer: Answer,
}

impl Work {
    fn load(path: &CStr) -> Result<Self, Error> {
        // SAFETY: the library is that of work.h, whose functions have these types. It stays loaded.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            let find = |name: &CStr| {
                Some(libc::dlsym(library, name.as_ptr()))
                    .filter(|address| !address.is_null())
                    .ok_or_else(|| Error::input(format!("cannot load {name:?} from {path:?}")))
            };
            Ok(Self {
                items: transmute::<*mut c_void, Items>(find(c"work_items")?),
                run: transmute::<*mut c_void, Run>(find(c"work_run")?),
                answer: transmute::<*mut c_void, Answer>(find(c"work_answer")?),
            })
        }
    }
}

impl App for Tasks {
    const NAME: &'static str = "tasks";

    type Context = Work;

    fn prepare(&self, _: &RunOptions) -> Result<(Job, Work), Error> {
        let work = Work::load(&self.library)?;
        Ok((Job::new((work.items)() as usize, 1, Vec::new()), work))
    }

    fn kernel<'a>(&'a self, _: &'a [u8]) -> Result<impl Kernel + 'a, Error> {
        Work::load(&self.library)
    }

    fn finish(&self, work: Work, sum: &[f64]) -> Result<Value, Error> {
        (work.answer)(sum[0]);
        Ok(json!({"sum": sum[0]}))
    }
}

impl Kernel for Work {
    fn add(&self, items: Range<usize>, tile: &mut Tile<'_>) {
        tile.add(0, &[(self.run)(items.start as i64, items.end as i64)]);
    }
}

fn main() -> ExitCode {
    hetrun::main(|app: Tasks, session| session.run(&app, &app.options))
}
