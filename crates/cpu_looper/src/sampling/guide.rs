//! Guided decoding: only tokens that keep the output within a grammar.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use super::grammar::{Grammar, failure};
use super::scout::Scout;
use crate::{Error, Result, Tokenizer};

// The whole batch waits for each mask, which usually takes under a millisecond. A grammar that is
// this slow this often in a row fails, instead of holding up everyone else.
const SLOW_MASK: Duration = Duration::from_millis(250);
const MAX_SLOW_MASKS: usize = 4;
/// Few, since a compiled grammar can take megabytes.
const KEPT_GUIDES: usize = 8;
// llguidance recurses through each reference or rule that another names, and an overflow would
// kill the process. A level takes a few bytes to write, so a stack that grows with the grammar's
// size holds any depth. Only the part that is used takes memory.
const BASE_STACK_BYTES: usize = 2 << 20;
const STACK_BYTES_PER_GRAMMAR_BYTE: usize = 2 << 10;
/// The caller's own stack holds a grammar this short, which saves starting a thread.
const SHALLOW_GRAMMAR_BYTES: usize = 128;
const COMPILE_TIME: Duration = Duration::from_secs(10);
const MAX_OVERDUE: usize = 2;

/// Compiles grammars for one vocabulary, while the caller waits, so that the looper never waits.
pub(crate) struct GuideCompiler {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    /// Built on first use: it takes a moment, and most engines never need it.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    /// The latest first.
    recent: Mutex<VecDeque<(Grammar, Arc<Guide>)>>,
    /// llguidance cannot be interrupted, so a compilation that is given up runs on.
    overdue: Mutex<Vec<JoinHandle<()>>>,
}

impl GuideCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, vocab_size: usize) -> Self {
        Self {
            tokenizer,
            vocab_size,
            factory: OnceLock::new(),
            recent: Mutex::default(),
            overdue: Mutex::default(),
        }
    }

    /// Requests with the same grammar share one guide, which their samples fork.
    pub fn compile(&self, grammar: &Grammar) -> Result<Arc<Guide>> {
        let recent = || self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, guide)) = recent().iter().find(|(known, _)| known == grammar) {
            return Ok(guide.clone());
        }
        // Without the lock, so that a slow grammar holds up no other.
        let guide =
            Arc::new(self.compile_anew(grammar).map_err(|cause| Error::Request(failure(cause)))?);
        let mut recent = recent();
        recent.truncate(KEPT_GUIDES - 1);
        recent.push_front((grammar.clone(), guide.clone()));
        Ok(guide)
    }

    fn compile_anew(&self, grammar: &Grammar) -> Result<Guide, String> {
        let size = grammar.checked_size()?;
        let factory = self.factory.get_or_init(|| self.new_factory().map(Arc::new)).clone()?;
        let grammar = grammar.clone();
        let compile = move || {
            let mut matcher = Matcher::new(factory.create_parser(grammar.translate()?));
            // Some faults show only when the first mask is computed.
            matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
            Ok(Guide { matcher, scout: None, slow_masks: 0 })
        };
        if size <= SHALLOW_GRAMMAR_BYTES {
            return compile();
        }
        let mut overdue = self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        overdue.retain(|thread| !thread.is_finished());
        if overdue.len() >= MAX_OVERDUE {
            return Err("earlier guides are still compiling past their time; try again".into());
        }
        drop(overdue);
        let (sender, receiver) = mpsc::channel();
        let stack = BASE_STACK_BYTES + size * STACK_BYTES_PER_GRAMMAR_BYTE;
        let builder = thread::Builder::new().name("scaffold-guide".into()).stack_size(stack);
        let thread = builder
            .spawn(move || drop(sender.send(compile())))
            .map_err(|error| format!("no memory to compile it in: {error}"))?;
        match receiver.recv_timeout(COMPILE_TIME) {
            Ok(outcome) => outcome,
            Err(RecvTimeoutError::Disconnected) => Err("compiling it failed".into()),
            Err(RecvTimeoutError::Timeout) => {
                self.overdue.lock().unwrap_or_else(PoisonError::into_inner).push(thread);
                Err(format!("compiling it takes over {} seconds", COMPILE_TIME.as_secs()))
            }
        }
    }

    fn new_factory(&self) -> Result<ParserFactory, String> {
        let word = |token: u32| {
            let marker = self.tokenizer.is_special(token).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(self.tokenizer.token_bytes(token).iter().copied()).collect()
        };
        // End tokens differ by request, so the parser gets one of its own that no model emits.
        let end = self.vocab_size as u32;
        let words: Vec<Vec<u8>> = (0..end).map(word).chain([b"\xff<end>".to_vec()]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let vocabulary: TokEnv = Arc::new(Vocabulary(trie));
        let mut factory =
            ParserFactory::new_simple(&vocabulary).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// So the parser never forces one way of spelling a text, and the model picks its own.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// How far one sample has come through its grammar.
pub(crate) struct Guide {
    matcher: Matcher,
    /// Made when guesses are first wanted.
    scout: Option<Scout>,
    /// How many masks in a row were slow.
    slow_masks: usize,
}

impl Guide {
    /// A copy that shares no lock with this one, since samples run on several threads.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), scout: None, slow_masks: 0 }
    }

    /// Which of `vocab_size` tokens the grammar allows next. `endings` only if the output is valid already.
    pub(super) fn allowed(
        &mut self,
        vocab_size: usize,
        endings: &[u32],
    ) -> Result<SimpleVob, String> {
        let start = Instant::now();
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
        self.slow_masks = if start.elapsed() > SLOW_MASK { self.slow_masks + 1 } else { 0 };
        if self.slow_masks > MAX_SLOW_MASKS {
            return Err(failure("the grammar is too slow to follow; it is probably ambiguous"));
        }
        let may_end = allowed.is_allowed(vocab_size as u32);
        endings.iter().for_each(|&token| allowed.set(token as usize, may_end));
        Ok(allowed)
    }

    pub(super) fn accept(&mut self, token: u32) -> Result<(), String> {
        self.scout.iter_mut().for_each(|scout| scout.follow(token));
        self.matcher.consume_token(token).map_err(failure)
    }

    pub(super) fn forced_tokens(&mut self) -> Vec<u32> {
        self.scout.get_or_insert_with(|| Scout::new(&self.matcher)).forced_tokens()
    }

    pub(super) fn allows(&mut self, tokens: &[u32]) -> bool {
        self.matcher.validate_tokens(tokens).is_ok_and(|valid| valid == tokens.len())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }
}
