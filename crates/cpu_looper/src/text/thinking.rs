//! Follows a sample through its thinking, byte by byte.

use serde::{Deserialize, Serialize};

/// How a model marks its thinking, which can only open a sample.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thinking {
    pub start: String,
    pub end: String,
    /// If the model writes messages, what ends the header that the thinking and the reply each have.
    pub header_end: Option<String>,
    /// Whether the prompt has left the thinking open.
    pub open: bool,
    /// Whether the markers stay in the text where they are special tokens, and those are skipped.
    pub keeps_markers: bool,
    /// Tokens that end the thinking for the model. The first that a grammar allows is used.
    pub closings: Vec<Vec<u32>>,
}

impl Thinking {
    /// Whether a special token is part of a marker.
    pub(crate) fn is_marker(&self, token: &[u8]) -> bool {
        let contains =
            |marker: &str| marker.as_bytes().windows(token.len()).any(|part| part == token);
        !token.is_empty() && (contains(&self.start) || contains(&self.end))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Nothing but white space so far, and perhaps part of the start marker.
    Undecided,
    /// In a message's header, which may turn out to be the start marker.
    Header,
    Thinking,
    /// The white space between the thinking and the reply.
    Gap,
    Reply,
    /// A message that calls a tool. Only its header names the tool, so that is part of the reply.
    Call,
}

/// In a header, this comes before the name of the tool that is called.
const RECIPIENT: &[u8] = b"to=";

pub(crate) struct ThinkingTracker {
    phase: Phase,
    /// The latest bytes, while they could be the start of the awaited marker.
    partial: Vec<u8>,
}

impl ThinkingTracker {
    pub fn new(thinking: &Thinking) -> Self {
        let phase = if thinking.open { Phase::Thinking } else { Phase::Undecided };
        Self { phase, partial: Vec::new() }
    }

    /// Whether the model is thinking, and is not just writing the end marker itself.
    pub fn can_be_closed(&self) -> bool {
        self.phase == Phase::Thinking && self.partial.len() < 2
    }

    /// Whether a sample that ended here would have no reply.
    pub fn in_thinking(&self, thinking: &Thinking) -> bool {
        let awaits_header = self.phase == Phase::Gap && thinking.header_end.is_some();
        awaits_header || matches!(self.phase, Phase::Thinking | Phase::Header)
    }

    /// Whether the latest bytes are, or may turn out to be, of a message that calls a tool.
    pub fn may_be_in_call(&self) -> bool {
        matches!(self.phase, Phase::Header | Phase::Call)
    }

    /// Takes the next token's bytes, and says how many of them come before the reply.
    pub fn push(&mut self, thinking: &Thinking, bytes: &[u8], is_special: bool) -> usize {
        let (start, end) = (thinking.start.as_bytes(), thinking.end.as_bytes());
        let mut before_reply = 0;
        if is_special && self.partial.is_empty() && !bytes.is_empty() && start.starts_with(bytes) {
            match self.phase {
                Phase::Undecided | Phase::Gap if thinking.header_end.is_some() => {
                    self.phase = Phase::Header
                }
                Phase::Undecided => before_reply = bytes.len(),
                _ => {}
            }
        }
        for (index, &byte) in bytes.iter().enumerate() {
            match self.phase {
                Phase::Undecided if self.partial.is_empty() && byte.is_ascii_whitespace() => {}
                Phase::Undecided => {
                    self.partial.push(byte);
                    if self.partial == start {
                        (self.phase, before_reply) = (Phase::Thinking, index + 1);
                        self.partial.clear();
                    } else if !start.starts_with(&self.partial) {
                        self.phase = Phase::Reply;
                        self.partial.clear();
                    }
                }
                Phase::Header => {
                    before_reply = index + 1;
                    self.partial.push(byte);
                    if thinking
                        .header_end
                        .as_ref()
                        .is_some_and(|end| self.partial.ends_with(end.as_bytes()))
                    {
                        self.phase = match &self.partial {
                            header if header == start => Phase::Thinking,
                            header if header.windows(3).any(|w| w == RECIPIENT) => Phase::Call,
                            _ => Phase::Reply,
                        };
                        self.partial.clear();
                    }
                }
                Phase::Thinking => {
                    before_reply = index + 1;
                    self.await_end(end, byte);
                }
                Phase::Gap if byte.is_ascii_whitespace() => before_reply = index + 1,
                Phase::Gap => self.phase = Phase::Reply,
                Phase::Reply | Phase::Call if thinking.header_end.is_none() => break,
                // Of a row of messages, only the last is the reply.
                Phase::Reply | Phase::Call => {
                    if self.await_end(end, byte) {
                        before_reply = index + 1;
                    }
                }
            }
        }
        before_reply
    }

    /// Whether `byte` completes the end marker.
    fn await_end(&mut self, end: &[u8], byte: u8) -> bool {
        self.partial.push(byte);
        while !end.starts_with(&self.partial) {
            self.partial.remove(0);
        }
        let has_ended = self.partial == end;
        if has_ended {
            self.phase = Phase::Gap;
            self.partial.clear();
        }
        has_ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_starts_at_one_place_however_the_bytes_are_cut() {
        for (open, text, reply) in [
            (false, " <think>a</thin<</think>\n\nb <think>c</think>", "b <think>c</think>"),
            (true, "a <think></think> b", "b"),
            (true, "never closed", ""),
            (false, "a <think>b</think>", "a <think>b</think>"),
        ] {
            let (start, end) = ("<think>".into(), "</think>".into());
            let thinking = Thinking { start, end, open, ..Thinking::default() };
            for size in 1..text.len() {
                let (mut tracker, mut reply_start) = (ThinkingTracker::new(&thinking), 0);
                for (index, piece) in text.as_bytes().chunks(size).enumerate() {
                    match tracker.push(&thinking, piece, false) {
                        0 => {}
                        before_reply => reply_start = index * size + before_reply,
                    }
                }
                assert_eq!(&text[reply_start..], reply);
            }
        }
    }

    #[test]
    fn headers_and_a_second_thought_come_before_the_reply() {
        let (start, end, header_end) = ("[think:".into(), "]".into(), Some(":".into()));
        let thinking = Thinking { start, end, header_end, ..Thinking::default() };
        let mut tracker = ThinkingTracker::new(&thinking);
        let tokens =
            ["[", "think", ":", "a", "]", "[", "think", ":", "b", "]", "[", "final", ":", "c"];
        let in_reply = |token: &&str| tracker.push(&thinking, token.as_bytes(), *token == "[") == 0;
        assert_eq!(tokens.into_iter().filter(in_reply).collect::<String>(), "c");
    }
}
