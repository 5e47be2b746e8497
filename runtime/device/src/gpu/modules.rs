//! Keeps the latest sources loaded, so that a device that serves many kernels compiles each once.

use std::collections::HashMap;

use hetrun_core::{Error, ErrorKind};

use super::driver::Driver;
use super::launch::LaunchLimits;

const SOURCES_MAX: usize = 32;

/// Each source with its module, or with the reason why it does not compile: a library's caller may
/// bring a bad source in every call. The last is the current one, and the first the least recent.
pub(crate) struct Modules<D: Driver>(Vec<(String, Result<LoadedModule<D>, Error>)>);

struct LoadedModule<D: Driver> {
    functions: HashMap<String, (D::Function, LaunchLimits)>,
    module: D::Module,
}

impl<D: Driver> Modules<D> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    /// Makes `source` the current one. No launch may be queued, since a module may be unloaded.
    pub(crate) fn load(&mut self, driver: &D, source: String) -> Result<(), Error> {
        let module = match self.0.iter().rposition(|(known, _)| *known == source) {
            Some(place) => self.0.remove(place).1,
            None => match driver.load(&source) {
                Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                loaded => loaded.map(|module| LoadedModule { functions: HashMap::new(), module }),
            },
        };
        self.0.push((source, module));
        self.0.drain(..self.0.len().saturating_sub(SOURCES_MAX));
        self.current().map(drop)
    }

    /// The kernel `name` of the current source.
    pub(crate) fn function(
        &mut self,
        driver: &D,
        name: &str,
    ) -> Result<&(D::Function, LaunchLimits), Error> {
        let LoadedModule { functions, module } = self.current()?;
        if !functions.contains_key(name) {
            functions.insert(name.into(), driver.function(module, name)?);
        }
        Ok(&functions[name])
    }

    fn current(&mut self) -> Result<&mut LoadedModule<D>, Error> {
        let (_, module) = self.0.last_mut().expect("a source has been loaded");
        module.as_mut().map_err(|error| error.clone())
    }
}
