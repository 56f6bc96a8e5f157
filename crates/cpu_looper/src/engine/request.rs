//! Checking a request on the caller's thread, so that nothing bad reaches the looper.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::api::require;
use crate::host::check_memory_for;
use crate::sampling::{Guide, GuideCompiler, check_ids};
use crate::text::StopLine;
use crate::{Error, Finish, ModelInfo, Result, SamplingParams, TokenScore, Tokenizer};

/// A prompt and its parameters, as a caller submits them. Its id is known from the start, so the
/// caller can prepare for the first step before there is one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    id: u64,
    /// Stands in for `params.seed`, so that a copy gives the same tokens on another engine.
    random_seed: u64,
    pub prompt: Vec<u32>,
    pub params: SamplingParams,
    /// Report the residual stream after each of these numbers of layers. That changes no token.
    pub hidden_layers: Vec<usize>,
}

impl Submission {
    pub fn new(prompt: Vec<u32>, params: SamplingParams) -> Self {
        // Ids rise, since the scheduler serves the lowest first.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, random_seed: rand::random(), prompt, params, hidden_layers: Vec::new() }
    }

    /// No other submission that this process makes has the same.
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl From<(Vec<u32>, SamplingParams)> for Submission {
    fn from((prompt, params): (Vec<u32>, SamplingParams)) -> Self {
        Self::new(prompt, params)
    }
}

/// A submission that one engine has accepted: what its samples have in common.
pub struct Request {
    pub(super) id: u64,
    pub(super) prompt: Vec<u32>,
    /// Equal for the samples of a vote, even if they come as separate requests.
    pub(super) prompt_hash: u64,
    pub(super) params: SamplingParams,
    pub(super) hidden_layers: Vec<usize>,
    pub(super) seed: u64,
    /// The tokens that end a sample.
    pub(super) endings: Vec<u32>,
    /// The stop strings that apply before the reply.
    pub(super) thinking_stops: Vec<String>,
    pub(super) stop_line: Option<StopLine>,
    /// The most tokens that a sample may have, and what to report when it has them.
    pub(super) budget: (usize, Finish),
    /// The first prompt position in the report, if there is to be any.
    pub(super) report_from: Option<usize>,
    pub(super) guide: Option<Arc<Guide>>,
}

impl Request {
    /// How many tokens a sample has when it starts.
    pub(super) fn given_tokens(&self) -> usize {
        self.prompt.len() + self.params.resume.len()
    }
}

pub(super) struct RequestChecker {
    pub info: ModelInfo,
    pub tokenizer: Arc<Tokenizer>,
    guides: GuideCompiler,
}

impl RequestChecker {
    pub fn new(info: ModelInfo, tokenizer: Arc<Tokenizer>) -> Self {
        let guides = GuideCompiler::new(tokenizer.clone(), info.vocab_size);
        Self { info, tokenizer, guides }
    }

    pub fn accept(&self, submission: Submission) -> Result<Request> {
        let Submission { id, random_seed, prompt, mut params, hidden_layers } = submission;
        let info = &self.info;
        params.validate(info.vocab_size)?;
        require!(!prompt.is_empty(), Request, "the prompt is empty");
        check_ids("the prompt", prompt.iter().copied(), info.vocab_size)?;
        let wanted = match info.num_labels {
            Some(_) => check_reward_request(&params).map(|()| 0)?,
            None => params.max_tokens.unwrap_or(usize::MAX),
        };
        let budget = self.budget(prompt.len(), wanted)?;
        let fits = params.resume.len() <= budget.0;
        require!(fits, Request, "resume holds more than the {} tokens allowed", budget.0);
        // The rest of a sample, or a later one, leaves the prompt's states to the first.
        let is_first = params.sample_index == 0 && params.resume.is_empty();
        let report_from =
            first_reported(prompt.len(), &params, is_first && !hidden_layers.is_empty())?;
        let reported = report_from.map_or(0, |first| prompt.len() - first);
        self.check_report_size(reported, &params)?;
        self.check_hidden_layers(&hidden_layers, reported + params.n * budget.0)?;

        params.logit_bias.extend(info.suppressed_ids.iter().map(|&id| (id, f64::NEG_INFINITY)));
        let mut endings = params.stop_token_ids.clone();
        if !params.ignore_eos {
            endings.extend(params.end_id.as_ref().map_or(&info.end_ids[..], std::slice::from_ref));
        }
        let guide = params.guided_decoding.as_ref().map(|g| self.guides.compile(g)).transpose()?;
        let seed = params.seed.unwrap_or(random_seed);
        let stop_line = params.stop_line.as_deref().map(StopLine::new).transpose()?;
        let mut thinking_stops = params.stop.clone();
        if let Some(thinking) = params.thinking.as_ref().filter(|_| !params.stop_in_thinking) {
            thinking_stops.retain(|stop| stop.contains(&thinking.end));
        }
        let prompt_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&prompt);
        Ok(Request {
            id,
            prompt,
            prompt_hash,
            params,
            hidden_layers,
            seed,
            endings,
            thinking_stops,
            stop_line,
            budget,
            report_from,
            guide,
        })
    }

