//! Collective operations through a Python object, so that the wheel never links MPI.
//! This is the one case in which the looper takes the GIL.

use cpu_looper::{Communicator, Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

pub struct PythonCommunicator {
    object: Py<PyAny>,
    rank: usize,
    size: usize,
}

impl PythonCommunicator {
    pub fn new(object: Bound<'_, PyAny>) -> PyResult<Self> {
        let (rank, size) = (object.getattr("rank")?.extract()?, object.getattr("size")?.extract()?);
        Ok(Self { object: object.unbind(), rank, size })
    }

    fn call(&self, method: &str, data: &[u8]) -> Result<Vec<u8>> {
        let outcome = Python::try_attach(|py| {
            let reply = self.object.bind(py).call_method1(method, (PyBytes::new(py, data),));
            let bytes = reply.and_then(|reply| Ok(reply.cast_into::<PyByteArray>()?.to_vec()));
            bytes.map_err(|error| error.to_string())
        });
        let outcome = outcome.unwrap_or_else(|| Err("Python is exiting".into()));
        outcome.map_err(|cause| Error::Engine(format!("the ranks lost touch: {cause}")))
    }
}

impl Communicator for PythonCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn broadcast(&self, message: &[u8]) -> Result<Vec<u8>> {
        self.call("broadcast", message)
    }

    fn all_gather(&self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.call("all_gather", bytemuck::cast_slice(values))?))
    }
}
