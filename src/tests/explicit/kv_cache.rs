//! Attention over a KV cache.

use super::*;
use crate::ops::{Gain, Heads, KvCache, Rotation};

/// A KV cache of one layer, beside the same in f64.
pub(crate) struct CacheTwins<B: Backend> {
    pub cache: KvCache<B>,
    /// Query heads, key heads and their size.
    shape: [usize; 3],
    window: Option<usize>,
    dtype: DType,
    /// For each slot: its parent, and its keys and values.
    slots: Vec<(Option<usize>, [Vec<f64>; 2])>,
    passes: usize,
    /// With sinks, normed values, gains that add one, half a rotation, and each pass a second time.
    is_rich: bool,
}

impl<B: Backend> CacheTwins<B> {
    const EPSILON: f64 = 1e-5;

    pub fn new(shape: [usize; 3], window: Option<usize>, dtype: DType) -> Self {
        Self {
            cache: KvCache::new([window]),
            shape,
            window,
            dtype,
            slots: Vec::new(),
            passes: 0,
            is_rich: false,
        }
    }

    pub fn rich(self) -> Self {
        Self { is_rich: true, ..self }
    }

    pub fn chain(&mut self, count: usize) {
        let slots = self.slots.len()..self.slots.len() + count;
        self.pass(&Vec::from_iter(slots.map(|slot| slot.checked_sub(1))));
    }

    /// Checks the first tokens of a pass and its last. Every other pass has norms.
    pub fn pass(&mut self, parents: &[Option<usize>]) {
        self.passes += 1;
        let ([heads, kv_heads, size], tokens, dtype) = (self.shape, parents.len(), self.dtype);
        let positions = self.cache.append_tree(parents.iter().copied()).to_vec();
        let frequencies = Vec::from_iter(
            (0..size / if self.is_rich { 4 } else { 2 }).map(|it| 0.8f32.powi(it as i32)),
        );
        let rotation = Rotation::new(&frequencies, 1.25, &positions);
        let widths = [heads, kv_heads, kv_heads].map(|count| count * size);
        let values = [0, 1, 2].map(|it| noise(3 * self.passes + it, tokens * widths[it]));
        let gains = [1, 2]
            .map(|it| noise(it, size))
            .map(|it| (self.passes.is_multiple_of(2)).then_some(it));
        let mut options = Heads::new(size).with_scale(0.2).with_rotation(&rotation);
        if let [Some(first), Some(second)] = &gains {
            let gain = |it: &Vec<f64>| match self.is_rich {
                true => Gain::one_plus(tensor(
                    &Vec::from_iter(it.iter().map(|it| it - 1.0)),
                    [size],
                    dtype,
                )),
                false => tensor(it, [size], dtype).into(),
            };
            options = options.with_norms([first, second].map(gain), Self::EPSILON);
        }
        if self.is_rich {
            options = options
                .with_sinks(tensor(&self.sinks(), [heads], dtype))
                .with_value_norm(Self::EPSILON);
        }
        // The queries are a view with other strides.
        let operands = [0, 1, 2].map(|it| tensor::<B, 2>(&values[it], [tokens, widths[it]], dtype));
        let [queries, keys, fresh] = operands;
        let queries =
            Tensor::<B, 2>::from_data(queries.transpose().into_data(), (&keys.device(), dtype));
        let operands = [queries.clone().transpose(), keys, fresh];
        let found = self.cache.attend(0, operands, options.clone()).into_data();
        if self.is_rich {
            assert!(self.cache.attend_again(0, queries.transpose(), options).into_data() == found);
        }

        let prepared = |which: usize, token: usize| {
            let row = &values[which][token * widths[which]..][..widths[which]];
            let turn =
                |head| rotated(head, gains[which].as_deref(), &frequencies, positions[token]);
            Vec::from_iter(row.chunks(size).flat_map(turn))
        };
        let (start, found) = (self.slots.len(), Vec::from_iter(found.iter::<f64>()));
        for (token, (&parent, row)) in parents.iter().zip(values[2].chunks(widths[2])).enumerate() {
            let ones = self.is_rich.then(|| vec![1.0; size]);
            let own = row.chunks(size).flat_map(|head| rotated(head, ones.as_deref(), &[], 0));
            self.slots.push((parent, [prepared(1, token), own.collect()]));
        }
        for token in (0..tokens).filter(|token| *token < 6 || token + 2 >= tokens) {
            let expected = self.attend(start + token, &prepared(0, token));
            let case =
                format!("{:?} in {dtype:?}, slot {}", (self.shape, self.window), start + token);
            assert_rows_close(&found[token * widths[0]..][..widths[0]], &[expected], dtype, &case);
        }
    }

