//! One sample's progress: logits in, steps out.

use std::sync::Arc;

use cpu_kernels::Isa;

use super::request::Request;
use crate::api::SampleId;
use crate::sampling::{Distribution, Guide, Logits, Sampler};
use crate::text::{TextStream, ThinkingTracker};
use crate::{Error, Finish, PromptReport, Result, Step, TokenScore, Tokenizer};

pub(super) struct Sample {
    pub id: SampleId,
    pub request: Arc<Request>,
    /// What the request's first step will say of the prompt. Only sample 0 has it, until then.
    pub report: Option<PromptReport>,
    generated: Vec<u32>,
    sampler: Sampler,
    text: TextStream,
    thinking: Option<ThinkingTracker>,
    /// How many bytes of text its steps have had, and where in that text the reply starts.
    shown: usize,
    reply_start: usize,
    /// The unfinished line of the reply, if a line can end it.
    line: Vec<u8>,
    /// What is left to write of the tokens that close the thinking, the next one last.
    closing: Vec<u32>,
}

impl Sample {
    pub fn new(id: SampleId, request: Arc<Request>) -> Self {
        let Request { params, prompt, seed, guide, report_from, .. } = &*request;
        let report = (id.1 == 0).then(|| PromptReport {
            cached_tokens: 0,
            // Nothing predicts the first token.
            logprobs: params
                .prompt_logprobs
                .map(|_| vec![vec![]; usize::from(*report_from == Some(0))]),
            logits: params.return_context_logits.then(Vec::new),
            hidden_states: Vec::new(),
        });
        let stream = (*seed, id.1 + params.sample_index);
        let sampler = Sampler::new(params, prompt, stream, guide.as_deref().map(Guide::fork));
        let thinking = params.thinking.as_ref().map(ThinkingTracker::new);
        let (generated, text, shown, reply_start, line, closing) = Default::default();
        Self {
            id,
            request,
            report,
            generated,
            sampler,
            text,
            thinking,
            shown,
            reply_start,
            line,
            closing,
        }
    }

    /// Goes through the tokens that it generated before. The last of them may finish it.
    pub fn resume(&mut self, tokenizer: &Tokenizer) -> Option<Finish> {
        self.request.clone().params.resume.iter().find_map(|&token| {
            self.next_of_closing();
            let mut text = String::new();
            let taken = self.take(tokenizer, token, &mut text);
            self.shown += text.len();
            taken.unwrap_or_else(|error| Some(Finish::Failed(error)))
        })
    }

    /// Its prompt and what it has generated.
    pub fn len(&self) -> usize {
        self.request.prompt.len() + self.generated.len()
    }

    pub fn tokens_from(&self, position: usize) -> Vec<u32> {
        let (prompt, in_prompt) = (&self.request.prompt, position.min(self.request.prompt.len()));
        [&prompt[in_prompt..], &self.generated[position - in_prompt..]].concat()
    }

    /// How many more tokens it may generate.
    pub fn tokens_left(&self) -> usize {
        self.request.budget.0 - self.generated.len()
    }

    /// See [`Sampler::reach`].
    pub fn reach(&mut self, position: usize) -> Option<f64> {
        self.sampler.reach(&self.request.params, position)
    }

    /// What the end of its thinking or its grammar leaves it little choice about.
    pub fn forced_tokens(&mut self) -> Vec<u32> {
        match self.closing.is_empty() {
            true => self.sampler.forced_tokens(),
            false => self.closing.iter().rev().copied().collect(),
        }
    }

    /// The first position whose logits it needs.
    pub fn logits_from(&self) -> usize {
        // A token's logprob comes from the position before it.
        let earlier = usize::from(self.request.params.prompt_logprobs.is_some());
        let reported = self.report.as_ref().and(self.request.report_from);
        reported.map_or(self.request.given_tokens() - 1, |first| first.saturating_sub(earlier))
    }

    /// Whether the logits at `position` decide a new token, rather than score a prompt token.
    pub fn continues_at(&self, position: usize) -> bool {
        position + 1 >= self.request.given_tokens()
    }

    /// Whether its prompt report has a row for this position.
    pub fn reports_on(&self, position: usize) -> bool {
        let first = self.report.as_ref().and(self.request.report_from);
        first.is_some_and(|first| (first..self.request.prompt.len()).contains(&position))
    }

    /// Whether the request wants all the logits of this position.
    pub fn reports_logits_at(&self, position: usize) -> bool {
        self.request.params.return_context_logits && self.reports_on(position)
    }

    /// The scores of the prompt token after `position`, if the request wants them.
    pub fn score_prompt(
        &self,
        isa: Isa,
        logits: Logits,
        position: usize,
    ) -> Option<Result<Vec<TokenScore>>> {
        let (count, token) =
            (self.request.params.prompt_logprobs?, self.request.prompt.get(position + 1)?);
        Some(
            Distribution::new(isa, logits, true)
                .map(|distribution| distribution.scores(*token, count)),
        )
    }

    /// Takes a token from the logits of its last one, and one more for each right guess. `logits`
    /// has a row for the last token and for each of `guesses`.
    pub fn advance_through(
        &mut self,
        isa: Isa,
        tokenizer: &Tokenizer,
        (logits, guesses): (&[Logits], &[u32]),
    ) -> Vec<Step> {
        let mut steps = vec![self.advance(isa, tokenizer, logits[0])];
        for (guess, &logits) in guesses.iter().zip(&logits[1..]) {
            if steps[steps.len() - 1].finish.is_some() || self.generated.last() != Some(guess) {
                break;
            }
            steps.push(self.advance(isa, tokenizer, logits));
        }
        steps
    }

