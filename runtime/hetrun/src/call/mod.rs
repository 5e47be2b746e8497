//! One library call, apart from the types of its values.
//!
//! The ranks [`agree`] on the sum, and each gets all its [`rows`]. A source is checked once, in
//! [`programs`]. A sum that is known to be short is then [`split`] by the devices' rates, with no
//! master. Any other is [`scheduled`] as an app's job is.

pub(crate) mod agree;
pub(crate) mod context;
mod folder;
pub(crate) mod launched;
pub(crate) mod programs;
pub(crate) mod resident;
mod result;
pub(crate) mod rows;
pub(crate) mod scheduled;
pub(crate) mod settings;
pub(crate) mod split;
