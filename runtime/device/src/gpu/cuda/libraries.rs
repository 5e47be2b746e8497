//! Finds CUDA's libraries: on the loader's path, in a toolkit, or where conda and pip put them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use libloading::Library;

use crate::host::mappings::file_of_code;

/// The libraries of these `names` in turn, each with its folder. That is empty on the loader's path.
pub(super) fn load(names: &[&str]) -> impl Iterator<Item = (&'static Library, PathBuf)> {
    iter::once(PathBuf::new()).chain(other_folders()).flat_map(move |folder| {
        names.iter().filter_map(move |name| Some((open(&folder.join(name))?, folder.clone())))
    })
}

/// A text that changes whenever [`load`] may come to give other libraries. Nothing is loaded for it.
/// The loader's own list stands for the libraries in the system's folders.
pub(super) fn fingerprint(names: &[&str]) -> String {
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&library_path).chain(other_folders());
    let paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    let describe = |path: PathBuf| {
        let facts = fs::metadata(&path).ok()?;
        Some(format!("{path:?} {} {:?}\n", facts.len(), facts.modified().ok()))
    };
    paths.chain(["/etc/ld.so.cache".into()]).filter_map(describe).collect()
}

/// Where libraries are looked for after the loader's path.
fn other_folders() -> impl Iterator<Item = PathBuf> {
    let toolkits = variables(["CUDA_HOME", "CUDA_PATH"]).chain(["/usr/local/cuda".into()]);
    toolkits.map(|toolkit| toolkit.join("lib64")).chain(iter::once_with(python_folders).flatten())
}

/// Loads the libraries in `folder` whose names begin with `prefix`. Another library that opens one
/// by its bare name then gets it, although the folder is not on the loader's path.
pub(super) fn preload(folder: &Path, prefix: &str) {
    children(folder, prefix).iter().for_each(|path| _ = open(path));
}

/// The library is never unloaded: NVRTC leaves exit handlers and thread-local destructors behind.
fn open(path: &Path) -> Option<&'static Library> {
    // SAFETY: the initialisers of CUDA's libraries are safe to run.
    Some(Box::leak(Box::new(unsafe { Library::new(path) }.ok()?)))
}

fn variables<const N: usize>(names: [&str; N]) -> impl Iterator<Item = PathBuf> {
    names.into_iter().filter_map(env::var_os).map(PathBuf::from)
}

/// The folders in a variable such as `PATH`. A relative one would load code from any working folder.
fn search_path(name: &str) -> Vec<PathBuf> {
    let list = env::var_os(name).unwrap_or_default();
    env::split_paths(&list).filter(|folder| folder.is_absolute()).collect()
}

/// The entries of `folder` whose names begin with `prefix`, in order.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let wanted =
        entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<PathBuf> = wanted.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The folder two levels above hetrun's own file. After `pip install`, that is `site-packages` for the
/// extension module and the workers, and the environment's prefix for the command.
fn own_installation() -> Option<PathBuf> {
    let folder = file_of_code(own_installation as *const ())?.ancestors().nth(2)?.to_owned();
    // Anybody could put a library into a folder such as /tmp.
    let is_open_to_all = fs::metadata(&folder).ok()?.mode() & libc::S_IWOTH != 0;
    (!is_open_to_all).then_some(folder)
}

/// The folders of packages of each Python that is installed under `prefix`.
fn sites(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    let pythons = ["lib", "lib64"].map(|name| children(&prefix.join(name), "python3")).concat();
    pythons.into_iter().flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.join(name)))
}

/// Conda's `lib`, and each `nvidia/PACKAGE/lib` of the Python installations that the user has at hand.
/// The installation that holds hetrun comes first, and need not be activated.
fn python_folders() -> Vec<PathBuf> {
    let own = own_installation().into_iter().flat_map(|it| iter::once(it.clone()).chain(sites(it)));
    let on_path = search_path("PATH").into_iter().filter_map(|bin| Some(bin.parent()?.into()));
    let of_user = variables(["HOME"]).map(|home| home.join(".local"));
    let prefixes = variables(["VIRTUAL_ENV", "CONDA_PREFIX"]).chain(on_path).chain(of_user);
    let sites = own.chain(search_path("PYTHONPATH")).chain(prefixes.flat_map(sites));
    let packages = sites.flat_map(|site| children(&site.join("nvidia"), ""));
    variables(["CONDA_PREFIX"]).chain(packages).map(|folder| folder.join("lib")).collect()
}
