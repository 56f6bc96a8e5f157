//! `scaffold_cpu._native`. `python/scaffold_cpu/_native.pyi` documents it.

mod arguments;
mod communicator;
mod engine;
mod errors;
mod files;
mod grammar;
mod records;
mod request;
mod tokenizer;

use pyo3::prelude::*;

/// Windows' heap gives each large buffer back at once, so every step would fault its own in anew.
#[cfg(windows)]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use crate::engine::{Engine, refuse_forked_child, serve_rank};
    #[pymodule_export]
    use crate::errors::{EngineError, ModelLoadError, PeerLoadError, PromptTooLong, RequestError};
    #[pymodule_export]
    use crate::files::{check_before_loading, gguf_parts, read_settings_text, shard_files};
    #[pymodule_export]
    use crate::grammar::{compact_json_schema, lark_literal};
    #[pymodule_export]
    use crate::request::Request;
    #[pymodule_export]
    use crate::tokenizer::Tokenizer;

    #[pymodule_export]
    const MAX_UNFINISHED_SAMPLES: usize = cpu_looper::MAX_UNFINISHED_SAMPLES;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        errors::add_codes(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }

    #[pyfunction]
    fn machine_info() -> PyResult<(&'static str, usize)> {
        Ok((cpu_looper::isa_name().map_err(errors::to_python)?, cpu_looper::default_threads()))
    }
}
