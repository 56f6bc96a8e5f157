//! One synchronous step: schedule, guess, forward, sample. [`Looper`] runs such steps on a thread.

mod fit;
mod load;
mod load_draft;
mod looper;
mod request;
mod sample;
mod speculation;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use candle_core::{Device, Tensor};
use cpu_kernels::{Cpu, all_finite};
pub use load::{check_before_loading, serve_rank};
pub use looper::{Looper, MAX_UNFINISHED_SAMPLES};
pub use request::{Request, Submission};
use sample::Sample;
use speculation::Speculator;

use crate::api::SampleId;
use crate::host::book_cores;
use crate::model::{HiddenStates, Model};
use crate::sampling::{Logits, not_finite};
use crate::scheduler::{Batch, Limits, Scheduler};
use crate::{Finish, Result, Stats, Step, Tokenizer};

/// Logits are made and used about this many rows at a time: a row can take a megabyte.
const LOGIT_ROWS: usize = 64;
/// The most that a chat template writes after the last message.
const TURN_MARKUP_TOKENS: usize = 16;

/// A position whose logits a step gives.
struct Row {
    id: SampleId,
    position: usize,
    /// The token there, if it is only a guess.
    guess: Option<u32>,
    /// Its place among the step's outputs.
    output: usize,
    /// Empty unless its request has `hidden_layers`.
    state: Vec<f32>,
}

struct Engine {
    cpu: Arc<Cpu>,
    model: Model,
    tokenizer: Arc<Tokenizer>,
    scheduler: Scheduler,
    speculator: Option<Speculator>,
    samples: BTreeMap<SampleId, Sample>,
    /// Samples that have been added but never scheduled.
    unstarted: HashSet<SampleId>,
    totals: Stats,
    steps: Vec<Step>,
}

impl Engine {
    pub fn new(
        cpu: Arc<Cpu>,
        model: Model,
        tokenizer: Arc<Tokenizer>,
        limits: Limits,
        speculator: Option<Speculator>,
    ) -> Self {
        let (samples, unstarted, totals, steps) = Default::default();
        let scheduler = Scheduler::new(limits);
        Self { cpu, model, tokenizer, scheduler, speculator, samples, unstarted, totals, steps }
    }

    pub fn is_idle(&self) -> bool {
        self.samples.is_empty()
    }

    /// All but `waiting`, which only the looper knows in full.
    pub fn stats(&self) -> Stats {
        Stats {
            running: self.scheduler.running(),
            preemptions: self.scheduler.preemptions,
            kv_pages_in_use: self.scheduler.pages_in_use(),
            ..self.totals
        }
    }

