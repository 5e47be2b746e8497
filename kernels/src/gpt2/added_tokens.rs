//! The tokens that are cut out of a text whole, from the four files that may list them.
//!
//! Their order gives those outside the vocabulary their numbers, so it is that of `transformers` 5.

use std::collections::{BTreeMap, HashSet};

use hetrun::Error;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::folder::{Folder, TOKENIZER, TOKENIZER_SETTINGS};
use crate::arguments::in_file;

pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The key in the tokenizer's settings that replaces all other lists.
pub const DECODER_KEY: &str = "added_tokens_decoder";
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The key for special tokens without a role, and its older name.
const EXTRA: &str = "extra_special_tokens";
const ADDITIONAL: &str = "additional_special_tokens";

/// A token as the files describe it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    /// Only in `tokenizer.json`.
    id: u32,
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
}

impl Described {
    /// The token is special if it says so, or if it `is_special` by its place.
    fn token(self, is_special: bool) -> AddedToken {
        let Self { content, single_word, lstrip, rstrip, .. } = self;
        let special = self.special || is_special;
        let normalized = self.normalized.unwrap_or(!special);
        AddedToken { content, single_word, lstrip, rstrip, normalized, special }
    }
}

/// The text of a token, which the files give alone or in an object.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token.get("content")?.as_str())
}

fn list(value: Option<&Value>) -> &[Value] {
    value.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The special tokens with a role: the usual ones, and then those with roles of the model's own.
fn with_roles(settings: &Map<String, Value>) -> impl Iterator<Item = &Value> {
    let is_own = |name: &str| name.ends_with("_token") && !ROLES.contains(&name);
    let own = settings.iter().filter(move |(name, _)| is_own(name)).map(|(_, token)| token);
    let named = settings.get(EXTRA).and_then(Value::as_object).into_iter().flat_map(Map::values);
    let usual = ROLES.into_iter().filter_map(|role| settings.get(role));
    usual.chain(own).chain(named).filter(|token| content(token).is_some())
}

/// Lays `special_tokens_map.json` over the `settings`.
fn merge(settings: &mut Map<String, Value>, special_tokens: Map<String, Value>) {
    for (name, mut value) in special_tokens {
        if name == EXTRA && value.is_array() {
            value = [list(settings.get(EXTRA)), list(Some(&value))].concat().into();
        }
        settings.insert(name, value);
    }
}

/// All added tokens, in order. `in_whole` are those of `tokenizer.json`. The `settings` get the
/// special tokens of other files.
pub fn gather(
    folder: &Folder,
    settings: &mut Map<String, Value>,
    in_whole: &Value,
) -> Result<Vec<AddedToken>, Error> {
    let damaged = |name: &str, cause: serde_json::Error| in_file(&folder.path.join(name))(cause);
    // Releases have written an empty object here, beside the list under its older name.
    let is_empty =
        |extra: &Value| list(Some(extra)).is_empty() && extra.as_object().is_none_or(Map::is_empty);
    if settings.get(EXTRA).is_none_or(is_empty) {
        settings.shift_remove(EXTRA);
        settings.shift_remove(ADDITIONAL).map(|extra| settings.insert(EXTRA.into(), extra));
    }

    let mut numbered = BTreeMap::new();
    if let Some(decoder) = settings.get(DECODER_KEY) {
        let decoder = BTreeMap::<u32, Described>::deserialize(decoder);
        let decoder = decoder.map_err(|cause| damaged(TOKENIZER_SETTINGS, cause))?;
        numbered.extend(decoder.into_iter().map(|(id, token)| (id, token.token(false))));
    } else {
        merge(settings, folder.parse(SPECIAL_TOKENS)?.unwrap_or_default());
        let special = with_roles(settings).chain(list(settings.get(EXTRA)));
        let special: HashSet<_> = special.filter_map(content).collect();
        for (text, id) in folder.parse::<BTreeMap<String, u32>>(ADDED_TOKENS)?.unwrap_or_default() {
            numbered.insert(id, AddedToken::from(&text, special.contains(text.as_str())));
        }
        for token in list(Some(in_whole)) {
            let token = Described::deserialize(token).map_err(|cause| damaged(TOKENIZER, cause))?;
            numbered.insert(token.id, token.token(false));
        }
    }

    let mut tokens: Vec<_> = numbered.into_values().collect();
    let roles: HashSet<_> = with_roles(settings).filter_map(content).collect();
    tokens.iter_mut().for_each(|token| token.special |= roles.contains(token.content.as_str()));
    let mut known: HashSet<_> = tokens.iter().map(|token| token.content.clone()).collect();
    let extra = settings.get(EXTRA).filter(|it| !it.is_object()).or(settings.get(ADDITIONAL));
    for value in with_roles(settings).chain(list(extra)) {
        let token = match value.as_str() {
            Some(text) => AddedToken::from(text, true),
            None => Described::deserialize(value).map_err(in_file(&folder.path))?.token(true),
        };
        if known.insert(token.content.clone()) {
            tokens.push(token);
        }
    }
    Ok(tokens)
}
