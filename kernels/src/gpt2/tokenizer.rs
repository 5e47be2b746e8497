//! Builds the tokenizer that `AutoTokenizer` of `transformers` 5 builds from a model's folder.

use hetrun::Error;
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{Encoding, Token, Tokenizer};

use super::added_tokens::{self, ADDED_TOKENS, DECODER_KEY, SPECIAL_TOKENS};
use super::folder::{Folder, TOKENIZER, TOKENIZER_SETTINGS};
use crate::arguments::in_file;

const VOCABULARY: &str = "vocab.json";
const MERGES: &str = "merges.txt";
/// The classes that take `tokenizer.json` as it is.
const PLAIN_CLASSES: [&str; 3] = ["PreTrainedTokenizer", "TokenizersBackend", "PythonBackend"];
const END_OF_TEXT: &str = "<|endoftext|>";
/// Stands for the text, to find out what a post-processor puts around it.
const TEXT: u32 = u32::MAX;

pub struct ModelTokenizer {
    /// Used without its post-processor, since it gets the text in pieces.
    pub inner: Tokenizer,
    /// The tokens that go before the whole text, and after it.
    pub frame: [Vec<u32>; 2],
    pub warning: Option<String>,
}

/// The files that a loader reads, or would read if they were added to `folder`.
pub fn sources(folder: &Folder) -> Result<Vec<&'static str>, Error> {
    let mut names = vec![TOKENIZER, TOKENIZER_SETTINGS];
    if !folder.companions.contains_key(TOKENIZER) {
        names.extend([VOCABULARY, MERGES]);
    }
    if !settings(folder)?.contains_key(DECODER_KEY) {
        names.extend([SPECIAL_TOKENS, ADDED_TOKENS]);
    }
    Ok(names)
}

fn settings(folder: &Folder) -> Result<Map<String, Value>, Error> {
    Ok(folder.parse(TOKENIZER_SETTINGS)?.unwrap_or_default())
}

/// Whether the tokenizer is of GPT-2's own class, and not a plain one.
fn is_gpt2(folder: &Folder, settings: &Map<String, Value>) -> Result<bool, Error> {
    let named = [settings, &folder.config].map(|map| map.get("tokenizer_class")?.as_str());
    let class = named[0].or(named[1]).unwrap_or("GPT2Tokenizer");
    match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => Ok(true),
        class if PLAIN_CLASSES.contains(&class) => Ok(false),
        _ => Err(in_file(&folder.path)(format!(
            "tokenizer_class is {class:?}, whose own rules hetrun lacks; {}",
            plain_advice()
        ))),
    }
}

fn plain_advice() -> String {
    format!(
        "to use {TOKENIZER} as it is, set tokenizer_class to \"PreTrainedTokenizerFast\" in {TOKENIZER_SETTINGS}"
    )
}

pub fn load(folder: &Folder) -> Result<ModelTokenizer, Error> {
    let mut settings = settings(folder)?;
    let is_gpt2 = is_gpt2(folder, &settings)?;
    let whole: Option<Map<String, Value>> = folder.parse(TOKENIZER)?;
    let has_whole = whole.is_some();
    let path = folder.path.join(if has_whole { TOKENIZER } else { VOCABULARY });
    let mut description = match whole {
        Some(whole) => Value::from(whole),
        None if is_gpt2 => from_vocabulary(folder)?,
        None => {
            return Err(in_file(&folder.path)(format!("its tokenizer_class needs a {TOKENIZER}")));
        }
    };
    if !description["model"].is_object() {
        return Err(in_file(&path)("it describes no tokenizer's model"));
    }
    if is_gpt2 {
        for name in ["bos_token", "eos_token", "unk_token"] {
            settings.entry(name).or_insert(END_OF_TEXT.into());
        }
    }
    let added = added_tokens::gather(folder, &mut settings, &description["added_tokens"])?;
    let flag = |name: &str| match settings.get(name) {
        None | Some(Value::Null) => Ok(false),
        Some(Value::Bool(is_on)) => Ok(*is_on),
        Some(other) => Err(in_file(&folder.path.join(TOKENIZER_SETTINGS))(format!(
            "{name} is {other}, not true or false"
        ))),
    };

    let mut warning = None;
    if is_gpt2 {
        let passed_over = keep_to_gpt2(&mut description, flag("add_prefix_space")?);
        warning = passed_over.map_err(in_file(&path))?.map(|part| {
            let (path, advice) = (path.display(), plain_advice());
            format!("{path}: its {part} is passed over, as in transformers; {advice}")
        });
    }
    // A call of a tokenizer in `transformers` turns these two off, unless it asks for them.
    (description["truncation"], description["padding"]) = (Value::Null, Value::Null);
    description["model"]["dropout"] = Value::Null;
    check_merges(&description["model"]).map_err(in_file(&path))?;
    let mut inner = Tokenizer::from_bytes(description.to_string()).map_err(in_file(&path))?;
    inner.add_tokens(added).map_err(in_file(&path))?;
    inner.set_encode_special_tokens(flag("split_special_tokens")?);

    let frame = if has_whole {
        post_processors_frame(&inner).map_err(in_file(&path))?
    } else {
        let asked_for = |name: &str| {
            let token = settings.get(name).and_then(added_tokens::content);
            let id = token.and_then(|token| inner.token_to_id(token));
            flag(&format!("add_{name}")).map(|adds| Vec::from_iter(id.filter(|_| adds)))
        };
        [asked_for("bos_token")?, asked_for("eos_token")?]
    };
    Ok(ModelTokenizer { inner, frame, warning })
}