    /// The steps made since the last call.
    pub fn take_steps(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.steps)
    }

    /// Starts a request's first sample. The others follow once its prompt is in the cache.
    pub fn add(&mut self, request: Arc<Request>) {
        self.start(Sample::new((request.id, 0), request));
    }

    fn start(&mut self, mut sample: Sample) {
        if let Some(finish) = sample.resume(&self.tokenizer) {
            return self.steps.push(sample.end(finish));
        }
        // A template may write the reply's turn anew, once there is another message after it.
        let prompt = &sample.request.prompt;
        let mut ending = prompt.len().saturating_sub(TURN_MARKUP_TOKENS)..prompt.len();
        let turn_end = ending.find(|&at| self.tokenizer.is_special(prompt[at]));
        self.scheduler.add(sample.id, sample.tokens_from(0), sample.logits_from(), turn_end);
        self.unstarted.insert(sample.id);
        self.samples.insert(sample.id, sample);
    }

    /// Cuts short whatever is left of a request.
    pub fn end_request(&mut self, request_id: u64, finish: &Finish) {
        let range = (request_id, 0)..=(request_id, usize::MAX);
        for (id, sample) in self.samples.extract_if(range, |_, _| true) {
            self.scheduler.remove(id);
            self.unstarted.remove(&id);
            let followers = if sample.report.is_some() { sample.request.params.n } else { 0 };
            self.steps.push(sample.end(finish.clone()));
            let ending =
                |index| Step { finish: Some(finish.clone()), ..Step::of((request_id, index)) };
            self.steps.extend((1..followers).map(ending));
        }
    }

    pub fn step(&mut self) -> Result<()> {
        let _cores = book_cores(self.cpu.pool.threads());
        let mut batch = self.scheduler.schedule();
        if let Some(speculator) = &mut self.speculator {
            self.totals.drafted_tokens +=
                speculator.add_guesses(&mut self.scheduler, &mut batch, &mut self.samples)?;
        }
        let start = Instant::now();
        let requests = batch.chunks.iter().map(|chunk| &self.samples[&chunk.id].request);
        let depths = requests.flat_map(|request| &request.hidden_layers);
        let mut states: HiddenStates = depths.map(|&depth| (depth, Vec::new())).collect();
        let mut hidden = self.model.forward_keeping(&batch, &mut states)?;
        self.scheduler.commit(&batch);
        self.count_prompt_tokens(&batch);

        let (mut all, mut first) = (self.rows_of(&batch, &states), 0);
        all.retain(|row| self.report_state(row));
        if !all.is_empty() && all.len() < hidden.dim(0)? {
            let kept = all.iter().map(|row| row.output as u32);
            hidden = hidden.index_select(&Tensor::from_iter(kept, &Device::Cpu)?, 0)?;
        }
        while first < all.len() {
            // A sample's guesses stay with it.
            let guesses = all.iter().skip(first + LOGIT_ROWS).take_while(|row| row.guess.is_some());
            let rows = &all[first..all.len().min(first + LOGIT_ROWS + guesses.count())];
            let logits = self.model.logits(&hidden.narrow(0, first, rows.len())?)?;
            logits.lend(|logits| {
                self.report_on_prompts(rows, logits);
                self.advance_samples(rows, logits);
            })?;
            first += rows.len();
        }
        self.speculator.iter_mut().for_each(|own| own.note_step(&batch, start.elapsed()));
        Ok(())
    }

    fn rows_of(&self, batch: &Batch, states: &HiddenStates) -> Vec<Row> {
        let mut rows = Vec::new();
        for chunk in &batch.chunks {
            let sample = &self.samples[&chunk.id];
            for (position, output) in chunk.outputs.clone().zip(rows.len()..) {
                let guess =
                    (position >= sample.len()).then(|| chunk.tokens[position - chunk.start]);
                let layers = sample.request.hidden_layers.iter();
                let state = layers.flat_map(|depth| &states[depth][output]).copied().collect();
                rows.push(Row { id: chunk.id, position, guess, output, state });
            }
        }
        rows
    }

    /// Adds a prompt token's state to its report, and says whether the row needs logits too.
    fn report_state(&mut self, row: &Row) -> bool {
        let sample = self.samples.get_mut(&row.id).expect("a scheduled sample");
        if !row.state.is_empty() && sample.reports_on(row.position) {
            sample.report.iter_mut().for_each(|own| own.hidden_states.push(row.state.clone()));
        }
        sample.continues_at(row.position) || sample.request.params.scores_prompt()
    }

    /// Tells the other ranks, if there are any, that the work is over.
    pub fn close(&self) -> Result<()> {
        self.model.dismiss_ranks()
    }

    fn count_prompt_tokens(&mut self, batch: &Batch) {
        for chunk in &batch.chunks {
            let sample = self.samples.get_mut(&chunk.id).expect("a scheduled sample");
            let prompt_end = chunk.end().min(sample.request.given_tokens());
            self.totals.prefill_tokens += prompt_end.saturating_sub(chunk.start);
            if self.unstarted.remove(&chunk.id) {
                self.totals.cached_tokens += chunk.start;
                let cached = chunk.start.min(sample.request.prompt.len());
                sample.report.iter_mut().for_each(|report| report.cached_tokens = cached);
            }
        }
    }

    /// Adds to the prompt reports of the requests that asked for scores or logits.
    fn report_on_prompts(&mut self, rows: &[Row], logits: &[Logits]) {
        let (isa, samples) = (self.cpu.isa, &self.samples);
        let reports = self.cpu.pool.map(rows.len(), |row| {
            let Row { id, position, .. } = rows[row];
            let Some(sample) = samples.get(&id) else { return (None, None) };
            let all = sample.reports_logits_at(position).then(|| logits[row].all());
            (sample.score_prompt(isa, logits[row], position), all)
        });
        for (&Row { id, position, .. }, (mut scores, logits)) in rows.iter().zip(reports) {
            let sample = self.samples.get_mut(&id).filter(|s| position < s.request.prompt.len());
            let Some(Sample { report: Some(report), .. }) = sample else { continue };
            if let Some((all, logits)) = report.logits.as_mut().zip(logits) {
                all.extend_from_slice(&logits);
                if !all_finite(&logits) {
                    scores = Some(Err(not_finite()));
                }
            }
            match scores {
                Some(Ok(scores)) => report.logprobs.get_or_insert_default().push(scores),
                Some(Err(cause)) => self.end_request(id.0, &Finish::Failed(cause)),
                None => {}
            }
        }
    }

    /// Gives tokens to each sample whose last position is among `rows`.
    fn advance_samples(&mut self, rows: &[Row], mut logits: &[Logits]) {
        let mut jobs = Vec::new();
        for rows in rows.chunk_by(|_, next| next.guess.is_some()) {
            let own = logits.split_off(..rows.len()).expect("logits for each row");
            let Row { id, position, .. } = rows[0];
            if self.samples.get(&id).is_some_and(|sample| sample.continues_at(position)) {
                jobs.extend(self.samples.remove(&id).map(|sample| (sample, own, rows, vec![])));
            }
        }
        let (isa, tokenizer) = (self.cpu.isa, &self.tokenizer);
        self.cpu.pool.for_each_chunk(&mut jobs, 1, |_, job| {
            let (sample, logits, rows, steps) = &mut job[0];
            let guesses: Vec<u32> = rows.iter().filter_map(|row| row.guess).collect();
            *steps = sample.advance_through(isa, tokenizer, (logits, &guesses));
            for (step, row) in steps.iter_mut().zip(*rows).filter(|(step, _)| step.token.is_some())
            {
                step.hidden_state.clone_from(&row.state);
            }
        });
        jobs.into_iter().for_each(|(sample, _, _, steps)| self.record(sample, steps));
    }

    /// Takes back a sample that has made `steps`, unless they finished it.
    fn record(&mut self, sample: Sample, steps: Vec<Step>) {
        if steps[0].prompt.is_some() {
            for index in 1..sample.request.params.n {
                self.start(Sample::new((sample.id.0, index), sample.request.clone()));
            }
        }
        let tokens: Vec<u32> = steps.iter().filter_map(|step| Some(step.token?.0)).collect();
        self.totals.generated_tokens += tokens.len();
        self.totals.accepted_tokens += steps.len() - 1;
        if !tokens.is_empty() {
            self.scheduler.extend(sample.id, &tokens);
        }
        if steps.iter().any(|step| step.finish.is_some()) {
            self.scheduler.remove(sample.id);
        } else {
            self.speculator.iter_mut().for_each(|own| own.learn(&sample, &tokens));
            self.samples.insert(sample.id, sample);
        }
        self.steps.extend(steps);
    }
}
