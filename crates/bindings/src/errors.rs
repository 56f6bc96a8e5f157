//! The engine's errors, and its panics, as Python exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cpu_looper::{Error, panic_message};
use pyo3::create_exception;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

create_exception!(scaffold_cpu, RequestError, PyValueError, "A request or option was refused.");
create_exception!(scaffold_cpu._native, PromptTooLong, RequestError, "A prompt does not fit.");
create_exception!(scaffold_cpu, ModelLoadError, PyRuntimeError, "A model could not be loaded.");
create_exception!(
    scaffold_cpu._native,
    PeerLoadError,
    ModelLoadError,
    "Another rank could not load the model."
);
create_exception!(scaffold_cpu, EngineError, PyRuntimeError, "The engine failed or has stopped.");

/// An error's `code` says what kind it is, by OpenAI's name for that.
pub fn add_codes(py: Python<'_>) -> PyResult<()> {
    py.get_type::<RequestError>().setattr("code", py.None())?;
    py.get_type::<PromptTooLong>().setattr("code", "context_length_exceeded")
}

pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Request(message) => RequestError::new_err(message),
        Error::PromptTooLong(message) => PromptTooLong::new_err(message),
        Error::Load(message) => ModelLoadError::new_err(message),
        Error::PeerLoad => PeerLoadError::new_err(error.to_string()),
        Error::Engine(message) => EngineError::new_err(message),
    }
}

/// Runs `work` with the GIL released. A panic in it, which libraries raise on odd input, becomes
/// an error of the given `kind`.
pub fn detached<T: Send>(
    py: Python<'_>,
    kind: fn(String) -> Error,
    work: impl FnOnce() -> cpu_looper::Result<T> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            Err(kind(format!("internal error: {}", panic_message(&*panic))))
        })
    });
    outcome.map_err(to_python)
}
