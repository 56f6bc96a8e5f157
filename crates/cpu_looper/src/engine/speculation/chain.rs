//! One sample's guesses in one step. Each is of use only if all before it are right.

use super::Sample;
use super::ngrams::{LONGEST, Ngrams};
use super::odds::{Kind, Odds, Source};

pub(super) const MAX_GUESSES: usize = 8;
/// Below this chance a guess is not worth even a cheap row.
const HOPELESS: f32 = 0.08;

pub(super) struct Chain {
    /// The end of the sample's text, and then the guesses.
    text: Vec<u32>,
    /// Each guess's kind, and the chance that it and all before it are right.
    guesses: Vec<(Kind, f32)>,
    most: usize,
}

impl Chain {
    pub fn of_forced_tokens(sample: &mut Sample, odds: &Odds) -> Self {
        let text = sample.tokens_from(sample.len().saturating_sub(LONGEST));
        // The last token that it may generate needs no row.
        let most = MAX_GUESSES.min(sample.tokens_left() - 1);
        let (mut chain, forced) =
            (Self { text, guesses: Vec::new(), most }, sample.forced_tokens());
        for (index, &token) in forced.iter().enumerate().take(most) {
            // The last may well be the start of a longer token.
            chain.push(sample, odds, token, Source::Forced { is_last: index + 1 == forced.len() });
        }
        chain
    }

    pub fn tokens(&self) -> &[u32] {
        &self.text[self.text.len() - self.guesses.len()..]
    }

    /// They never rise.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        self.guesses.iter().map(|&(_, chance)| chance).take_while(|&chance| chance >= HOPELESS)
    }

    /// That all of its guesses are right.
    pub fn chance(&self) -> f32 {
        self.guesses.last().map_or(1.0, |&(_, chance)| chance)
    }

    /// Whether a further guess could be of use.
    pub fn is_open(&self) -> bool {
        self.guesses.len() < self.most && self.chance() >= HOPELESS
    }

    pub fn push(&mut self, sample: &mut Sample, odds: &Odds, token: u32, source: Source) {
        let kind = Kind::new(source, self.next_reach(sample));
        self.guesses.push((kind, self.chance() * odds.chance(kind)));
        self.text.push(token);
    }

    /// Goes on as the text has before, while each guess has at least the chance `least`.
    pub fn follow_ngrams(&mut self, sample: &mut Sample, ngrams: &Ngrams, odds: &Odds, least: f32) {
        while self.is_open() {
            let reach = self.next_reach(sample);
            let found = ngrams.continuations(sample.request.prompt_hash, &self.text);
            let rated = found.map(|found| (found, odds.chance(Kind::new(found.1, reach))));
            match rated.max_by(|a, b| a.1.total_cmp(&b.1)) {
                Some(((token, source), chance)) if chance >= least => {
                    self.push(sample, odds, token, source)
                }
                _ => break,
            }
        }
    }

    /// Tells `odds` how the guesses fared against the `tokens` that came.
    pub fn teach(&self, odds: &mut Odds, tokens: &[u32]) {
        for ((&(kind, _), guess), token) in self.guesses.iter().zip(self.tokens()).zip(tokens) {
            odds.note(kind, guess == token);
        }
    }

    fn next_reach(&self, sample: &mut Sample) -> Option<f64> {
        sample.reach(sample.len() + self.guesses.len())
    }
}
