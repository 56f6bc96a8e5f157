//! What the engine reports: one step per token.

use crate::Error;

/// Names one sample: its request and its index there. Older requests order first.
pub(crate) type SampleId = (u64, usize);

/// One token of one sample, or just its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub request_id: u64,
    /// Which of the request's `n` samples this is.
    pub index: usize,
    /// The token and its logprob under the model itself, before penalties, temperature or filters.
    pub token: Option<(u32, f32)>,
    /// If `logprobs` was asked for: the best tokens, then the chosen one if it is not among them.
    pub top_logprobs: Option<Vec<TokenScore>>,
    /// The state that predicted the token: each of `hidden_layers`, end to end.
    pub hidden_state: Vec<f32>,
    /// Text that is now certain. It lags while it could be half a character or a stop string.
    pub text: String,
    /// How many bytes at the start of `text` come before the reply. If any do, so does the text of
    /// all earlier steps: a marker is known only once it is whole.
    pub thinking: usize,
    /// Whether the sample is still thinking after this step, and so has no reply yet.
    pub in_thinking: bool,
    /// Set on a sample's last step, and only there.
    pub finish: Option<Finish>,
    /// Set on a request's first step, unless it ends before its prompt is computed.
    pub prompt: Option<PromptReport>,
}

impl Step {
    pub(crate) fn of((request_id, index): SampleId) -> Self {
        Self { request_id, index, ..Self::default() }
    }

    pub(crate) fn sample_id(&self) -> SampleId {
        (self.request_id, self.index)
    }
}

/// Why a sample ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// An end token came, or the grammar is complete.
    End,
    StopToken(u32),
    StopString(String),
    /// It reached `max_tokens` or `max_seq_len`.
    Length,
    /// It fills the whole KV cache by itself.
    CacheFull,
    Cancelled,
    /// [`Error::Request`] if the request itself is at fault, as when its grammar fails.
    Failed(Error),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PromptReport {
    /// How many prompt tokens came from the cache.
    pub cached_tokens: usize,
    /// For each reported prompt token, laid out as [`Step::top_logprobs`]. The very first has none.
    pub logprobs: Option<Vec<Vec<TokenScore>>>,
    /// The model's output for each prompt token, row after row.
    pub logits: Option<Vec<f32>>,
    /// For each reported prompt token, laid out as [`Step::hidden_state`].
    pub hidden_states: Vec<Vec<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenScore {
    pub token: u32,
    pub logprob: f32,
    /// 1 for the likeliest token. Of equals, the lower id ranks first.
    pub rank: usize,
}
