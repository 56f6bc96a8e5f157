//! The one form of a request in Python: checked, immutable, and known by its id from the start.

use cpu_looper::{SamplingParams, Submission};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Field, set_sampling_fields};
use crate::errors::{RequestError, to_python};

#[pyclass(frozen, module = "scaffold_cpu._native")]
pub struct Request {
    pub submission: Submission,
    #[pyo3(get)]
    on_demand: bool,
}

#[pymethods]
impl Request {
    #[new]
    #[pyo3(signature = (prompt, *, on_demand = false, **fields))]
    fn new(
        prompt: Bound<'_, PyAny>,
        on_demand: bool,
        fields: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let prompt = Field::new("the prompt", prompt).token_ids()?;
        let submission = changed(Submission::new(prompt, SamplingParams::default()), fields)?;
        Ok(Self { submission, on_demand })
    }

    #[pyo3(signature = (**fields))]
    fn replace(&self, fields: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let Submission { prompt, params, hidden_layers, .. } = self.submission.clone();
        let mut copy = Submission::new(prompt, params);
        copy.hidden_layers = hidden_layers;
        Ok(Self { submission: changed(copy, fields)?, on_demand: false })
    }

    #[getter]
    fn id(&self) -> u64 {
        self.submission.id()
    }

    #[getter]
    fn prompt(&self) -> &[u32] {
        &self.submission.prompt
    }

    #[getter]
    fn prompt_tokens(&self) -> usize {
        self.submission.prompt.len()
    }

    #[getter]
    fn n(&self) -> usize {
        self.submission.params.n
    }

    #[getter]
    fn seed(&self) -> Option<u64> {
        self.submission.params.seed
    }

    #[getter]
    fn max_tokens(&self) -> Option<usize> {
        self.submission.params.max_tokens
    }

    #[getter]
    fn min_tokens(&self) -> usize {
        self.submission.params.min_tokens
    }

    #[getter]
    fn hidden_layers(&self) -> &[usize] {
        &self.submission.hidden_layers
    }

    #[getter]
    fn logits_from(&self) -> Option<isize> {
        self.submission.params.logits_from
    }

    #[getter]
    fn scores_prompt(&self) -> bool {
        self.submission.params.scores_prompt()
    }

    #[getter]
    fn is_greedy(&self) -> bool {
        self.submission.params.is_greedy()
    }

    #[getter]
    fn begins_in_thinking(&self) -> bool {
        self.submission.params.thinking.as_ref().is_some_and(|thinking| thinking.open)
    }

    fn content(&self) -> PyResult<Vec<u8>> {
        postcard::to_stdvec(&(&self.submission.prompt, &self.submission.params)).map_err(unsendable)
    }

    fn to_bytes(&self) -> PyResult<Vec<u8>> {
        postcard::to_stdvec(&self.submission).map_err(unsendable)
    }

    #[staticmethod]
    fn from_bytes(bytes: &[u8]) -> PyResult<Self> {
        Ok(Self { submission: postcard::from_bytes(bytes).map_err(unsendable)?, on_demand: false })
    }
}

fn changed(mut submission: Submission, fields: Option<&Bound<'_, PyDict>>) -> PyResult<Submission> {
    set_sampling_fields(&mut submission, fields)?;
    submission.params.check_ranges().map_err(to_python)?;
    Ok(submission)
}

fn unsendable(cause: postcard::Error) -> PyErr {
    RequestError::new_err(format!("the request cannot pass as bytes: {cause}"))
}
