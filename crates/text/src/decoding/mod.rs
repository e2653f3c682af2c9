//! Chooses a language model's next tokens, one for each pass or many.
//!
//! With a draft model, a pass also reads a tree of guesses at the tokens to come. The large model's
//! own choice is then followed down the tree for as long as it was guessed. Each choice depends
//! only on that model's logits, the seed and the position, so guesses never change the text.

mod draft;
mod reader;
mod rules;
mod sampling;
mod sizing;
#[cfg(test)]
mod tests;
mod timings;

use std::ops::Range;
use std::time::Instant;

pub use rules::Rules;
pub use sampling::Sampling;

use draft::Draft;
use reader::Reader;

pub const NOT_FINITE: &str =
    "the model's logits are not finite. Its weights may be damaged, or too large for f16";

/// A token in a model's cache. Each has a *slot*, which is its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub token: u32,
    /// The slot of the token before it.
    pub parent: Option<usize>,
}

impl Node {
    /// The tokens one after another, in the slots from `start` on.
    pub fn chain(start: usize, tokens: &[u32]) -> Vec<Self> {
        let node = |(slot, &token): (usize, _)| Self { token, parent: slot.checked_sub(1) };
        (start..).zip(tokens).map(node).collect()
    }
}

/// A model with its cache.
pub trait LanguageModel: Send {
    fn vocab_size(&self) -> usize;

    /// How many tokens a pass may take on the way to a sequence of `length`.
    fn chunk_tokens(&self, length: usize) -> usize;

    /// One pass. It puts `nodes` in the next slots, and scores what follows the last `scored`.
    fn read(&mut self, nodes: &[Node], scored: usize);

    /// Some of those rows of logits, joined.
    fn logits(&self, rows: Range<usize>) -> Vec<f32>;

    /// Forgets all but `last` and its ancestors, which move to the first slots.
    fn keep(&mut self, last: Option<usize>);

    /// The most of the first `length` tokens that [`keep`](Self::keep) can leave. A sliding window
    /// drops the keys that a shorter text would need, and a recurrent layer's state has no past.
    fn can_keep(&self, length: usize) -> usize {
        length
    }

    /// Whether it can go back only to where it has [saved](Self::save) its state.
    fn is_recurrent(&self) -> bool {
        false
    }

    /// Remembers the present state, in place of any earlier one.
    fn save(&mut self) {}
}

pub struct Generator<'a> {
    model: Reader<'a>,
    draft: Option<Draft<'a>>,
    sampling: Sampling,
    rules: Rules,
    /// The positions that the present reply may take.
    reply: Range<usize>,
}

impl<'a> Generator<'a> {
    pub fn new(model: impl LanguageModel + 'a, sampling: Sampling) -> Self {
        Self {
            model: Reader::new(model),
            draft: None,
            sampling,
            rules: Rules::default(),
            reply: 0..0,
        }
    }

    /// Without a number of `guesses` for each pass, that follows the measured times.
    pub fn with_draft(self, model: impl LanguageModel + 'a, guesses: Option<usize>) -> Self {
        let draft = Draft::new(Reader::new(model), self.model.vocab_size(), guesses);
        Self { draft: Some(draft), ..self }
    }

    /// Sets how tokens are chosen from now on, for a reply that may take these positions of the
    /// text.
    pub fn begin_reply(&mut self, sampling: Sampling, rules: Rules, reply: Range<usize>) {
        (self.sampling, self.rules, self.reply) = (sampling, rules, reply);
    }

    /// Says that a later text may share only the first `length` tokens with the next one.
    pub fn expect_return_to(&mut self, length: usize) {
        self.model.return_point = length;
    }

    /// Reads one chunk of a long text, and returns how many of its tokens are then cached. Returns
    /// `None` once a single chunk is left, which [`advance`](Self::advance) reads.
    pub fn read_chunk(&mut self, text: &[u32]) -> Option<usize> {
        self.model.read_chunk(text)
    }

    /// The passes over the large model so far.
    pub fn passes(&self) -> usize {
        self.model.passes()
    }

    /// How many of the text's first tokens need not be read again.
    pub fn cached_tokens(&self, text: &[u32]) -> usize {
        self.model.cached(text).1
    }

    /// From one to `most` tokens that follow `text`, which must not be empty. The cache keeps what
    /// it has of that text, so the text may also have been cut or changed since the last call.
    pub fn advance(&mut self, text: &[u32], most: usize) -> Result<Vec<u32>, String> {
        let (root, began) = (text.len() - 1, Instant::now());
        let guesses = self.draft.as_mut().map(|it| it.guess(text, most - 1, &self.sampling));
        let (guesses, drafted) = (guesses.unwrap_or_default(), Instant::now());
        let mut nodes = self.model.catch_up(text);
        let is_only_the_tree = nodes.len() == 1;
        nodes.extend(&guesses);
        self.model.read(&nodes, 1 + guesses.len());

        let (mut tokens, mut row) = (Vec::new(), Some(0));
        while let Some(at) = row {
            let mut logits = self.model.logits(at..at + 1);
            if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
                return Err(NOT_FINITE.to_owned());
            }
            self.rules.apply(&mut logits, &[text, &tokens].concat(), &self.reply);
            let token = self.sampling.choose(&logits, text.len() + tokens.len());
            let token = token.ok_or("the model's generation settings forbid every token")?;
            tokens.push(token);
            let chosen = Node { token, parent: Some(root + at) };
            row = guesses.iter().position(|&guess| guess == chosen).map(|index| index + 1);
        }
        if let Some(draft) = self.draft.as_mut().filter(|_| is_only_the_tree) {
            draft.note_pass(guesses.len(), tokens.len(), drafted.elapsed(), began.elapsed());
        }
        Ok(tokens)
    }
}
