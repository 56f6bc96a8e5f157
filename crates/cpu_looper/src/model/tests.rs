//! The decoder against its reference, and against itself on other threads and steps.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cpu_kernels::{Cpu, Isa, PAGE_TOKENS, Pool};

use super::reference::Reference;
use super::{Decoder, Model};
use crate::checkpoint::{Checkpoint, FAMILIES};
use crate::host::Ranks;
use crate::scheduler::{Limits, Scheduler};
use crate::{Options, Quantization, Result};

/// Past two pages, and past every window.
const TOKENS: usize = 75;
/// As a share of the largest logit. Only the order of f32 sums differs.
const TOLERANCE: f32 = 1e-4;

fn goldens(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/goldens").join(folder)
}

fn family_checkpoints() -> Vec<PathBuf> {
    let entries = fs::read_dir(goldens("families")).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.join("config.json").exists()).collect()
}

fn prompt(checkpoint: &Checkpoint) -> Vec<u32> {
    (0..TOKENS).map(|index| ((index * index * 7 + 3) % checkpoint.spec.vocab_size) as u32).collect()
}

/// The logits of the prompt from position `first` on, computed `step` tokens at a time.
fn logits(
    checkpoint: &Checkpoint,
    cpu: &Arc<Cpu>,
    quantization: Quantization,
    (first, step): (usize, usize),
) -> Result<Vec<f32>> {
    let (options, ranks) = (Options { quantization, ..Options::default() }, Ranks(None));
    let decoder = Decoder::load(cpu, checkpoint, &options, checkpoint.spec.max_positions, &ranks)?;
    let needs = decoder.layout.needs;
    let pages = (1 + needs.window_pages) * TOKENS.div_ceil(PAGE_TOKENS) + needs.state_pages;
    let mut model = Model::new(cpu.clone(), decoder, pages, ranks)?;
    let limits =
        Limits { needs, pages, max_sequences: 1, max_step_tokens: step, reuse_prefixes: true };
    let mut scheduler = Scheduler::new(limits);
    scheduler.add((0, 0), prompt(checkpoint), first, None);
    let (mut all, mut end) = (Vec::new(), 0);
    while end < TOKENS {
        let batch = scheduler.schedule();
        let hidden = model.forward(&batch)?;
        scheduler.commit(&batch);
        end = batch.chunks[0].end();
        if first < end {
            model
                .logits(&hidden)?
                .lend(|rows| all.extend(rows.iter().flat_map(|row| row.values)))?;
        }
    }
    Ok(all)
}

fn cpu(isa: Isa, threads: usize) -> Arc<Cpu> {
    Arc::new(Cpu { isa, pool: Pool::new(threads).unwrap() })
}

fn assert_matches_reference(path: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(path)?;
    let reference = Reference(&checkpoint).forward(&prompt(&checkpoint))?;
    // The second has a step with no outputs, one with some and one with all.
    for (first, step) in [(0, TOKENS), (40, 29)] {
        let expected =
            reference.narrow(0, first, TOKENS - first)?.flatten_all()?.to_vec1::<f32>()?;
        let bound = TOLERANCE * expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
        for isa in Isa::available() {
            let actual = logits(&checkpoint, &cpu(isa, 2), Quantization::None, (first, step))?;
            assert_eq!(actual.len(), expected.len());
            for (actual, expected) in actual.iter().zip(&expected) {
                let is_close = (actual - expected).abs() < bound;
                assert!(is_close, "{path:?} on {}: {actual}, not {expected}", isa.name());
            }
        }
    }
    Ok(checkpoint)
}

#[test]
fn every_family_matches_the_reference() -> Result<()> {
    let mut covered = BTreeSet::new();
    for path in family_checkpoints() {
        covered.insert(assert_matches_reference(&path)?.spec.family.model_type);
    }
    assert_eq!(covered, FAMILIES.map(|family| family.model_type).into());
    Ok(())
}

#[test]
fn gguf_layouts_and_scaled_ropes_match_the_reference() -> Result<()> {
    for name in [
        "llama_rope_llama3",
        "gemma3_scaled",
        "phi3_longrope_partial",
        "gpt2",
        "Q4_K",
        "granite_shared_expert",
        "qwen3_moe",
        "lfm2_moe",
        "qwen3_5",
        "gemma4_experts",
        "gpt_oss_mxfp4",
    ] {
        assert_matches_reference(&goldens("gguf").join(format!("{name}.gguf")))?;
    }
    Ok(())
}

#[test]
fn many_more_threads_than_jobs_give_the_same_bits() -> Result<()> {
    let isa = Isa::available()[0];
    let (alone, crowd) = (cpu(isa, 1), cpu(isa, 48));
    for family in [
        "llama_odd_sizes",
        "gemma3",
        "gpt2",
        "granite_shared_expert",
        "qwen3_moe_dense_layers",
        "lfm2",
        "qwen3_5_moe",
        "gemma4",
        "gpt_oss",
    ] {
        let checkpoint = Checkpoint::open(&goldens("families").join(family))?;
        for quantization in
            [Quantization::Q8, Quantization::Q5, Quantization::Q4, Quantization::None]
        {
            let expected = logits(&checkpoint, &alone, quantization, (0, TOKENS))?;
            for step in [1, 29] {
                let actual = logits(&checkpoint, &crowd, quantization, (0, step))?;
                assert!(actual == expected, "{family} at {quantization:?}, in steps of {step}");
            }
        }
    }
    Ok(())
}
