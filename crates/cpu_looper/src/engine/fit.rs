//! Whether a model fits its tokenizer, its draft model and this machine's memory.

use std::path::Path;

use crate::api::{fail, require};
use crate::checkpoint::{Checkpoint, read_tokenizer};
use crate::host::memory_for_weights;
use crate::{Error, Quantization, Result, Tokenizer};

/// Left over for activations, the tokenizer and the caller.
const WORKING_BYTES: usize = 128 << 20;
/// Some real tokenizers have a few added tokens that their models, or their relatives, lack.
const SPARE_TOKENS: usize = 64;

pub(super) fn matching_tokenizer(path: &Path, vocab_size: usize) -> Result<Tokenizer> {
    let tokenizer = read_tokenizer(path)?;
    let size = tokenizer.vocab_size();
    if size > vocab_size + SPARE_TOKENS {
        let cause = format!(
            "the tokenizer has {size} tokens and the model {vocab_size}, so they do not belong together"
        );
        return Err(Error::in_file(path, cause));
    }
    Ok(tokenizer)
}

/// Loading a model that does not fit ends with the process killed, so it is refused first.
pub(super) fn check_weights_fit(
    checkpoint: &Checkpoint,
    quantization: Quantization,
    ranks: usize,
) -> Result<()> {
    let needs = |quantization| checkpoint.packed_bytes(quantization) / ranks + WORKING_BYTES;
    // What is needed rounds up and what is there rounds down, so that the two never read alike.
    let gigabytes = |bytes: usize| format!("{:.2} GB", bytes.div_ceil(10_000_000) as f64 / 100.0);
    let (needed, smallest, available) =
        (needs(quantization), needs(Quantization::Q4), memory_for_weights());
    let hint = match smallest < needed && smallest <= available {
        true => format!(r#"with quantization="q4" it needs {}"#, gigabytes(smallest)),
        false => r#"free some memory, or try a smaller model with quantization="q4""#.into(),
    };
    let (needed_text, available_text) =
        (gigabytes(needed), gigabytes(available - available % 10_000_000));
    require!(
        needed <= available,
        Load,
        "the model needs {needed_text} of memory, but {available_text} is available; {hint}"
    );
    Ok(())
}

/// Relatives may name a few control tokens differently, which costs only those guesses.
pub(super) fn check_same_vocabulary(draft: &Tokenizer, main: &Tokenizer) -> Result<()> {
    let sizes = [draft, main].map(Tokenizer::vocab_size);
    let is_control = |id| draft.is_special(id) || main.is_special(id);
    let differs = |&id: &u32| draft.token_bytes(id) != main.token_bytes(id) && !is_control(id);
    let cause = match (0..sizes[0].min(sizes[1]) as u32).find(differs) {
        _ if sizes[0].abs_diff(sizes[1]) > SPARE_TOKENS => {
            format!("it has {} tokens and the model {}", sizes[0], sizes[1])
        }
        Some(id) => {
            let [own, other] = [draft, main].map(|t| String::from_utf8_lossy(t.token_bytes(id)));
            format!("its token {id} is {own:?} and the model's {other:?}")
        }
        None => return Ok(()),
    };
    fail!(
        Load,
        "its vocabulary is not the model's: {cause}; take a smaller model of the same family"
    )
}
