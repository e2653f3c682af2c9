//! Decoding with models whose logits are a function of the last two tokens.

use std::ops::Range;

use super::{Generator, LanguageModel, Node, Sampling};

const WORDS: usize = 5;
const PROMPT: [u32; 3] = [1, 4, 2];

#[derive(Default)]
struct Table {
    /// How far its logits are from those of the model without an error.
    error: f32,
    nodes: Vec<Node>,
    logits: Vec<f32>,
}

impl Table {
    fn with_error(error: f32) -> Self {
        Self { error, ..Self::default() }
    }

    fn after(&self, last_two: &[u32]) -> [f32; WORDS] {
        let context = last_two.iter().fold(1, |sum, token| 7 * sum + token);
        std::array::from_fn(|word| {
            let phase = (context * (word as u32 + 3)) as f32;
            1.5 * phase.sin() + self.error * (3.1 * phase).cos()
        })
    }

    fn text_up_to(&self, last: Option<usize>) -> Vec<u32> {
        let slots = std::iter::successors(last, |&slot| self.nodes[slot].parent);
        let mut text = Vec::from_iter(slots.map(|slot| self.nodes[slot].token));
        text.reverse();
        text
    }
}

impl LanguageModel for Table {
    fn vocab_size(&self) -> usize {
        WORDS
    }

    fn chunk_tokens(&self, _: usize) -> usize {
        4
    }

    fn read(&mut self, nodes: &[Node], scored: usize) {
        self.nodes.extend(nodes);
        let row = |slot| self.after(self.text_up_to(Some(slot)).last_chunk::<2>().unwrap());
        self.logits = (self.nodes.len() - scored..self.nodes.len()).flat_map(row).collect();
    }

    fn logits(&self, rows: Range<usize>) -> Vec<f32> {
        self.logits[rows.start * WORDS..rows.end * WORDS].to_vec()
    }

    fn keep(&mut self, last: Option<usize>) {
        self.nodes = Node::chain(0, &self.text_up_to(last));
    }
}

fn generate(generator: &mut Generator, prompt: &[u32], count: usize) -> Vec<u32> {
    let mut text = prompt.to_vec();
    while text.len() < prompt.len() + count {
        text.extend(generator.advance(&text, prompt.len() + count - text.len()).unwrap());
    }
    text.split_off(prompt.len())
}

fn generator(sampling: Sampling, guesses: Option<usize>) -> Generator<'static> {
    let plain = Generator::new(Table::default(), sampling);
    if guesses.is_some() { plain.with_draft(Table::with_error(0.7), guesses) } else { plain }
}

/// As transformers defines the settings.
fn probability(sampling: Sampling, last_two: &[u32], token: u32) -> f64 {
    let weights =
        Table::default().after(last_two).map(|it| f64::from(it / sampling.temperature).exp());
    let mut kept = weights.to_vec();
    kept.sort_by(|a, b| b.total_cmp(a));
    kept.truncate(sampling.top_k.unwrap_or(WORDS));
    let needed = f64::from(sampling.top_p.unwrap_or(1.0)) * kept.iter().sum::<f64>();
    while kept[..kept.len() - 1].iter().sum::<f64>() >= needed {
        kept.pop();
    }
    let least = f64::from(sampling.min_p.unwrap_or(0.0)) * kept[0];
    kept.retain(|&weight| weight >= least);
    let own = weights[token as usize];
    if kept.contains(&own) { own / kept.iter().sum::<f64>() } else { 0.0 }
}

/// Pearson's statistic for 6,000 texts of three tokens, in standard deviations above its mean.
fn misfit(drawn: Sampling, guesses: Option<usize>, expected: Sampling) -> f64 {
    const TEXTS: u64 = 6000;
    let mut counts = std::collections::HashMap::<_, f64>::new();
    for seed in drawn.seed..drawn.seed + TEXTS {
        let mut generator = generator(Sampling { seed, ..drawn }, guesses);
        *counts.entry(generate(&mut generator, &PROMPT, 3)).or_default() += 1.0;
    }
    let (mut statistic, mut cells) = (0.0, 0.0f64);
    for index in 0..WORDS.pow(3) {
        let tokens = Vec::from_iter((0..3).map(|place| (index / WORDS.pow(place) % WORDS) as u32));
        let text = [&PROMPT[1..], &tokens].concat();
        let chances = text.windows(3).map(|it| probability(expected, &it[..2], it[2]));
        let (mean, found) =
            (TEXTS as f64 * chances.product::<f64>(), *counts.get(&tokens).unwrap_or(&0.0));
        if mean == 0.0 && found > 0.0 {
            return f64::INFINITY;
        } else if mean >= 5.0 {
            (statistic, cells) = (statistic + (found - mean).powi(2) / mean, cells + 1.0);
        }
    }
    (statistic - cells) / (2.0 * cells).sqrt()
}

#[test]
fn samples_have_the_models_distribution_with_a_draft_and_without() {
    let warm = Sampling { temperature: 1.0, ..Sampling::default() };
    let cut = Sampling {
        temperature: 1.4,
        top_k: Some(4),
        top_p: Some(0.85),
        min_p: Some(0.3),
        seed: 1 << 20,
    };
    for sampling in [warm, cut] {
        // Other seeds, as the same would give the same texts.
        for (guesses, seed) in [(None, 10_000), (Some(1), 20_000), (Some(12), 30_000)] {
            let misfit =
                misfit(Sampling { seed: sampling.seed + seed, ..sampling }, guesses, sampling);
            assert!(misfit < 3.5, "{misfit} for {sampling:?} and {guesses:?}");
        }
    }
    assert!(misfit(Sampling { temperature: 0.9, ..warm }, None, warm) > 3.5);
}

#[test]
fn a_draft_changes_no_token_and_a_tree_beats_a_short_chain() {
    for temperature in [0.0, 1.0] {
        let sampling = Sampling { temperature, seed: 3, ..Sampling::default() };
        let run =
            |mut generator: Generator| (generate(&mut generator, &PROMPT, 200), generator.passes());
        let [plain, chain, tree] = [None, Some(1), Some(64)].map(|it| run(generator(sampling, it)));
        let timed = run(generator(sampling, None).with_draft(Table::with_error(0.7), None));
        assert!([&chain, &tree, &timed].iter().all(|it| it.0 == plain.0));
        assert!(plain.1 == 200 && chain.1 < 150 && tree.1 < 50, "{} and {}", chain.1, tree.1);
    }
}

#[test]
fn a_text_is_read_in_chunks_and_only_from_where_it_differs() {
    let mut generator = generator(Sampling::default(), None);
    let mut text = [1, 2, 3].repeat(5);
    generate(&mut generator, &text, 1);
    assert_eq!(generator.passes(), 4);

    text[12] = 0;
    assert_eq!(generator.cached_tokens(&text), 12);
    let fresh = generate(&mut Generator::new(Table::default(), Sampling::default()), &text, 1);
    assert_eq!((generate(&mut generator, &text, 1), generator.passes()), (fresh, 5));
}

#[test]
fn logits_that_are_not_numbers_are_an_error_but_only_in_the_large_model() {
    let broken = || Table::with_error(f32::NAN);
    let error = Generator::new(broken(), Sampling::default()).advance(&PROMPT, 5).unwrap_err();
    assert!(error.contains("not finite"), "{error}");
    let mut drafted = generator(Sampling::default(), None).with_draft(broken(), Some(8));
    assert_eq!(drafted.advance(&PROMPT, 5).unwrap().len(), 1);
}
