//! The background thread, and the handle through which callers reach it.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::Engine;
use super::load::load_engine;
use super::request::{Request, RequestChecker, Submission};
use crate::api::SampleId;
use crate::api::{panic_message, require};
use crate::{Error, Finish, ModelInfo, Options, Result, Stats, Step, Tokenizer};

/// The most samples that may be running or waiting. Past it, [`Looper::submit`] refuses.
pub const MAX_UNFINISHED_SAMPLES: usize = 1 << 16;

/// A loaded model and the thread that runs it. Any number of threads may share one.
///
/// Every sample of an accepted request gets exactly one step with a `finish`, even if the engine
/// is shut down or dies.
pub struct Looper {
    checker: RequestChecker,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

enum Command {
    Submit(Arc<Request>),
    Cancel(u64),
    Shutdown,
    #[cfg(feature = "faults")]
    Panic,
}

#[derive(Default)]
struct Shared {
    mailbox: Mutex<Mailbox>,
    has_commands: Condvar,
    has_steps: Condvar,
}

#[derive(Default)]
struct Mailbox {
    commands: Vec<Command>,
    steps: Vec<Step>,
    /// Kept outside the engine, so that it can be trusted after a panic.
    unfinished: BTreeSet<SampleId>,
    stats: Stats,
    stopped: Option<Error>,
}

impl Looper {
    /// Loads the model in a folder or GGUF file.
    pub fn new(model: &Path, options: &Options) -> Result<Self> {
        let (engine, checker) = load_engine(model, options)?;
        let shared = Arc::new(Shared::default());
        let for_thread = shared.clone();
        let builder = thread::Builder::new().name("scaffold-looper".into());
        let thread = builder.spawn(move || for_thread.run(engine));
        let thread =
            thread.map_err(|error| Error::Load(format!("cannot start a thread: {error}")))?;
        Ok(Self { checker, shared, thread: Mutex::new(Some(thread)) })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.checker.info
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.checker.tokenizer
    }

    /// Queues all of these or none, and returns their request ids.
    pub fn submit(&self, submissions: Vec<impl Into<Submission>>) -> Result<Vec<u64>> {
        let checked = submissions.into_iter().map(|submission| self.check(submission.into()));
        self.queue(checked.collect::<Result<_>>()?)
    }

    /// The first half of [`Self::submit`], which is slow if there is a grammar to compile.
    pub fn check(&self, submission: Submission) -> Result<Request> {
        self.checker.accept(submission)
    }

    /// The second half, for requests that this same looper has checked.
    pub fn queue(&self, requests: Vec<Request>) -> Result<Vec<u64>> {
        let ids: Vec<u64> = requests.iter().map(|request| request.id).collect();
        let samples: BTreeSet<SampleId> = (requests.iter())
            .flat_map(|request| (0..request.params.n).map(|index| (request.id, index)))
            .take(MAX_UNFINISHED_SAMPLES + 1)
            .collect();
        let mut mailbox = self.shared.open_mailbox()?;
        require!(
            mailbox.unfinished.len() + samples.len() <= MAX_UNFINISHED_SAMPLES,
            Request,
            "the queue is full: at most {MAX_UNFINISHED_SAMPLES} samples may be unfinished"
        );
        let are_new = samples.len()
            == requests.iter().map(|request| request.params.n).sum::<usize>()
            && mailbox.unfinished.is_disjoint(&samples);
        require!(are_new, Request, "a request was submitted again before it had finished");
        mailbox.unfinished.extend(samples);
        mailbox.commands.extend(requests.into_iter().map(Arc::new).map(Command::Submit));
        self.shared.has_commands.notify_one();
        Ok(ids)
    }

