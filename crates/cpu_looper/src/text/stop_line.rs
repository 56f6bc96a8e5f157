//! Ends a sample at a line that matches a pattern, which no stop string could describe.

use fancy_regex::Regex;

use crate::{Error, Result};

pub(crate) struct StopLine(Regex);

impl StopLine {
    pub fn new(pattern: &str) -> Result<Self> {
        Regex::new(pattern).map(Self).map_err(refusal)
    }

    /// Where in `bytes` a matching line ends, if one does. `line` holds the unfinished one.
    pub fn find_end(
        &self,
        line: &mut Vec<u8>,
        bytes: &[u8],
        may_stop: bool,
    ) -> Result<Option<usize>> {
        for (index, &byte) in bytes.iter().enumerate() {
            if byte != b'\n' {
                line.push(byte);
            } else if may_stop
                && self.0.is_match(&String::from_utf8_lossy(line)).map_err(refusal)?
            {
                return Ok(Some(index));
            } else {
                line.clear();
            }
        }
        Ok(None)
    }
}

fn refusal(cause: fancy_regex::Error) -> Error {
    Error::Request(format!("stop_line: {cause}"))
}
