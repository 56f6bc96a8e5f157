//! What an engine says of its model and of its work.

/// Facts about a loaded model, which do not change.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,
    pub max_seq_len: usize,
    pub end_ids: Vec<u32>,
    /// The tokens that the model's makers bar from every output.
    pub suppressed_ids: Vec<u32>,
    /// The width of a reward model's output; `None` for a generator.
    pub num_labels: Option<usize>,
    /// `vocabulary` for a generator; otherwise `sequence`, `token`, `value` or `process`.
    pub head: &'static str,
    /// The packed weights of this process.
    pub weight_bytes: usize,
    pub kv_pages: usize,
    pub kv_page_tokens: usize,
    /// What all layers keep of one page's tokens.
    pub kv_page_bytes: usize,
    /// The longest sequence that the cache can hold.
    pub kv_tokens: usize,
    /// What a recurrent model takes of the cache for each running sample and each snapshot.
    pub state_bytes: usize,
    pub isa: &'static str,
    pub num_threads: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Samples that hold pages and get a token in every step.
    pub running: usize,
    pub waiting: usize,
    /// Prompt tokens that were computed.
    pub prefill_tokens: usize,
    /// Prompt tokens that were reused instead.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Guesses that were computed, and those of them that saved a step.
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    pub preemptions: usize,
    /// Pages held by running samples. The rest are free or only cached.
    pub kv_pages_in_use: usize,
}
