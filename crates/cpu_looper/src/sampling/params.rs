//! What a request asks for, and what it may ask for.

use serde::{Deserialize, Serialize};

use crate::api::require;
use crate::{Grammar, Result, Thinking};

const MAX_SAMPLES: usize = 1024;
const MAX_LOGPROBS: usize = 1024;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// How to generate. The default is greedy, until an end token or the end of the context.
///
/// Logits are adjusted in this order: penalties, bias, grammar, temperature, top-k, top-p, min-p.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// Zero only scores the prompt.
    pub max_tokens: Option<usize>,
    /// Until this many tokens exist, end tokens are barred, and stop strings and lines pass.
    pub min_tokens: usize,
    /// Sampling is greedy if this is zero, or if it and the next three are all unset.
    pub temperature: Option<f64>,
    /// Zero keeps every token.
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    /// Scales the logits of tokens in the prompt or the output.
    pub repetition_penalty: f64,
    /// Is subtracted once for each time that a token was generated.
    pub frequency_penalty: f64,
    /// Is subtracted once if a token was generated.
    pub presence_penalty: f64,
    pub logit_bias: Vec<(u32, f64)>,
    /// With the sample's index and a token's position, it fixes that token's random number.
    pub seed: Option<u64>,
    /// How many samples to draw.
    pub n: usize,
    pub stop: Vec<String>,
    /// A regular expression. The first line of the reply that has a match ends the sample.
    pub stop_line: Option<String>,
    pub stop_token_ids: Vec<u32>,
    /// Replaces the model's end tokens.
    pub end_id: Option<u32>,
    pub ignore_eos: bool,
    /// How many alternatives to report for each generated token.
    pub logprobs: Option<usize>,
    /// How many alternatives to report for each prompt token.
    pub prompt_logprobs: Option<usize>,
    pub return_context_logits: bool,
    /// The first prompt position that those two and `hidden_layers` report on. A negative one counts from the end.
    pub logits_from: Option<isize>,
    pub skip_special_tokens: bool,
    pub guided_decoding: Option<Grammar>,
    /// How to tell the thinking from the reply, which steps report and the next two need.
    pub thinking: Option<Thinking>,
    /// Past this many tokens the thinking is closed, as soon as a grammar allows that.
    pub max_thinking_tokens: Option<usize>,
    /// If not, only a stop string that holds the end marker can end the thinking.
    pub stop_in_thinking: bool,
    /// Makes a lone sample the one that has this index in a larger request.
    pub sample_index: usize,
    /// Tokens that a lone sample has generated before. It goes on from them, and reports the rest.
    pub resume: Vec<u32>,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            max_tokens: None,
            min_tokens: 0,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            n: 1,
            stop: Vec::new(),
            stop_line: None,
            stop_token_ids: Vec::new(),
            end_id: None,
            ignore_eos: false,
            logprobs: None,
            prompt_logprobs: None,
            return_context_logits: false,
            logits_from: None,
            skip_special_tokens: true,
            guided_decoding: None,
            thinking: None,
            max_thinking_tokens: None,
            stop_in_thinking: true,
            sample_index: 0,
            resume: Vec::new(),
        }
    }
}

impl SamplingParams {
    pub fn is_greedy(&self) -> bool {
        let unset = [self.temperature, self.top_p, self.min_p] == [None; 3] && self.top_k.is_none();
        unset || self.temperature == Some(0.0) || self.top_k == Some(1) || self.top_p == Some(0.0)
    }

    /// Whether the prompt's own logits are needed.
    pub fn scores_prompt(&self) -> bool {
        self.return_context_logits || self.prompt_logprobs.is_some()
    }

    /// Refuses what no model could take.
    pub fn check_ranges(&self) -> Result<()> {
        // Far past any use, yet small enough that no logit overflows.
        const HUGE: f64 = 1e30;
        for (name, value, range, rule) in [
            ("temperature", self.temperature, 0.0..=f64::MAX, "finite and not negative"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            (
                "repetition_penalty",
                Some(self.repetition_penalty),
                1e-30..=HUGE,
                "from 1e-30 to 1e30",
            ),
            ("frequency_penalty", Some(self.frequency_penalty), -HUGE..=HUGE, "within ±1e30"),
            ("presence_penalty", Some(self.presence_penalty), -HUGE..=HUGE, "within ±1e30"),
        ] {
            let value = value.unwrap_or(0.0);
            require!(range.contains(&value), Request, "{name} must be {rule}, not {value:?}");
        }
        for (name, value, range) in [
            ("n", self.n, 1..=MAX_SAMPLES),
            ("logprobs", self.logprobs.unwrap_or(0), 0..=MAX_LOGPROBS),
            ("prompt_logprobs", self.prompt_logprobs.unwrap_or(0), 0..=MAX_LOGPROBS),
            ("the number of stop strings", self.stop.len(), 0..=MAX_STOP_STRINGS),
        ] {
            let (least, most) = (range.start(), range.end());
            require!(
                range.contains(&value),
                Request,
                "{name} must be from {least} to {most}, not {value}"
            );
        }
        let (least, most) = (self.min_tokens, self.max_tokens.unwrap_or(usize::MAX));
        require!(least <= most, Request, "min_tokens ({least}) is above max_tokens ({most})");
        for stop in &self.stop {
            require!(!stop.is_empty(), Request, "stop holds an empty string");
            let fits = stop.len() <= MAX_STOP_BYTES;
            require!(fits, Request, "stop holds a string of more than {MAX_STOP_BYTES} bytes");
        }
        let fits = self.stop_line.as_ref().is_none_or(|pattern| pattern.len() <= MAX_STOP_BYTES);
        require!(fits, Request, "stop_line has more than {MAX_STOP_BYTES} bytes");
        for &(token, bias) in &self.logit_bias {
            require!(
                bias <= HUGE,
                Request,
                "logit_bias for token {token} must be at most 1e30, not {bias:?}"
            );
        }
        let is_lone = self.n == 1 || (self.sample_index == 0 && self.resume.is_empty());
        require!(is_lone, Request, "sample_index and resume need n to be 1");
        let can_follow = self.thinking.is_some()
            || (self.max_thinking_tokens.is_none() && self.stop_in_thinking);
        require!(can_follow, Request, "max_thinking_tokens and stop_in_thinking need thinking");
        Ok(())
    }

    pub(crate) fn validate(&self, vocab_size: usize) -> Result<()> {
        self.check_ranges()?;
        let closings = self.thinking.iter().flat_map(|thinking| thinking.closings.concat());
        check_ids("the end of the thinking", closings, vocab_size)?;
        check_ids("resume", self.resume.iter().copied(), vocab_size)?;
        check_ids("logit_bias", self.logit_bias.iter().map(|&(token, _)| token), vocab_size)?;
        check_ids("stop_token_ids", self.stop_token_ids.iter().copied(), vocab_size)?;
        check_ids("end_id", self.end_id, vocab_size)
    }
}

pub(crate) fn check_ids(
    name: &str,
    ids: impl IntoIterator<Item = u32>,
    vocab_size: usize,
) -> Result<()> {
    for id in ids {
        let known = (id as usize) < vocab_size;
        require!(
            known,
            Request,
            "{name} holds token id {id}, but the vocabulary has {vocab_size} tokens"
        );
    }
    Ok(())
}
