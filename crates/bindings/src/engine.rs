//! The engine class: a looper that minds the GIL, signals and `fork`.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cpu_looper::{Error, Looper};
use pyo3::prelude::*;

use crate::arguments;
use crate::errors::{EngineError, RequestError, detached, to_python};
use crate::records;
use crate::request::Request;
use crate::tokenizer::Tokenizer;

/// How often a wait returns to Python to see whether Ctrl-C was pressed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// A forked child inherits the engines' locks, perhaps held, but none of their threads.
#[pyfunction]
pub fn refuse_forked_child() -> PyResult<()> {
    static OWNER: OnceLock<u32> = OnceLock::new();
    if *OWNER.get_or_init(std::process::id) == std::process::id() {
        return Ok(());
    }
    Err(EngineError::new_err(
        "this process was forked after an engine had started, so it cannot run one; \
         use multiprocessing's \"spawn\" start method",
    ))
}

#[pyclass(frozen, module = "scaffold_cpu._native")]
pub struct Engine {
    /// Taken only on drop.
    looper: Option<Looper>,
    classes: Py<PyAny>,
}

impl Engine {
    fn looper(&self) -> PyResult<&Looper> {
        refuse_forked_child()?;
        self.looper.as_ref().ok_or_else(|| EngineError::new_err("the engine was dropped"))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        options: Bound<'_, PyAny>,
        classes: Py<PyAny>,
    ) -> PyResult<Self> {
        refuse_forked_child()?;
        let mut options = arguments::options(options)?;
        let raised = Arc::new(OnceLock::new());
        let by_signal = raised.clone();
        options.is_interrupted = Some(Arc::new(move || {
            let error = Python::try_attach(|py| py.check_signals().err()).flatten();
            error.map(|error| by_signal.set(error)).is_some()
        }));
        let looper = detached(py, Error::Load, || Looper::new(&path, &options));
        match raised.get() {
            Some(error) => Err(error.clone_ref(py)),
            None => Ok(Self { looper: Some(looper?), classes }),
        }
    }

    #[getter]
    fn tokenizer(&self) -> PyResult<Tokenizer> {
        Ok(Tokenizer(self.looper()?.tokenizer().clone()))
    }

    fn model_info<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        records::model_info(self.classes.bind(py), self.looper()?.info())
    }

    fn submit(&self, py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<()> {
        let (looper, mut checked) = (self.looper()?, Vec::new());
        // Many grammars take long to compile, and Ctrl-C must not have to wait for them all.
        while checked.len() < requests.len() {
            let start = Instant::now();
            detached(py, Error::Request, || {
                let in_time = |_: &_| start.elapsed() < SIGNAL_INTERVAL;
                for request in requests[checked.len()..].iter().take_while(in_time) {
                    checked.push(looper.check(request.get().submission.clone())?);
                }
                Ok(())
            })?;
            py.check_signals()?;
        }
        looper.queue(checked).map(drop).map_err(to_python)
    }

    /// This engine computes every request without waiting to be asked.
    fn want(&self, _request_id: u64, _steps: f64) {}

    fn pull_tokens<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (looper, start) = (self.looper()?, Instant::now());
        let timeout = match timeout.unwrap_or(f64::INFINITY) {
            seconds if seconds >= 0.0 => {
                Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
            }
            seconds => return Err(RequestError::new_err(format!("timeout cannot be {seconds}"))),
        };
        loop {
            let wait = timeout.saturating_sub(start.elapsed()).min(SIGNAL_INTERVAL);
            let pulled = detached(py, Error::Engine, || looper.pull_tokens(Some(wait)))?;
            if !pulled.is_empty() || start.elapsed() >= timeout {
                return pulled
                    .into_iter()
                    .map(|step| records::step(self.classes.bind(py), step, looper.info()))
                    .collect();
            }
            py.check_signals()?;
        }
    }

    fn cancel(&self, request_id: u64) -> PyResult<()> {
        self.looper()?.cancel(request_id);
        Ok(())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let looper = self.looper()?;
        records::stats(self.classes.bind(py), &looper.stats().map_err(to_python)?, looper.info())
    }

    fn shutdown(&self, py: Python<'_>) {
        if let Ok(looper) = self.looper() {
            py.detach(|| looper.shutdown());
        }
    }

    #[cfg(feature = "faults")]
    fn inject_panic(&self) -> PyResult<()> {
        self.looper()?.inject_panic();
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let looper = self.looper.take();
        if refuse_forked_child().is_err() {
            // Its threads do not exist here, so waiting for them would never end.
            std::mem::forget(looper);
        } else {
            // The wait lasts up to a step, and with several ranks that step needs the GIL.
            Python::try_attach(|py| py.detach(|| drop(looper)));
        }
    }
}

#[pyfunction]
pub fn serve_rank(py: Python<'_>, path: PathBuf, options: Bound<'_, PyAny>) -> PyResult<()> {
    refuse_forked_child()?;
    let options = arguments::options(options)?;
    detached(py, Error::Engine, || cpu_looper::serve_rank(&path, &options))
}
