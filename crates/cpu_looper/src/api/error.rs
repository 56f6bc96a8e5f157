//! The ways in which a call fails.

use std::fmt::Display;
use std::path::Path;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A request or option was refused, and nothing else is affected. It names the field.
    #[error("{0}")]
    Request(String),
    /// A request was refused because its prompt does not fit the context or the KV cache.
    #[error("{0}")]
    PromptTooLong(String),
    /// A model could not be loaded. It names the file or setting.
    #[error("{0}")]
    Load(String),
    /// This rank loaded its share, but another did not. The cause is in that rank's error.
    #[error("another rank could not load the model")]
    PeerLoad,
    /// The engine failed. If a call returns this, it has stopped for good.
    #[error("{0}")]
    Engine(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::Load(format!("{}: {cause}", path.display()))
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Engine(error.to_string())
    }
}

/// Returns `Error::$kind` with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::$kind(format!($($message)+)))
    };
}
pub(crate) use fail;

/// [`fail`]s unless `$holds`.
macro_rules! require {
    ($holds:expr, $kind:ident, $($message:tt)+) => {
        match $holds {
            true => {}
            false => $crate::api::fail!($kind, $($message)+),
        }
    };
}
pub(crate) use require;

/// The text of a caught panic.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