    pub fn keep(&mut self, last: usize) {
        self.cache.keep(Some(last));
        let path = Vec::from_iter(self.ancestry(last)).into_iter().rev().enumerate();
        self.slots =
            path.map(|(at, slot)| (at.checked_sub(1), self.slots[slot].1.clone())).collect();
        assert_eq!(self.cache.len(), self.slots.len());
    }

    fn sinks(&self) -> Vec<f64> {
        noise(7, self.shape[0]).iter().map(|it| 4.0 * it).collect()
    }

    fn ancestry(&self, slot: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(slot), |&slot| self.slots[slot].0)
    }

    fn attend(&self, slot: usize, queries: &[f64]) -> Vec<f64> {
        let [heads, kv_heads, size] = self.shape;
        let head = |(index, query): (usize, &[f64])| {
            let (own, mut sums, mut total) = (
                index / (heads / kv_heads) * size,
                vec![0.0; size],
                f64::from(self.is_rich) * self.sinks()[index].exp(),
            );
            for seen in self.ancestry(slot).take(self.window.unwrap_or(usize::MAX)) {
                let [keys, values] = &self.slots[seen].1;
                let weight = (0.2 * dot(query, &keys[own..])).exp();
                sums.iter_mut().zip(&values[own..]).for_each(|(sum, it)| *sum += weight * it);
                total += weight;
            }
            sums.into_iter().map(move |sum| sum / total)
        };
        queries.chunks(size).enumerate().flat_map(head).collect()
    }

    /// A prompt, single tokens, a tree of which a branch is kept, a long chunk, and a step back.
    pub fn check(mut self) {
        [45, 1, 1, 3].into_iter().for_each(|count| self.chain(count));
        self.pass(&[49, 49, 50, 51, 51, 53, 52, 20].map(Some));
        self.pass(&[55, 54].map(Some));
        self.pass(&Vec::from_iter((0..40).map(|it| Some(56 + it / 2))));
        self.keep(58);
        [1, 200, 1].into_iter().for_each(|count| self.chain(count));
        self.keep(130);
        self.chain(2);
    }
}

fn rotated(head: &[f64], gain: Option<&[f64]>, frequencies: &[f32], position: usize) -> Vec<f64> {
    let factor = (dot(head, head) / head.len() as f64 + CacheTwins::<Flex>::EPSILON).sqrt().recip();
    let x = |at: usize| gain.map_or(head[at], |gain| head[at] * factor * gain[at]);
    let half = frequencies.len();
    let value = |at: usize| {
        let (sine, cosine) = f64::from(position as f32 * frequencies[at % half]).sin_cos();
        1.25 * (x(at) * cosine + if at < half { -x(at + half) } else { x(at - half) } * sine)
    };
    (0..2 * half).map(value).chain((2 * half..head.len()).map(x)).collect()
}

#[test]
fn attention_over_a_cache_is_right_for_chains_trees_and_windows() {
    for window in [None, Some(1), Some(3), Some(60)] {
        CacheTwins::<Flex>::new([4, 2, 6], window, DType::F32).check();
        CacheTwins::<Flex>::new([4, 2, 8], window, DType::F32).rich().check();
    }
}

pub(crate) fn check_sliding<B: Backend>(shape: [usize; 3], dtype: DType) {
    let mut twins = CacheTwins::<B>::new(shape, Some(16), dtype);
    for _ in 0..12 {
        [500, 1, 3].into_iter().for_each(|count| twins.chain(count));
        let (length, shortest) = (twins.cache.len(), twins.cache.min_length());
        assert!(length - shortest <= 2048 && (shortest == 0 || length - shortest >= 1000));
    }
    twins.keep(twins.cache.min_length() - 1);
    twins.chain(1);
}

#[test]
fn a_window_bounds_the_cache_and_leaves_room_to_go_back() {
    check_sliding::<Flex>([2, 1, 4], DType::F32);
}

#[test]
#[should_panic(expected = "the window's keys for 10 tokens are gone")]
fn going_back_beyond_a_window_is_refused() {
    let mut twins = CacheTwins::<Flex>::new([1, 1, 2], Some(4), DType::F32);
    [2048, 1].into_iter().for_each(|count| twins.chain(count));
    twins.keep(9);
}
