//! A GGUF file's vocabulary, restated as the `tokenizer.json` that it was made from.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::TURN_ENDS;
use super::splitting::{self, Splitting};
use crate::api::{fail, require};
use crate::checkpoint::USUAL_END_TOKENS;
use crate::checkpoint::fields::{Fields, missing};
use crate::host::room_to_parse;
use crate::{Error, Result, Tokenizer};

// The values of `tokenizer.ggml.token_type` that are not ordinary pieces.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

/// Special in `tokenizer.json`, though the converter files them as user-defined.
const GEMMA4_MARKERS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    r#"<|"|>"#,
];
const TURN_STARTS: [&str; 2] = ["<start_of_turn>", "<|im_start|>"];
/// How the model's makers say to sample: llama.cpp's names, and those of transformers.
const ADVICE: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

/// Finding a piece's merges takes time quadratic in its length. Real pieces are far shorter.
const MAX_PIECE_BYTES: usize = 1024;
/// The text of all merges, which can grow with the cube of a piece's length. Real ones have a few MB.
const MAX_MERGE_BYTES: usize = 64 << 20;

/// The stages around the model as JSON, the model, and whether BOS is added unless the file says.
type Recipe = (Value, BpeBuilder, bool);

struct Vocabulary<'a> {
    metadata: &'a Fields,
    tokens: Vec<&'a str>,
    types: Vec<u64>,
    ids: HashMap<&'a str, usize>,
}

pub(super) fn build(metadata: &Fields) -> Result<Tokenizer> {
    let vocabulary = Vocabulary::read(metadata)?;
    let (mut description, model, adds_bos) = match metadata.text("tokenizer.ggml.model")? {
        Some("gpt2") => vocabulary.byte_level()?,
        Some("llama") => vocabulary.sentencepiece(vocabulary.merges_by_score()?, true)?,
        Some("gemma4") => vocabulary.sentencepiece(vocabulary.listed_merges()?, false)?,
        other => fail!(
            Load,
            "tokenizer.ggml.model is {:?}, but only byte-level BPE (gpt2) and SentencePiece (llama, \
             gemma4) are read; pass tokenizer= instead",
            other.unwrap_or("missing")
        ),
    };
    // The real one is set below: as JSON, a large vocabulary would take a gigabyte.
    description["model"] = json!({"type": "BPE", "vocab": {}, "merges": []});
    description["post_processor"] = vocabulary.post_processor(adds_bos)?;

    let mut config = BTreeMap::new();
    config.extend(
        metadata.text("tokenizer.chat_template")?.map(|text| ("chat_template", text.into())),
    );
    for (role, name) in [("bos", "bos_token"), ("eos", "eos_token")] {
        config.extend(vocabulary.token_for(role)?.map(|(token, _)| (name, token.into())));
    }
    for (key, name) in ADVICE {
        let value = metadata.get(&format!("general.sampling.{key}"));
        config.extend(value.map(|value| (name, value.to_string())));
    }
    let damaged = |error| Error::Load(format!("the tokenizer is damaged: {error}"));
    let mut inner: tokenizers::Tokenizer = description.to_string().parse().map_err(damaged)?;
    inner.with_model(model.build().map_err(damaged)?);
    inner.add_tokens(vocabulary.added_tokens()).map_err(damaged)?;
    Tokenizer::new(inner, config)
}

impl<'a> Vocabulary<'a> {
    fn read(metadata: &'a Fields) -> Result<Self> {
        let tokens = metadata.list("tokenizer.ggml.tokens", "strings", Value::as_str)?;
        let tokens = tokens.ok_or_else(|| missing("tokenizer.ggml.tokens"))?;
        let types = metadata.list("tokenizer.ggml.token_type", "whole numbers", Value::as_u64)?;
        let types = types.unwrap_or_else(|| vec![1; tokens.len()]);
        require!(
            types.len() == tokens.len(),
            Load,
            "tokenizer.ggml.token_type has the wrong length"
        );
        // Unused entries only pad the list to the height of the embeddings.
        let used =
            (0..tokens.len()).filter(|&id| types[id] != UNUSED || !tokens[id].starts_with("[PAD"));
        let ids = used.rev().map(|id| (tokens[id], id)).collect();
        Ok(Self { metadata, tokens, types, ids })
    }

    fn token_for(&self, role: &str) -> Result<Option<(&'a str, usize)>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let Some(id) = self.metadata.count(&key)? else { return Ok(None) };
        require!(id < self.tokens.len(), Load, "{key} is {id}, which is outside the vocabulary");
        Ok(Some((self.tokens[id], id)))
    }

    fn model(&self, merges: Vec<(&str, &str)>) -> Result<BpeBuilder> {
        let token_bytes: usize = self.tokens.iter().map(|token| token.len()).sum();
        let entries = self.tokens.len() + merges.len();
        let merge_bytes: usize = merges.iter().map(|(left, right)| left.len() + right.len()).sum();
        require!(
            merge_bytes <= MAX_MERGE_BYTES,
            Load,
            "the tokenizer's merges have more than {MAX_MERGE_BYTES} bytes"
        );
        // A SentencePiece file implies its merges, so the header's size says nothing of them.
        room_to_parse(token_bytes + merge_bytes, entries)?;
        let ids: Vocab = self.ids.iter().map(|(&token, &id)| (token.into(), id as u32)).collect();
        let merges = merges.into_iter().map(|(left, right)| (left.into(), right.into()));
        Ok(BPE::builder().vocab_and_merges(ids, merges.collect()))
    }

