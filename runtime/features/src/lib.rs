//! This crate has no code. Its manifest turns on the features that other crates of the workspace need.
//!
//! Cargo chooses a dependency's features from the packages that it is asked to build. The command,
//! the Python module and the tests are built by separate runs of cargo, and each run would compile
//! nearly everything again. With this crate among their dependencies, they share what is compiled.
//!
//! `tests/python/test_install_with_pip.py` fails when a feature is missing here.