    /// Waits for steps and takes them all. It returns none only if `timeout` passes.
    pub fn pull_tokens(&self, timeout: Option<Duration>) -> Result<Vec<Step>> {
        let is_quiet =
            |mailbox: &mut Mailbox| mailbox.steps.is_empty() && mailbox.stopped.is_none();
        let timeout = timeout.unwrap_or(Duration::MAX);
        let woken =
            self.shared.has_steps.wait_timeout_while(self.shared.mailbox(), timeout, is_quiet);
        let (mut mailbox, _) = woken.unwrap_or_else(PoisonError::into_inner);
        match &mailbox.stopped {
            Some(error) if mailbox.steps.is_empty() => Err(error.clone()),
            _ => Ok(std::mem::take(&mut mailbox.steps)),
        }
    }

    /// Ends a request after the current step. A finished or unknown one is left alone.
    pub fn cancel(&self, request_id: u64) {
        self.shared.send(Command::Cancel(request_id));
    }

    /// At least as new as the last step pulled.
    pub fn stats(&self) -> Result<Stats> {
        let mailbox = self.shared.open_mailbox()?;
        Ok(Stats { waiting: mailbox.unfinished.len() - mailbox.stats.running, ..mailbox.stats })
    }

    /// Fails what is unfinished, frees the model and waits for the thread. Dropping does the same.
    pub fn shutdown(&self) {
        self.shared.send(Command::Shutdown);
        if let Some(thread) = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = thread.join();
        }
    }

    /// Kills the thread, so that tests can see what its callers are told.
    #[cfg(feature = "faults")]
    pub fn inject_panic(&self) {
        self.shared.send(Command::Panic);
    }
}

impl Drop for Looper {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl Shared {
    fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_mailbox(&self) -> Result<MutexGuard<'_, Mailbox>> {
        let mailbox = self.mailbox();
        mailbox.stopped.clone().map_or(Ok(mailbox), Err)
    }

    fn send(&self, command: Command) {
        if let Ok(mut mailbox) = self.open_mailbox() {
            mailbox.commands.push(command);
            self.has_commands.notify_one();
        }
    }

    /// The life of the thread. However it ends, every caller hears of it.
    fn run(&self, engine: Engine) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.serve(engine))) {
            Ok(Ok(())) => "the engine was shut down".to_string(),
            Ok(Err(error)) => format!("the engine died: {error}"),
            Err(panic) => format!("the engine died of a panic: {}", panic_message(&*panic)),
        };
        let cause = Error::Engine(cause);
        let mut mailbox = self.mailbox();
        for id in std::mem::take(&mut mailbox.unfinished) {
            mailbox
                .steps
                .push(Step { finish: Some(Finish::Failed(cause.clone())), ..Step::of(id) });
        }
        mailbox.commands.clear();
        mailbox.stopped = Some(cause);
        self.has_steps.notify_all();
    }

    fn serve(&self, mut engine: Engine) -> Result<()> {
        engine.cpu.pool.prepare_caller();
        loop {
            for command in self.take_commands(engine.is_idle()) {
                match command {
                    Command::Submit(request) => engine.add(request),
                    Command::Cancel(id) => engine.end_request(id, &Finish::Cancelled),
                    Command::Shutdown => {
                        self.publish(&mut engine);
                        return engine.close();
                    }
                    #[cfg(feature = "faults")]
                    Command::Panic => panic!("an injected panic"),
                }
            }
            // Whoever cancelled need not wait out another step to hear so.
            self.publish(&mut engine);
            if !engine.is_idle() {
                engine.step()?;
                self.publish(&mut engine);
            }
        }
    }

    fn take_commands(&self, block: bool) -> Vec<Command> {
        let woken =
            self.has_commands.wait_while(self.mailbox(), |m| block && m.commands.is_empty());
        std::mem::take(&mut woken.unwrap_or_else(PoisonError::into_inner).commands)
    }

    fn publish(&self, engine: &mut Engine) {
        let steps = engine.take_steps();
        let mut mailbox = self.mailbox();
        mailbox.stats = engine.stats();
        for step in steps.iter().filter(|step| step.finish.is_some()) {
            mailbox.unfinished.remove(&step.sample_id());
        }
        if !steps.is_empty() {
            mailbox.steps.extend(steps);
            self.has_steps.notify_all();
        }
    }
}
