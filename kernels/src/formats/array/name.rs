//! Chooses one of a file's arrays.

use hetrun::Error;

use crate::formats::table::{count, excerpt, list};

/// The one of `names` that is `wanted`, or else the only one. `noun` is what the format calls them.
pub fn choose<'a>(names: &'a [String], wanted: Option<&str>, noun: &str) -> Result<&'a str, Error> {
    let listed = || list(names.iter().map(|name| name.replace(char::is_control, " ")));
    match (names, wanted) {
        ([], _) => Err(Error::input(format!("it holds no {noun}"))),
        ([only], None) => Ok(only),
        ([first, ..], None) => Err(Error::input(format!(
            "it holds {}: {}; name one after a colon, as in FILE:{}",
            count(names.len(), noun),
            listed(),
            first.replace(char::is_control, " ")
        ))),
        (_, Some(wanted)) => {
            names.iter().map(String::as_str).find(|name| *name == wanted).ok_or_else(|| {
                Error::input(format!("it has no {noun} \"{}\", only {}", excerpt(wanted), listed()))
            })
        }
    }
}
