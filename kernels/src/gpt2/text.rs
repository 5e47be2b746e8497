//! Turns a text file into tokens.

use std::io::Read;
use std::path::Path;

use hetrun::Error;
use rayon::prelude::*;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use super::bad;
use super::folder::read_companion;

/// The text and its tokens are held in memory.
const TEXT_BYTES_MAX: u64 = 4 << 30;
/// The tokenizer takes a hundred times its input's memory, so it gets pieces of about this size.
const PIECE_BYTES: usize = 1 << 14;
const END_OF_TEXT: &str = "<|endoftext|>";

/// The tokens of the whole text, two at least, by the tokenizer in `folder`.
pub fn tokenise(path: &Path, folder: &Path, vocabulary: usize) -> Result<Vec<u32>, Error> {
    let text = read(path).map_err(bad(path))?;
    let tokenizer = load(folder)?;
    let encode = |piece| Ok(tokenizer.encode_fast(piece, false)?.get_ids().to_vec());
    let pieces = if can_cut(&tokenizer) { cut(&text, PIECE_BYTES) } else { vec![&text[..]] };
    let pieces: tokenizers::Result<Vec<_>> = pieces.into_par_iter().map(encode).collect();
    let tokens = pieces.map_err(bad(path))?.concat();
    if let Some(token) = tokens.iter().find(|token| **token as usize >= vocabulary) {
        let cause =
            format!("its tokenizer gives the token {token}, but the model knows only {vocabulary}");
        return Err(bad(folder)(cause));
    } else if tokens.len() < 2 {
        return Err(bad(path)("the text is too short: it takes two tokens to predict one"));
    }
    Ok(tokens)
}

fn read(path: &Path) -> Result<String, String> {
    let too_large = || format!("the text is larger than the limit of {} GiB", TEXT_BYTES_MAX >> 30);
    let (file, mut bytes) = (std::fs::File::open(path).map_err(|it| it.to_string())?, Vec::new());
    if file.metadata().is_ok_and(|facts| facts.len() > TEXT_BYTES_MAX) {
        return Err(too_large());
    }
    file.take(TEXT_BYTES_MAX + 1).read_to_end(&mut bytes).map_err(|it| it.to_string())?;
    if bytes.len() as u64 > TEXT_BYTES_MAX {
        return Err(too_large());
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let (bytes, at) = (error.as_bytes(), error.utf8_error().valid_up_to());
        let line = 1 + memchr::memchr_iter(b'\n', &bytes[..at]).count();
        format!(
            "line {line}: the text is not UTF-8 (byte {:#04x}); convert it with iconv -t UTF-8",
            bytes[at]
        )
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    // As Python reads a text file, so that the same text scores the same from any editor.
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    if let Some(at) = text.find('\0') {
        let line = 1 + text[..at].matches('\n').count();
        return Err(format!(
            "line {line}: a NUL byte, so this is not UTF-8 text; it may be UTF-16"
        ));
    }
    if text.is_empty() { Err("the text is empty".into()) } else { Ok(text) }
}

fn load(folder: &Path) -> Result<Tokenizer, Error> {
    let [whole, vocabulary, merges] =
        ["tokenizer.json", "vocab.json", "merges.txt"].map(|name| folder.join(name));
    // The crate panics on some files that it should refuse.
    let damaged = |path: &Path| bad(path)("the tokenizer is damaged");
    if whole.exists() || !vocabulary.is_file() || !merges.is_file() {
        let bytes = read_companion(&whole)?;
        let parsed = std::panic::catch_unwind(|| Tokenizer::from_bytes(bytes))
            .map_err(|_| damaged(&whole))?;
        let mut tokenizer = parsed.map_err(bad(&whole))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(bad(&whole))?;
        return Ok(tokenizer);
    }
    let model = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build();
    let mut tokenizer = Tokenizer::new(model.map_err(bad(&vocabulary))?);
    tokenizer.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
    if tokenizer.token_to_id(END_OF_TEXT).is_some() {
        tokenizer
            .add_special_tokens([AddedToken::from(END_OF_TEXT, true)])
            .map_err(bad(&vocabulary))?;
    }
    Ok(tokenizer)
}

/// GPT-2's own rule never joins a word to the space after it.
fn can_cut(tokenizer: &Tokenizer) -> bool {
    let is_own = matches!(tokenizer.get_pre_tokenizer(), Some(PreTokenizerWrapper::ByteLevel(it)) if it.use_regex && !it.add_prefix_space);
    let spans_spaces =
        |token: &AddedToken| token.rstrip || token.content.contains(char::is_whitespace);
    is_own
        && tokenizer.get_normalizer().is_none()
        && !tokenizer.get_added_tokens_decoder().values().any(spans_spaces)
}

/// Pieces of `least_bytes` or more, each of which ends with a word.
fn cut(mut text: &str, least_bytes: usize) -> Vec<&str> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let ends_word = |at: &usize| {
            matches!(text.as_bytes()[*at], b' ' | b'\n')
                && text[..*at].ends_with(|c: char| !c.is_whitespace())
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
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

    use super::*;

    fn words(text: &str) -> Vec<String> {
        let mut text = PreTokenizedString::from(text);
        ByteLevel::new(false, true, true).pre_tokenize(&mut text).unwrap();
        let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        splits.iter().map(|split| split.0.into()).collect()
    }

    proptest! {
        #[test]
        fn pieces_have_the_words_of_the_whole(text in "[as'1.é漢 \n\t\u{a0}\u{3000}]{1,60}") {
            let in_pieces: Vec<_> = cut(&text, 1).into_iter().flat_map(words).collect();
            prop_assert_eq!(in_pieces, words(&text));
        }
    }
}
