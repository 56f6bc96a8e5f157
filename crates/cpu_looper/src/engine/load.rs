//! From a path and options to a model that is ready to run.

use std::path::Path;
use std::sync::Arc;

use cpu_kernels::{Cpu, PAGE_TOKENS};

use super::Engine;
use super::fit::{check_weights_fit, matching_tokenizer};
use super::load_draft::DraftWeights;
use super::request::RequestChecker;
use super::speculation::{DraftModel, Speculator};
use crate::api::{fail, require};
use crate::checkpoint::{Checkpoint, ModelSpec, preview};
use crate::host::{self, Ranks, available_memory};
use crate::model::{Decoder, Layout, Model};
use crate::scheduler::Limits;
use crate::{Error, ModelInfo, Options, Result, Tokenizer};

/// Beyond this a larger default cache would only keep older prefixes, at the user's expense.
const AMPLE_CACHE_BYTES: usize = 4 << 30;

/// Refuses what can be refused before the weights are there. `settings` is a `config.json`, or the
/// start of a GGUF file.
pub fn check_before_loading(settings: Option<&Path>, options: &Options) -> Result<()> {
    options.validate()?;
    let spec = settings.map(|path| preview(path, options.tokenizer.is_none())).transpose()?;
    spec.flatten().map_or(Ok(()), |spec| check_options_fit(&spec, options))
}

/// The work of every rank but the first: loads its share of the model, and computes what the
/// leader's [`Looper`](crate::Looper) sends until that shuts down.
pub fn serve_rank(model: &Path, options: &Options) -> Result<()> {
    let ranks = Ranks(options.communicator.clone());
    require!(!ranks.is_leader(), Request, "only ranks after the first can serve");
    let Loaded { mut model, .. } = load_together(model, options, &ranks)?;
    while let Some(batch) = ranks.receive()? {
        model.forward(&batch)?;
    }
    Ok(())
}

pub(super) fn load_engine(path: &Path, options: &Options) -> Result<(Engine, RequestChecker)> {
    let ranks = Ranks(options.communicator.clone());
    require!(ranks.is_leader(), Request, "only the first rank runs a looper");
    let Loaded { cpu, model, draft, tokenizer, info, pages } =
        load_together(path, options, &ranks)?;
    let limits = Limits {
        needs: model.layout().needs,
        pages,
        max_sequences: options.max_batch_size,
        max_step_tokens: options.max_num_tokens,
        reuse_prefixes: options.enable_prefix_caching,
    };
    let tokenizer = Arc::new(tokenizer.expect("the leader reads the tokenizer"));
    let checker = RequestChecker::new(info, tokenizer.clone());
    let speculator = options.enable_speculation.then(|| Speculator::new(draft));
    Ok((Engine::new(cpu, model, tokenizer, limits, speculator), checker))
}

struct Loaded {
    cpu: Arc<Cpu>,
    model: Model,
    /// Only the leading rank needs these two.
    draft: Option<DraftModel>,
    tokenizer: Option<Tokenizer>,
    info: ModelInfo,
    pages: usize,
}

/// Makes all ranks fail if one did, and settles on a page count that each can hold.
fn load_together(path: &Path, options: &Options, ranks: &Ranks) -> Result<Loaded> {
    let attempt = load_share(path, options, ranks);
    let pages = ranks.least(attempt.as_ref().map_or(0, |loaded| loaded.pages as u32))?;
    let mut loaded = attempt?;
    if pages == 0 {
        return Err(Error::PeerLoad);
    }
    let needs = loaded.model.layout().needs;
    loaded.pages = pages as usize;
    loaded.info.kv_pages = loaded.pages / (1 + needs.window_pages);
    loaded.info.kv_tokens = needs.tokens_in(loaded.pages);
    Ok(loaded)
}

