//! Turns a text file into tokens.

use std::fs::File;
use std::path::Path;

use hetrun::Error;
use rayon::prelude::*;
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use super::folder::{Folder, read_text};
use super::tokenizer::ModelTokenizer;
use crate::arguments::in_file;

/// The text and its tokens are held in memory.
const TEXT_BYTES_MAX: u64 = 4 << 30;
/// The tokenizer takes a hundred times its input's memory, so it gets pieces of about this size.
const PIECE_BYTES: usize = 1 << 14;

/// The tokens of the whole text, two at least, by the `tokenizer` of the model in `folder`.
pub fn tokenise(
    path: &Path,
    tokenizer: &ModelTokenizer,
    folder: &Folder,
) -> Result<Vec<u32>, Error> {
    let text = read(path).map_err(in_file(path))?;
    let mut pieces = encode(&text, &tokenizer.inner, PIECE_BYTES).map_err(in_file(path))?;
    let [before, after] = tokenizer.frame.clone();
    pieces.insert(0, before);
    pieces.push(after);
    let (tokens, vocabulary) = (pieces.concat(), folder.sizes.vocabulary);
    if let Some(&id) = tokens.iter().find(|token| **token as usize >= vocabulary) {
        let token = tokenizer.inner.id_to_token(id).unwrap_or_default();
        return Err(in_file(&folder.path)(format!(
            "its tokenizer gives the token {id}, {token:?}, but the model knows only {vocabulary}"
        )));
    } else if tokens.len() < 2 {
        return Err(in_file(path)("the text is too short: it takes two tokens to predict one"));
    }
    Ok(tokens)
}

fn read(path: &Path) -> Result<String, Error> {
    let bytes = File::open(path).and_then(|file| read_text(file, TEXT_BYTES_MAX));
    let bytes = bytes.map_err(|cause| Error::input(cause.to_string()))?;
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let (bytes, at) = (error.as_bytes(), error.utf8_error().valid_up_to());
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
        Error::input(format!(
            "line {line}: the text is not UTF-8 (byte {:#04x}); convert it with iconv -t UTF-8",
            bytes[at]
        ))
    })?;
    // As Python reads a text file, so that the same text scores the same from any editor.
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    if let Some(at) = text.find('\0') {
        let line = 1 + text[..at].matches('\n').count();
        return Err(Error::input(format!(
            "line {line}: a NUL byte, so this is not UTF-8 text; it may be UTF-16"
        )));
    }
    if text.is_empty() { Err(Error::input("the text is empty")) } else { Ok(text) }
}

/// The tokens of each piece of `text`. Together they are those that the whole text would give.
fn encode(
    text: &str,
    tokenizer: &Tokenizer,
    piece_bytes: usize,
) -> tokenizers::Result<Vec<Vec<u32>>> {
    let encode = |piece| Ok(tokenizer.encode_fast(piece, false)?.get_ids().to_vec());
    cut(text, tokenizer, piece_bytes).into_par_iter().map(encode).collect()
}

/// Pieces of `least_bytes` or more, each of which ends with a word. GPT-2's own rule never joins a
/// word to the space after it. Under any other rule the text stays whole.
fn cut<'a>(mut text: &'a str, tokenizer: &Tokenizer, least_bytes: usize) -> Vec<&'a str> {
    let spaces: &[u8] = match (tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()) {
        // A piece that began with a line break would get a space before that.
        (None, Some(PreTokenizerWrapper::ByteLevel(it))) if it.use_regex && it.add_prefix_space => {
            b" "
        }
        (None, Some(PreTokenizerWrapper::ByteLevel(it))) if it.use_regex => b" \n",
        _ => return vec![text],
    };
    let takes_spaces = |it: &AddedToken| it.rstrip || it.content.contains(char::is_whitespace);
    let spanning: Vec<_> =
        tokenizer.get_added_tokens_decoder().into_values().filter(takes_spaces).collect();
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let touches = |at: usize, AddedToken { content, .. }: &AddedToken| {
            let near = at.saturating_sub(content.len())..text.len().min(at + content.len());
            memchr::memmem::find(&text.as_bytes()[near], content.as_bytes()).is_some()
        };
        let ends_word = |at: &usize| {
            spaces.contains(&text.as_bytes()[*at])
                && text[..*at].ends_with(|c: char| !c.is_whitespace())
                && !spanning.iter().any(|token| touches(*at, token))
        };
        let (piece, rest) =
            text.split_at((least_bytes..text.len()).find(ends_word).unwrap_or(text.len()));
        pieces.push(piece);
        text = rest;
    }
    pieces
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizer};

    use super::*;

    /// The words and added tokens that `tokenizer` finds, before any merges.
    fn words(text: &str, tokenizer: &Tokenizer) -> Vec<String> {
        let added = tokenizer.get_added_vocabulary();
        let mut text = added.extract_and_normalize(tokenizer.get_normalizer(), text);
        tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
        let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        splits.iter().map(|split| split.0.into()).collect()
    }

    proptest! {
        #[test]
        fn pieces_have_the_words_of_the_whole(
            text in "[as'1.é漢 \n\t\u{a0}\u{3000}]{1,60}",
            added in prop::collection::vec(("[as. \n]{0,2}[as.]", any::<[bool; 3]>()), 0..3),
            add_prefix_space: bool,
        ) {
            let mut tokenizer = Tokenizer::new(tokenizers::models::bpe::BPE::default());
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(add_prefix_space, true, true)));
            for (content, [left, right, is_word]) in added {
                let token = AddedToken::from(content, false);
                tokenizer.add_tokens([token.lstrip(left).rstrip(right).single_word(is_word)]).unwrap();
            }
            let pieces = cut(&text, &tokenizer, 1).into_iter();
            let in_pieces: Vec<_> = pieces.flat_map(|piece| words(piece, &tokenizer)).collect();
            prop_assert_eq!(in_pieces, words(&text, &tokenizer));
        }
    }
}
