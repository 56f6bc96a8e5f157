//! A tokenizer that also knows the bytes of each token.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use tokenizers::{Decoder, DecoderWrapper};

use crate::api::require;
use crate::host::check_memory_for;
use crate::{Error, Result};

/// Far above any real vocabulary. Ids index a table, so a stray huge one must not size it.
const MAX_TOKENS: usize = 1 << 22;
/// The most memory seen to be taken per byte of text while encoding, which is for runs of digits.
const ENCODING_OVERHEAD: usize = 320;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// What each token adds to a text. Streaming works on these, because decoding tokens one by
    /// one loses leading spaces and characters that span tokens.
    pieces: Vec<Vec<u8>>,
    special: HashSet<u32>,
    embedded_config: BTreeMap<&'static str, String>,
}

impl Tokenizer {
    pub(crate) fn new(
        mut inner: tokenizers::Tokenizer,
        embedded_config: BTreeMap<&'static str, String>,
    ) -> Result<Self> {
        // Left over from training in some files, these would silently change a prompt.
        inner.with_padding(None).with_truncation(None).map_err(|e| Error::Load(e.to_string()))?;

        let vocabulary = inner.get_vocab(true);
        let size = vocabulary.values().max().map_or(0, |&id| id as usize + 1);
        require!((1..=MAX_TOKENS).contains(&size), Load, "the vocabulary has {size} ids");
        let speller = Speller::new(inner.get_decoder());
        let mut pieces = vec![Vec::new(); size];
        for (token, id) in vocabulary {
            pieces[id as usize] = speller.spell(token);
        }
        let added = inner.get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        Ok(Self { inner, pieces, special, embedded_config })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        encoding(text, || Ok(self.inner.encode_fast(text, add_special_tokens)?.get_ids().to_vec()))
    }

    /// Adds no special tokens, and reads no added token that overlaps `spans`, which are in bytes.
    pub fn encode_with_text_spans(&self, text: &str, spans: &[Range<usize>]) -> Result<Vec<u32>> {
        let inside = spans.iter().all(|span| text.get(span.clone()).is_some());
        require!(inside, Request, "a span lies outside the text");
        encoding(text, || super::spans::encode(&self.inner, text, spans))
    }

    /// The spelling of each token that was added to the vocabulary, and whether it is special.
    pub fn added_tokens(&self) -> BTreeMap<String, bool> {
        let added = self.inner.get_added_tokens_decoder();
        added.into_values().map(|token| (token.content, token.special)).collect()
    }

    /// Ids with no entry decode to nothing.
    pub fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        let text = self.inner.decode(tokens, skip_special_tokens);
        text.map_err(|error| Error::Request(format!("cannot decode the ids: {error}")))
    }

    /// What `token` adds in the middle of a text. Empty if it has no entry.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// The most bytes that one token stands for.
    pub fn longest_token(&self) -> usize {
        self.pieces.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.contains(&token)
    }

    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// One more than the highest id. A model's output layer may be wider.
    pub fn vocab_size(&self) -> usize {
        self.pieces.len()
    }

    /// The `chat_template`, `bos_token` and `eos_token` of a GGUF file.
    pub fn embedded_config(&self) -> &BTreeMap<&'static str, String> {
        &self.embedded_config
    }
}

fn encoding(text: &str, encode: impl FnOnce() -> tokenizers::Result<Vec<u32>>) -> Result<Vec<u32>> {
    check_memory_for(text.len().saturating_mul(ENCODING_OVERHEAD))
        .map_err(|lack| Error::Request(format!("encoding {} bytes of text {lack}", text.len())))?;
    encode().map_err(|error| Error::Request(format!("cannot encode the text: {error}")))
}

/// Works out a token's bytes from its name in the vocabulary.
struct Speller<'a> {
    decoder: Option<&'a DecoderWrapper>,
    /// For byte-level BPE, the byte that each character stands for.
    alphabet: Option<HashMap<char, u8>>,
    /// Whether names such as `<0x0A>` stand for one byte.
    byte_fallback: bool,
}

impl<'a> Speller<'a> {
    fn new(decoder: Option<&'a DecoderWrapper>) -> Self {
        let stages = match decoder {
            Some(DecoderWrapper::Sequence(sequence)) => sequence.get_decoders(),
            Some(single) => std::slice::from_ref(single),
            None => &[],
        };
        let byte_level = stages.iter().any(|stage| matches!(stage, DecoderWrapper::ByteLevel(_)));
        let byte_fallback =
            stages.iter().any(|stage| matches!(stage, DecoderWrapper::ByteFallback(_)));
        Self { decoder, alphabet: byte_level.then(byte_level_alphabet), byte_fallback }
    }

    fn spell(&self, name: String) -> Vec<u8> {
        if let Some(alphabet) = &self.alphabet {
            // An added token with characters outside the alphabet is plain text.
            let bytes: Option<Vec<u8>> = name.chars().map(|c| alphabet.get(&c).copied()).collect();
            return bytes.unwrap_or_else(|| name.into_bytes());
        }
        let digits = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let byte =
            digits.filter(|_| self.byte_fallback).and_then(|d| u8::from_str_radix(d, 16).ok());
        if let Some(byte) = byte {
            return vec![byte];
        }
        let Some(decoder) = self.decoder else { return format!(" {name}").into_bytes() };
        // Behind another token, it keeps the space that a text's first token loses.
        let text = decoder.decode(vec!["a".into(), name]).unwrap_or_default();
        text.strip_prefix('a').unwrap_or(&text).into()
    }
}

/// Printable Latin-1 bytes stand for themselves. The others take the code points from 256 up.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff));
    printable
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..).zip(others))
        .collect()
}