fn load_share(path: &Path, options: &Options, ranks: &Ranks) -> Result<Loaded> {
    options.validate()?;
    let checkpoint = Checkpoint::open(path)?;
    check_options_fit(&checkpoint.spec, options)?;
    let ModelSpec { vocab_size, max_positions, head, .. } = checkpoint.spec;
    let max_seq_len = options.max_seq_len.unwrap_or(max_positions);
    check_weights_fit(&checkpoint, options.quantization, ranks.size())?;

    let source = options.tokenizer.as_deref().unwrap_or(path);
    let tokenizer =
        ranks.is_leader().then(|| matching_tokenizer(source, vocab_size)).transpose()?;
    let end_ids = tokenizer.as_ref().map(|t| checkpoint.end_ids(t)).unwrap_or_default();

    let cpu = Arc::new(Cpu { isa: host::isa()?, pool: host::start_pool(options.num_threads)? });
    // First, since it is quick to load or to refuse.
    let draft = options.draft_model.as_deref().zip(tokenizer.as_ref());
    let draft = draft
        .map(|(draft, tokenizer)| {
            DraftWeights::load(&cpu, draft, (&checkpoint.spec, tokenizer), options)
        })
        .transpose()?;
    let decoder = Decoder::load(&cpu, &checkpoint, options, max_seq_len, ranks);
    let decoder = decoder.map_err(|error| Error::in_file(path, error))?;
    let mut suppressed_ids = checkpoint.suppressed_ids.clone();
    suppressed_ids.retain(|&id| (id as usize) < vocab_size);
    // Its mapped files would count against the memory for the cache.
    drop(checkpoint);
    let layout = &decoder.layout;
    let pages = cache_pages(layout, options, max_seq_len)?;
    let cache_bytes = pages * layout.page_bytes();
    let draft = draft.map(|weights| weights.with_cache(&cpu, options, cache_bytes)).transpose()?;
    let info = ModelInfo {
        vocab_size,
        hidden_size: decoder.hidden_size,
        num_layers: decoder.num_layers(),
        max_seq_len,
        end_ids,
        suppressed_ids,
        num_labels: decoder.num_labels(),
        head: head.name(),
        weight_bytes: decoder.weight_bytes,
        // The ranks settle these two together.
        kv_pages: 0,
        kv_tokens: 0,
        kv_page_tokens: PAGE_TOKENS,
        kv_page_bytes: layout.page_bytes() * (1 + layout.needs.window_pages),
        state_bytes: layout.page_bytes() * layout.needs.state_pages,
        isa: cpu.isa.name(),
        num_threads: cpu.pool.threads(),
    };
    let model = Model::new(cpu.clone(), decoder, pages, ranks.clone())?;
    Ok(Loaded { cpu, model, draft, tokenizer, info, pages })
}

fn check_options_fit(spec: &ModelSpec, options: &Options) -> Result<()> {
    let (len, most) = (options.max_seq_len.unwrap_or(spec.max_positions), spec.stretched_positions);
    require!(len <= most, Request, "max_seq_len is {len}, but the model has {most} positions");
    if let Some(part) =
        spec.indivisible_part().filter(|_| Ranks(options.communicator.clone()).size() > 1)
    {
        fail!(Load, "{part} cannot be split over ranks; set tensor_parallel_size=1");
    }
    Ok(())
}

fn cache_pages(layout: &Layout, options: &Options, max_seq_len: usize) -> Result<usize> {
    const MAX_PAGES: usize = 1 << 24;
    let (page_bytes, least) = (layout.page_bytes(), layout.needs.pages_for(1));
    if page_bytes == 0 {
        // A rank with no attention heads sets no limit.
        return Ok(MAX_PAGES);
    }
    let available = available_memory();
    let Some(bytes) = options.kv_cache_bytes else {
        let one_context = layout.needs.pages_for(max_seq_len) * page_bytes;
        let bytes = (available / 4).min(AMPLE_CACHE_BYTES).max(one_context.min(available / 2));
        return Ok((bytes / page_bytes).min(MAX_PAGES).max(least));
    };
    require!(
        bytes >= least * page_bytes,
        Request,
        "kv_cache_bytes is {bytes}, but one page of {PAGE_TOKENS} tokens{} takes {}",
        if layout.needs.state_pages > 0 { " with its state" } else { "" },
        least * page_bytes
    );
    require!(
        bytes <= available,
        Request,
        "kv_cache_bytes is {bytes}, but only {available} bytes of memory are available"
    );
    Ok((bytes / page_bytes).min(MAX_PAGES))
}