/// What `tokenizer.json` would say of the older pair of files.
fn from_vocabulary(folder: &Folder) -> Result<Value, Error> {
    let vocabulary: Option<Map<String, Value>> = folder.parse(VOCABULARY)?;
    let Some((vocabulary, merges)) = vocabulary.zip(folder.companions.get(MERGES)) else {
        return Err(in_file(&folder.path)(format!(
            "it has no {TOKENIZER}, nor {VOCABULARY} and {MERGES}"
        )));
    };
    let path = folder.path.join(MERGES);
    let mut pairs = Vec::new();
    for (number, line) in (1..).zip(str::from_utf8(merges).map_err(in_file(&path))?.lines()) {
        match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            _ if line.starts_with("#version") => {}
            [left, right] => pairs.push([left, right]),
            _ => return Err(in_file(&path)(format!("line {number} is not a pair of tokens"))),
        }
    }
    Ok(json!({"model": {"vocab": vocabulary, "merges": pairs}}))
}

/// GPT-2's class takes only the vocabulary, the merges and the post-processor from the `description`
/// of a tokenizer. Returns a part that is passed over and would have given other tokens.
fn keep_to_gpt2(
    description: &mut Value,
    add_prefix_space: bool,
) -> Result<Option<&'static str>, Error> {
    let (model, splitter) = (&description["model"], &description["pre_tokenizer"]);
    if !model["merges"].is_array() {
        return Err(Error::input(format!("it is not GPT-2's byte-level BPE; {}", plain_advice())));
    }
    let is_usual = splitter["type"] == "ByteLevel" && splitter["use_regex"] != false;
    let differences = [
        ("normalizer", !description["normalizer"].is_null()),
        ("pre_tokenizer", !splitter.is_null() && !is_usual),
        ("add_prefix_space", splitter["add_prefix_space"] == true && !add_prefix_space),
        ("ignore_merges", model["ignore_merges"] == true),
    ];
    let [vocabulary, merges] = ["vocab", "merges"].map(|name| description["model"][name].take());
    *description = json!({
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "pre_tokenizer": ByteLevel::new(add_prefix_space, true, true),
        "post_processor": description["post_processor"],
    });
    Ok(differences.into_iter().find_map(|(part, differs)| differs.then_some(part)))
}

/// The `tokenizers` crate panics on a merge that is longer than any token of the vocabulary.
fn check_merges(model: &Value) -> Result<(), Error> {
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or_default();
    model["merges"].as_array().into_iter().flatten().try_for_each(|merge| {
        let in_list = || merge[0].as_str().zip(merge[1].as_str());
        let pair = merge.as_str().map_or_else(in_list, |text| text.split_once(' '));
        let merged =
            pair.and_then(|(left, right)| Some([left, right.strip_prefix(prefix)?].concat()));
        match merged.is_some_and(|token| !model["vocab"][token].is_null()) {
            true => Ok(()),
            false => {
                Err(Error::input(format!("the merge {merge} gives no token of the vocabulary")))
            }
        }
    })
}

fn post_processors_frame(tokenizer: &Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    let text = Encoding::from_tokens(vec![Token::new(TEXT, "a".into(), (0, 1))], 0);
    let framed = tokenizer.post_process(text, None, true)?;
    let parts: Vec<_> = framed.get_ids().split(|id| *id == TEXT).map(Vec::from).collect();
    parts.try_into().map_err(|_| "its post_processor does not keep the text exactly once".into())
}
