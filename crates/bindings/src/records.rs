//! The engine's steps and figures, as instances of the Python `classes` that it was given.

use cpu_looper::{Error, Finish, ModelInfo, Stats, Step, TokenScore};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyTuple};

/// Calls one of the `classes` with keywords.
macro_rules! record {
    ($classes:expr, $class:literal { $($name:ident: $value:expr),+ $(,)? }) => {{
        let py = $classes.py();
        let keywords = PyDict::new(py);
        $(keywords.set_item(intern!(py, stringify!($name)), $value)?;)+
        $classes.call_method(intern!(py, $class), (), Some(&keywords))
    }};
}

type Object<'py> = Bound<'py, PyAny>;

pub fn step<'py>(classes: &Object<'py>, step: Step, info: &ModelInfo) -> PyResult<Object<'py>> {
    let py = classes.py();
    let (finish_reason, stop_token, stop_text, error) = match &step.finish {
        None => (None, None, None, None),
        Some(Finish::End) => (Some("stop"), None, None, None),
        Some(Finish::StopToken(token)) => (Some("stop"), Some(*token), None, None),
        Some(Finish::StopString(text)) => (Some("stop"), None, Some(text.as_str()), None),
        Some(Finish::Length) => (Some("length"), None, None, None),
        Some(Finish::CacheFull) => (Some("length"), None, Some("kv_cache_full"), None),
        Some(Finish::Cancelled) => (Some("cancelled"), None, None, None),
        Some(Finish::Failed(cause)) => (Some("error"), None, None, Some(cause)),
    };
    let stop_reason = match stop_token {
        Some(token) => token.into_pyobject(py)?.into_any(),
        None => stop_text.into_pyobject(py)?,
    };
    let cached_tokens = step.prompt.as_ref().map(|prompt| prompt.cached_tokens);
    let prompt = step.prompt.unwrap_or_default();
    let each_by_token = |rows: Vec<_>| -> PyResult<Vec<_>> {
        rows.into_iter().map(|scores| by_token(classes, scores)).collect()
    };
    let width = info.num_labels.unwrap_or(info.vocab_size) as isize;
    let (state, states, size) =
        (step.hidden_state, prompt.hidden_states, info.hidden_size as isize);
    record!(classes, "GenerationStep" {
        request_id: step.request_id,
        index: step.index,
        token_id: step.token.map(|(token, _)| token),
        log_prob: step.token.map(|(_, logprob)| logprob),
        top_logprobs: step.top_logprobs.map(|scores| by_token(classes, scores)).transpose()?,
        thinking: step.text[..step.thinking].chars().count(),
        in_thinking: step.in_thinking,
        text: step.text,
        is_final: step.finish.is_some(),
        finish_reason: finish_reason,
        stop_reason: stop_reason,
        error: error.map(Error::to_string),
        error_kind: error.map(|e| if matches!(e, Error::Request(_)) { "request" } else { "engine" }),
        cached_tokens: cached_tokens,
        prompt_logprobs: prompt.logprobs.map(each_by_token).transpose()?,
        context_logits: prompt.logits.map(|all| array(py, &all, &[-1, width])).transpose()?,
        hidden_state: (!state.is_empty()).then(|| array(py, &state, &[-1, size])).transpose()?,
        prompt_hidden_states: (!states.is_empty())
            .then(|| array(py, &states.concat(), &[states.len() as isize, -1, size]))
            .transpose()?,
    })
}

pub fn stats<'py>(classes: &Object<'py>, stats: &Stats, info: &ModelInfo) -> PyResult<Object<'py>> {
    record!(classes, "EngineStats" {
        running: stats.running,
        waiting: stats.waiting,
        prefill_tokens: stats.prefill_tokens,
        cached_tokens: stats.cached_tokens,
        generated_tokens: stats.generated_tokens,
        drafted_tokens: stats.drafted_tokens,
        accepted_tokens: stats.accepted_tokens,
        preemptions: stats.preemptions,
        kv_pages_in_use: stats.kv_pages_in_use,
        kv_pages_total: info.kv_pages,
        isa: info.isa,
        num_threads: info.num_threads,
    })
}

pub fn model_info<'py>(classes: &Object<'py>, info: &ModelInfo) -> PyResult<Object<'py>> {
    record!(classes, "ModelInfo" {
        vocab_size: info.vocab_size,
        hidden_size: info.hidden_size,
        num_layers: info.num_layers,
        max_seq_len: info.max_seq_len,
        end_ids: &info.end_ids,
        suppressed_ids: PyTuple::new(classes.py(), &info.suppressed_ids)?,
        num_labels: info.num_labels,
        head: info.head,
        weight_bytes: info.weight_bytes,
        kv_page_tokens: info.kv_page_tokens,
        kv_page_bytes: info.kv_page_bytes,
        kv_tokens: info.kv_tokens,
        state_bytes: info.state_bytes,
    })
}

fn by_token<'py>(classes: &Object<'py>, scores: Vec<TokenScore>) -> PyResult<Bound<'py, PyDict>> {
    let py = classes.py();
    let (by_token, logprob) = (PyDict::new(py), classes.getattr(intern!(py, "Logprob"))?);
    for score in scores {
        by_token.set_item(score.token, logprob.call1((score.logprob, score.rank))?)?;
    }
    Ok(by_token)
}

fn array<'py>(py: Python<'py>, values: &[f32], shape: &[isize]) -> PyResult<Object<'py>> {
    let bytes = PyByteArray::new(py, bytemuck::cast_slice(values));
    let flat = py.import("numpy")?.call_method1("frombuffer", (bytes, "float32"))?;
    flat.call_method1("reshape", (shape,))
}
