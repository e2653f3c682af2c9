//! What a model's files ask to have done to its logits before a token is chosen, greedily or not.

use std::collections::HashSet;
use std::ops::Range;

/// They apply in the order of transformers, under whose names they are.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// A sequence's last token gets the bias where the text ends in its other tokens.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    pub repetition_penalty: Option<f32>,
    /// How many of the last tokens that penalty looks at, if not all.
    pub penalty_window: Option<usize>,
    pub no_repeat_ngram_size: usize,
    pub bad_words_ids: Vec<Vec<u32>>,
    /// The text, and the reply, may not end before they are this long.
    pub min_length: usize,
    pub min_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    /// The second token of a text, and the last that a reply has room for.
    pub forced_bos_token_id: Vec<u32>,
    pub forced_eos_token_id: Vec<u32>,
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
}

impl Rules {
    /// For the token that follows `text`. `reply` has the positions that the reply may take.
    pub(super) fn apply(&self, logits: &mut [f32], text: &[u32], reply: &Range<usize>) {
        let last_of = |sequence: &[u32]| {
            let (&last, start) = sequence.split_last()?;
            text.ends_with(start).then_some(last)
        };
        for (sequence, bias) in &self.sequence_bias {
            change(logits, last_of(sequence), |logit| logit + bias);
        }
        if let Some(penalty) = self.repetition_penalty {
            let start = self.penalty_window.map_or(0, |window| text.len().saturating_sub(window));
            let seen = HashSet::<u32>::from_iter(text[start..].iter().copied());
            change(
                logits,
                seen,
                |logit| if logit < 0.0 { logit * penalty } else { logit / penalty },
            );
        }

        let mut banned = self.suppress_tokens.clone();
        if self.no_repeat_ngram_size > 0 {
            banned.extend(text.windows(self.no_repeat_ngram_size).filter_map(last_of));
        }
        let is_no_end = |word: &&Vec<u32>| {
            word.len() > 1 || !word.iter().all(|it| self.end_tokens.contains(it))
        };
        banned.extend(self.bad_words_ids.iter().filter(is_no_end).filter_map(|word| last_of(word)));
        if text.len() < self.min_length.max(reply.start.saturating_add(self.min_new_tokens)) {
            banned.extend(&self.end_tokens);
        }
        if text.len() == reply.start {
            banned.extend(&self.begin_suppress_tokens);
        }
        change(logits, banned, |_| f32::NEG_INFINITY);

        let forced = [
            (1, &self.forced_bos_token_id),
            (reply.end.wrapping_sub(1), &self.forced_eos_token_id),
        ];
        for (_, tokens) in forced.into_iter().filter(|it| it.0 == text.len() && !it.1.is_empty()) {
            logits.fill(f32::NEG_INFINITY);
            change(logits, tokens.iter().copied(), |_| 0.0);
        }
    }
}

fn change(logits: &mut [f32], tokens: impl IntoIterator<Item = u32>, new: impl Fn(f32) -> f32) {
    for token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = new(*logit);
        }
    }
}
