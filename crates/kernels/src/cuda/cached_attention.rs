//! Launches `store_keys.cu`, and for a few tokens `attention_split.cu` and `attention_join.cu`.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{COMMON, ELEMENT, Launch, Program, any_element_type};
use super::tensor::CHUNK;
use super::{Buffer, Described, Output, Tensor};
use crate::op::are_floats;
use crate::{CachedAttentionOp, Card, Spec, VisibleKeys};

const KV_CACHE: &str = include_str!("kv_cache.cuh");
pub(super) static STORE: Program =
    Program::new("store_keys", &[COMMON, ELEMENT, KV_CACHE, include_str!("store_keys.cu")]);
pub(super) static SPLIT: Program = Program::new(
    "attention_split",
    &[COMMON, ELEMENT, KV_CACHE, include_str!("attention_split.cu")],
);
pub(super) static JOIN: Program =
    Program::new("attention_join", &[COMMON, ELEMENT, include_str!("attention_join.cu")]);

/// With more tokens, attention on tensor cores is faster.
const MAX_TOKENS: usize = 32;
/// A warp takes a head in one chunk for each lane, or in two.
const MAX_HEAD: usize = 2 * 32 * CHUNK;
/// Slots are numbered in f32.
const MAX_KEYS: usize = 1 << 24;
const BLOCK_WARPS: usize = 8;
/// The keys are split so that each multiprocessor gets this many warps, within the next two limits.
const WARPS_WANTED: usize = 16;
const MIN_SPLIT_KEYS: usize = 32;
const MAX_SPLITS: usize = 128;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct StoreProblem {
    tokens: i64,
    heads: i64,
    kv_heads: i64,
    head_size: i64,
    pairs: i64,
    first_slot: i64,
    query_stride: i64,
    key_stride: i64,
    value_stride: i64,
    rotation_stride: i64,
    output_stride: i64,
    keys: CacheStrides,
    values: CacheStrides,
    epsilon: f64,
    value_epsilon: f64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SplitProblem {
    tokens: i64,
    heads: i64,
    kv_heads: i64,
    first_slot: i64,
    keys: i64,
    split_keys: i64,
    splits: i64,
    branch_start: i64,
    query_stride: i64,
    visibility_stride: i64,
    cached_keys: CacheStrides,
    cached_values: CacheStrides,
    scale: f64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct JoinProblem {
    heads: i64,
    head_size: i64,
    splits: i64,
    output_stride: i64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct CacheStrides {
    head: i64,
    slot: i64,
}

impl CacheStrides {
    fn of<B>(cache: &Tensor<B>) -> Self {
        Self { head: cache.strides[0] as i64, slot: cache.strides[1] as i64 }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CachedAttention {
    op: CachedAttentionOp,
    multiprocessors: usize,
}

impl CachedAttention {
    pub fn new(card: Card, op: &CachedAttentionOp) -> Option<Self> {
        let heads = Spec { shape: [op.tokens * op.heads, op.head_size].into(), dtype: op.dtype };
        let can_attend = |it: &VisibleKeys| {
            op.tokens <= MAX_TOKENS
                && op.head_size <= MAX_HEAD
                && (op.head_size <= MAX_HEAD / 2 || op.head_size.is_multiple_of(2 * CHUNK))
                && it.slots.len() <= MAX_KEYS
        };
        let is_covered = are_floats([&heads])
            && op.head_size.is_multiple_of(CHUNK)
            && op.visible.as_ref().is_none_or(can_attend);
        is_covered.then(|| Self { op: op.clone(), multiprocessors: card.multiprocessors })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let (op, mut next) = (&self.op, || inputs.next().expect("the op has these operands"));
        let [queries, keys, values] = [(); 3].map(|()| next().as_matrix(self.name()));
        let caches = [(); 2].map(|()| next());
        assert!(caches.iter().all(Tensor::has_aligned_rows), "a KV cache is a tensor of its own");
        // A kernel does not read an operand that is absent, so any tensor can stand in for it.
        let present = [op.norm.is_some(), op.norm.is_some(), op.has_rotation];
        let [query_gain, key_gain, rotation] =
            present.map(|it| if it { next().as_matrix(self.name()) } else { queries.clone() });
        let rotated = match op.visible {
            Some(_) => output.padded_like(output.shape.clone(), self.name()),
            None => output.clone(),
        };
        let (first, last) = ([&queries, &keys, &values], [&query_gain, &key_gain, &rotation]);
        let operands = first.into_iter().chain(&caches).chain(last).chain([&rotated]);
        let flags = [
            ("HAS_NORMS", present[0].into()),
            ("ADDS_ONE", op.norm.is_some_and(|it| it.adds_one).into()),
            ("HAS_VALUE_NORM", op.value_epsilon.is_some().into()),
            ("HAS_ROTATION", present[2].into()),
        ];
        let stored_heads = if op.first_slot.is_some() { op.kv_heads } else { 0 };
        B::launch(Launch {
            program: &STORE,
            defines: [&any_element_type(op.dtype)[..], &flags].concat(),
            blocks: (op.tokens * (op.heads + 2 * stored_heads)).div_ceil(BLOCK_WARPS),
            threads: 32 * BLOCK_WARPS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &Vec::from_iter(operands.map(|it| &it.buffer)),
            problem: cast_slice(&[StoreProblem {
                tokens: op.tokens as i64,
                heads: op.heads as i64,
                kv_heads: stored_heads as i64,
                head_size: op.head_size as i64,
                pairs: rotation.shape[1] as i64 / 2,
                first_slot: op.first_slot.unwrap_or(0) as i64,
                query_stride: queries.strides[0] as i64,
                key_stride: keys.strides[0] as i64,
                value_stride: values.strides[0] as i64,
                rotation_stride: rotation.strides[0] as i64,
                output_stride: rotated.strides[0] as i64,
                keys: CacheStrides::of(&caches[0]),
                values: CacheStrides::of(&caches[1]),
                epsilon: op.norm.map_or(0.0, |it| it.epsilon),
                value_epsilon: op.value_epsilon.unwrap_or(0.0),
            }]),
        });
        if let Some(visible) = &op.visible {
            let visibility = next().as_matrix(self.name());
            let sinks = visible.has_sinks.then(|| next().as_matrix(self.name()));
            self.attend(&rotated, &caches, (visible, &visibility), sinks.as_ref(), output);
        }
    }

    fn attend<B: Buffer>(
        &self,
        queries: &Tensor<B>,
        [keys, values]: &[Tensor<B>; 2],
        (visible, visibility): (&VisibleKeys, &Tensor<B>),
        sinks: Option<&Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let (op, count) = (&self.op, visible.slots.len());
        let rows = op.tokens * op.heads;
        let wanted = (WARPS_WANTED * self.multiprocessors).div_ceil(rows).min(MAX_SPLITS);
        let split_keys = count.div_ceil(wanted).next_multiple_of(MIN_SPLIT_KEYS);
        let splits = count.div_ceil(split_keys);
        let partials = output.buffer.allocate(4 * rows * splits * (op.head_size + 2), self.name());
        B::launch(Launch {
            program: &SPLIT,
            defines: [&any_element_type(op.dtype)[..], &[("HEAD", op.head_size)]].concat(),
            blocks: (rows * splits).div_ceil(BLOCK_WARPS),
            threads: 32 * BLOCK_WARPS,
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[
                &queries.buffer,
                &keys.buffer,
                &values.buffer,
                &visibility.buffer,
                &partials,
            ],
            problem: cast_slice(&[SplitProblem {
                tokens: op.tokens as i64,
                heads: op.heads as i64,
                kv_heads: op.kv_heads as i64,
                first_slot: visible.slots.start as i64,
                keys: count as i64,
                split_keys: split_keys as i64,
                splits: splits as i64,
                branch_start: visible.branch_start as i64,
                query_stride: queries.strides[0] as i64,
                visibility_stride: visibility.strides[0] as i64,
                cached_keys: CacheStrides::of(keys),
                cached_values: CacheStrides::of(values),
                scale: visible.scale,
            }]),
        });
        B::launch(Launch {
            program: &JOIN,
            defines: [&any_element_type(op.dtype)[..], &[("HAS_SINKS", sinks.is_some().into())]]
                .concat(),
            blocks: rows,
            threads: op.head_size.max(MAX_SPLITS).next_multiple_of(32),
            shared_bytes: 0,
            maps: Vec::new(),
            buffers: &[&partials, &sinks.unwrap_or(queries).buffer, &output.buffer],
            problem: cast_slice(&[JoinProblem {
                heads: op.heads as i64,
                head_size: op.head_size as i64,
                splits: splits as i64,
                output_stride: output.strides[0] as i64,
            }]),
        });
    }
}

impl Described for CachedAttention {
    fn name(&self) -> &'static str {
        if self.op.visible.is_some() { "cached_attention" } else { STORE.entry_point }
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let heads = Output::padded([self.op.tokens, self.op.heads * self.op.head_size], dtype);
        vec![heads, Output::InPlace(3), Output::InPlace(4)]
    }
}