    fn listed_merges(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let pair = |merge: &'a Value| merge.as_str()?.split_once(' ');
        let merges = self.metadata.list("tokenizer.ggml.merges", "pairs", pair)?;
        merges.ok_or_else(|| missing("tokenizer.ggml.merges"))
    }

    fn byte_level(&self) -> Result<Recipe> {
        let rule =
            Splitting::named(self.metadata.text("tokenizer.ggml.pre")?.unwrap_or("missing"))?;
        let description = json!({
            "normalizer": rule.composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": rule.stages},
            "decoder": splitting::bytes(true),
        });
        let model = self.model(self.listed_merges()?)?.ignore_merges(rule.takes_whole_words);
        Ok((description, model, rule.adds_bos))
    }

    /// `adds_space` holds unless the file says.
    fn sentencepiece(&self, merges: Vec<(&str, &str)>, adds_space: bool) -> Result<Recipe> {
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.metadata.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(adds_space) {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let mut model = self.model(merges)?.fuse_unk(true).byte_fallback(true);
        if let Some(id) = self.types.iter().position(|&kind| kind == UNKNOWN) {
            model = model.unk_token(self.tokens[id].into());
        }
        let description = json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        });
        Ok((description, model, true))
    }

    /// SentencePiece joins whichever two neighbours make the piece with the best score. As a list
    /// of merges, that is every way to cut every piece in two, best piece first.
    fn merges_by_score(&self) -> Result<Vec<(&'a str, &'a str)>> {
        let scores = self
            .metadata
            .list("tokenizer.ggml.scores", "numbers", Value::as_f64)?
            .unwrap_or_default();
        require!(
            scores.len() == self.tokens.len(),
            Load,
            "tokenizer.ggml.scores has the wrong length"
        );
        let is_piece = |&id: &usize| {
            !matches!(self.types[id], UNKNOWN | CONTROL | UNUSED)
                && self.tokens[id].len() <= MAX_PIECE_BYTES
        };
        let mut pieces: Vec<usize> = (0..self.tokens.len()).filter(is_piece).collect();
        pieces.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let cuts = pieces.into_iter().flat_map(|id| {
            let piece = self.tokens[id];
            piece.char_indices().skip(1).map(move |(at, _)| piece.split_at(at))
        });
        let is_token = |text: &str| self.ids.contains_key(text);
        let mut bytes = 0;
        // One merge past the limit is enough for `model` to refuse.
        let within_limit = |(left, right): &(&str, &str)| {
            let is_within = bytes <= MAX_MERGE_BYTES;
            bytes += left.len() + right.len();
            is_within
        };
        Ok(cuts
            .filter(|(left, right)| is_token(left) && is_token(right))
            .take_while(within_limit)
            .collect())
    }

    fn added_tokens(&self) -> Vec<AddedToken> {
        // Some exporters type the markers of a turn as ordinary pieces.
        let is_marker = |token: &str| {
            [&TURN_STARTS[..], &TURN_ENDS, &USUAL_END_TOKENS].iter().any(|all| all.contains(&token))
        };
        let added = (0..self.tokens.len()).filter(|&id| {
            matches!(self.types[id], UNKNOWN | CONTROL | USER_DEFINED) || is_marker(self.tokens[id])
        });
        // GGUF cannot record that Phi-3's chat markers swallow the whitespace after them.
        let is_phi3 = self.metadata.get("general.architecture").is_some_and(|name| name == "phi3")
            && self.metadata.get("tokenizer.ggml.model").is_some_and(|name| name == "llama");
        let describe = |id: usize| {
            let token = self.tokens[id];
            let special = self.types[id] != USER_DEFINED
                || TURN_ENDS.contains(&token)
                || USUAL_END_TOKENS.contains(&token)
                || GEMMA4_MARKERS.contains(&token);
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
            AddedToken::from(token, special).rstrip(rstrip).normalized(false)
        };
        added.map(describe).collect()
    }

    fn post_processor(&self, adds_bos: bool) -> Result<Value> {
        let mut template = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
        let mut special_tokens = json!({});
        for (role, by_default) in [("bos", adds_bos), ("eos", false)] {
            let is_added = self
                .metadata
                .flag(&format!("tokenizer.ggml.add_{role}_token"))?
                .unwrap_or(by_default);
            // The first files of Gemma 4 say not to, and the model is then lost.
            let always_adds_bos = self.metadata.text("tokenizer.ggml.model")? == Some("gemma4");
            let is_added = is_added || (role == "bos" && always_adds_bos);
            if let Some((token, id)) = self.token_for(role)?.filter(|_| is_added) {
                let at = if role == "bos" { 0 } else { template.len() };
                template.insert(at, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                special_tokens[role] = json!({"id": role, "ids": [id], "tokens": [token]});
            }
        }
        Ok(
            json!({"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": special_tokens}),
        )
    }
}