    fn advance(&mut self, isa: Isa, tokenizer: &Tokenizer, logits: Logits) -> Step {
        let mut step = Step { prompt: self.report.take(), ..Step::of(self.id) };
        step.finish = match self.request.budget {
            (0, _) => Some(Finish::Length),
            _ => self
                .generate(isa, tokenizer, logits, &mut step)
                .unwrap_or_else(|e| Some(Finish::Failed(e))),
        };
        if step.finish.is_some() {
            step.text += &self.text.finish();
        }
        self.with_thinking(step)
    }

    /// The last step of a sample that is cut short.
    pub fn end(mut self, finish: Finish) -> Step {
        let text = self.text.finish();
        self.with_thinking(Step { text, finish: Some(finish), ..Step::of(self.id) })
    }

    /// Says which part of the sample's next step is thinking.
    fn with_thinking(&mut self, step: Step) -> Step {
        let thinking = self.reply_start.saturating_sub(self.shown).min(step.text.len());
        let tracked = self.thinking.as_ref().zip(self.request.params.thinking.as_ref());
        let in_thinking = tracked.is_some_and(|(tracker, markers)| tracker.in_thinking(markers));
        self.shown += step.text.len();
        Step { thinking, in_thinking, ..step }
    }

    fn generate(
        &mut self,
        isa: Isa,
        tokenizer: &Tokenizer,
        logits: Logits,
        step: &mut Step,
    ) -> Result<Option<Finish>> {
        if self.sampler.is_complete() {
            return Ok(Some(Finish::End));
        }
        let distribution = Distribution::new(isa, logits, self.request.params.logprobs.is_some())?;
        let given = self.next_of_closing();
        let Request { params, prompt, endings, .. } = &*self.request;
        let (position, may_end) =
            (prompt.len() + self.generated.len(), self.generated.len() >= params.min_tokens);
        let pick = || self.sampler.next(isa, params, (logits, position), (endings, may_end));
        let token = given.map_or_else(pick, Ok).map_err(Error::Request)?;
        step.token = Some((token, distribution.logprob(token)));
        step.top_logprobs = params.logprobs.map(|count| distribution.scores(token, count));
        self.take(tokenizer, token, &mut step.text)
    }

    /// The next token, if the thinking has used its budget and is being closed for the model.
    fn next_of_closing(&mut self) -> Option<u32> {
        let params = &self.request.params;
        let is_due = self.closing.is_empty()
            && self.generated.len() >= params.max_thinking_tokens?
            && self.thinking.as_ref()?.can_be_closed()
            && !self.text.is_inside_character();
        if is_due {
            let closings = &params.thinking.as_ref()?.closings;
            let closing = closings.iter().find(|tokens| self.sampler.allows(tokens))?;
            self.closing.extend(closing.iter().rev());
        }
        self.closing.pop()
    }

    /// Adds a token to the sample, and what is now certain of its text to `text`.
    fn take(
        &mut self,
        tokenizer: &Tokenizer,
        token: u32,
        text: &mut String,
    ) -> Result<Option<Finish>> {
        let Request { params, endings, thinking_stops, stop_line, budget, .. } = &*self.request;
        self.sampler.accept(token, endings).map_err(Error::Request)?;
        self.generated.push(token);
        if params.stop_token_ids.contains(&token) {
            return Ok(Some(Finish::StopToken(token)));
        } else if endings.contains(&token) {
            return Ok(Some(Finish::End));
        }
        let (bytes, markers) = (tokenizer.token_bytes(token), params.thinking.as_ref());
        let is_special = tokenizer.is_special(token);
        let marker = markers.filter(|markers| markers.is_marker(bytes));
        let is_skipped = params.skip_special_tokens && is_special;
        // The tracker must see a marker, whether or not the text shows it.
        let tracked =
            self.thinking.as_mut().zip(markers).filter(|_| !is_skipped || marker.is_some());
        let before_reply = tracked.map_or(0, |(own, markers)| own.push(markers, bytes, is_special));
        let is_shown = !is_skipped || marker.is_some_and(|markers| markers.keeps_markers);
        let (thought, reply) =
            if is_shown { bytes.split_at(before_reply) } else { Default::default() };
        let may_stop = self.generated.len() >= params.min_tokens;

        let mut write = |stream: &mut TextStream, part: &[u8], stops: &[String]| {
            let (certain, stop) = stream.push(part, if may_stop { stops } else { &[] });
            *text += &certain;
            (text.len() + stream.held_bytes(), stop.cloned().map(Finish::StopString))
        };
        if before_reply > 0 {
            let (written, stop) = write(&mut self.text, thought, thinking_stops);
            if !self.thinking.as_ref().is_some_and(ThinkingTracker::may_be_in_call) {
                self.reply_start = self.shown + written;
            }
            self.line.clear();
            if stop.is_some() {
                return Ok(stop);
            }
        }
        if let Some(stop_line) = stop_line
            && let Some(end) = stop_line.find_end(&mut self.line, reply, may_stop)?
        {
            return Ok(write(&mut self.text, &reply[..end], &params.stop).1.or(Some(Finish::End)));
        }
        if !reply.is_empty()
            && let (_, Some(stop)) = write(&mut self.text, reply, &params.stop)
        {
            return Ok(Some(stop));
        }
        Ok(match self.sampler.is_complete() {
            true => Some(Finish::End),
            false => (self.generated.len() == budget.0).then(|| budget.1.clone()),
        })
    }
}
