//! Bounds on a config's sizes, far above any real model's, so that a damaged one is refused before
//! it takes time or memory.

const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 16;
const MAX_VOCABULARY: usize = 1 << 24;

pub(crate) fn check_layers(counts: &[usize]) -> Result<(), &'static str> {
    check(counts, MAX_LAYERS, "a number of layers is above 1024")
}

pub(crate) fn check_sizes(sizes: &[usize]) -> Result<(), &'static str> {
    check(sizes, MAX_SIZE, "a width, a length or a number of heads is above 65,536")
}

pub(crate) fn check_vocabulary(size: usize) -> Result<(), &'static str> {
    check(&[size], MAX_VOCABULARY, "`vocab_size` is above 16,777,216")
}

fn check(values: &[usize], max: usize, problem: &'static str) -> Result<(), &'static str> {
    values.iter().all(|&value| value <= max).then_some(()).ok_or(problem)
}