    fn budget(&self, prompt: usize, wanted: usize) -> Result<(usize, Finish)> {
        let (context, cache) = (self.info.max_seq_len, self.info.kv_tokens);
        let needed = prompt + wanted.min(1);
        require!(
            needed <= context,
            PromptTooLong,
            "the prompt has {prompt} tokens, but max_seq_len allows {context} for prompt and output"
        );
        require!(
            needed <= cache,
            PromptTooLong,
            "the prompt has {prompt} tokens, but the KV cache holds {cache} for prompt and output; \
             raise kv_cache_bytes"
        );
        let allowed = wanted.min(context - prompt);
        Ok(if allowed <= cache - prompt {
            (allowed, Finish::Length)
        } else {
            (cache - prompt, Finish::CacheFull)
        })
    }

    /// Context logits can run to gigabytes.
    fn check_report_size(&self, rows: usize, params: &SamplingParams) -> Result<()> {
        let width = self.info.num_labels.unwrap_or(self.info.vocab_size);
        let logits = usize::from(params.return_context_logits) * width * size_of::<f32>();
        let scores = params.prompt_logprobs.unwrap_or(0) * size_of::<TokenScore>();
        // Doubled for the caller's copy.
        check_memory_for(2 * rows * (logits + scores)).map_err(|lack| {
            Error::Request(format!("return_context_logits and prompt_logprobs {lack}"))
        })
    }

    fn check_hidden_layers(&self, layers: &[usize], tokens: usize) -> Result<()> {
        let ModelInfo { num_layers, hidden_size, .. } = self.info;
        let Some(&most) = layers.iter().max() else { return Ok(()) };
        require!(
            most <= num_layers,
            Request,
            "hidden_layers holds {most}, but the model has {num_layers} layers"
        );
        // Doubled for the caller's copy.
        let bytes = (2 * layers.len() * hidden_size * size_of::<f32>()).saturating_mul(tokens);
        check_memory_for(bytes).map_err(|lack| {
            Error::Request(format!(
                "hidden_layers, for up to {tokens} tokens, {lack}; ask for fewer layers, or set \
                 max_tokens or logits_from"
            ))
        })
    }
}

fn first_reported(
    prompt: usize,
    params: &SamplingParams,
    has_states: bool,
) -> Result<Option<usize>> {
    let reports = params.scores_prompt() || has_states;
    let Some(given) = params.logits_from else { return Ok(reports.then_some(0)) };
    require!(
        reports,
        Request,
        "logits_from needs return_context_logits, prompt_logprobs or hidden_layers"
    );
    let first = usize::try_from(given).unwrap_or(prompt.saturating_add_signed(given));
    require!(first < prompt, Request, "logits_from is {given}, but the prompt has {prompt} tokens");
    Ok(Some(first))
}

fn check_reward_request(params: &SamplingParams) -> Result<()> {
    let generates = params.max_tokens.is_some_and(|tokens| tokens > 1)
        || params.n > 1
        || params.logprobs.or(params.prompt_logprobs).is_some()
        || params.guided_decoding.is_some();
    require!(
        params.return_context_logits && !generates,
        Request,
        "this is a reward model, which scores a prompt and cannot generate: set \
         return_context_logits and max_tokens=1, without n, logprobs or guided_decoding"
    );
    Ok(())
}
