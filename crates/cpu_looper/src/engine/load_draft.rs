//! From a path to a draft model that suits the main one.

use std::path::Path;
use std::sync::Arc;

use cpu_kernels::Cpu;

use super::fit::{check_same_vocabulary, check_weights_fit};
use super::speculation::DraftModel;
use crate::api::require;
use crate::checkpoint::{Checkpoint, HeadKind, ModelSpec, read_tokenizer};
use crate::host::Ranks;
use crate::model::{Decoder, Model};
use crate::scheduler::Limits;
use crate::{Error, Options, Result, Tokenizer};

/// The main cache is this many times as large as the draft model's.
const CACHE_RATIO: usize = 4;
/// It reads prompts in steps this many times as large, which take about as long.
const STEP_RATIO: usize = 8;

pub(super) struct DraftWeights {
    decoder: Decoder,
    max_seq_len: usize,
    /// The ids that both models have.
    vocab_size: usize,
}

impl DraftWeights {
    pub fn load(
        cpu: &Cpu,
        path: &Path,
        (main, tokenizer): (&ModelSpec, &Tokenizer),
        options: &Options,
    ) -> Result<Self> {
        let load = || {
            let checkpoint = Checkpoint::open(path)?;
            let spec = &checkpoint.spec;
            let generate = [spec, main].iter().all(|spec| spec.head == HeadKind::Vocabulary);
            require!(generate, Load, "a reward model neither makes guesses nor takes them");
            check_same_vocabulary(&read_tokenizer(path)?, tokenizer)?;
            check_weights_fit(&checkpoint, options.quantization, 1)?;
            let max_seq_len = spec.max_positions.min(options.max_seq_len.unwrap_or(usize::MAX));
            let decoder = Decoder::load(cpu, &checkpoint, options, max_seq_len, &Ranks(None))?;
            Ok(Self { decoder, max_seq_len, vocab_size: spec.vocab_size.min(main.vocab_size) })
        };
        load().map_err(|error: Error| Error::Load(format!("draft_model: {error}")))
    }

    pub fn with_cache(
        self,
        cpu: &Arc<Cpu>,
        options: &Options,
        main_bytes: usize,
    ) -> Result<DraftModel> {
        let needs = self.decoder.layout.needs;
        let pages =
            (main_bytes / CACHE_RATIO / self.decoder.layout.page_bytes()).max(needs.pages_for(1));
        let limits = Limits {
            needs,
            pages,
            max_sequences: options.max_batch_size,
            max_step_tokens: options.max_num_tokens * STEP_RATIO,
            reuse_prefixes: options.enable_prefix_caching,
        };
        let model = Model::new(cpu.clone(), self.decoder, pages, Ranks(None))?;
        let longest = self.max_seq_len.min(needs.tokens_in(pages));
        Ok(DraftModel::new(model, cpu.isa, limits, longest, self.vocab_size))
    }
}
