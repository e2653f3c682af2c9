//! Penalties and bans, which change the logits before a token is chosen, greedily or not.

use std::collections::HashSet;
use std::ops::Range;

/// They have transformers' names, and apply in its order.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// A sequence's last token gets the bias where the text ends in its other tokens.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    pub repetition_penalty: Option<f32>,
    /// Subtracted once for each token that the reply has, and once for each time that it has it.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// How many of the last tokens the penalties look at, if not all.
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
        let start = self.penalty_window.map_or(0, |window| text.len().saturating_sub(window));
        if let Some(penalty) = self.repetition_penalty {
            let seen = HashSet::<u32>::from_iter(text[start..].iter().copied());
            change(
                logits,
                seen,
                |logit| if logit < 0.0 { logit * penalty } else { logit / penalty },
            );
        }
        if self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 {
            let own = text.iter().copied().skip(start.max(reply.start));
            change(logits, own.clone(), |logit| logit - self.frequency_penalty);
            change(logits, HashSet::<u32>::from_iter(own), |logit| logit - self.presence_penalty);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn presence_and_frequency_count_the_reply_within_the_window() {
        let penalized = |penalty_window| {
            let rules = Rules {
                presence_penalty: 1.0,
                frequency_penalty: 0.25,
                penalty_window,
                ..Rules::default()
            };
            let mut logits = [0.0; 4];
            rules.apply(&mut logits, &[0, 1, 2, 2], &(1..9));
            logits
        };
        assert_eq!(penalized(None), [0.0, -1.25, -1.5, 0.0]);
        assert_eq!(penalized(Some(1)), [0.0, 0.0, -1.25, 0.0]);
    }
}
