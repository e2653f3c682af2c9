//! Launches `attention_wgmma.cu` or `attention_mma.cu`.

use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::launch::{AMPERE, COMMON, HOPPER, Launch, Program, SHARED_OVERHEAD, element_type};
use super::{Buffer, Described, Output, Tensor};
use crate::op::{are_half_precision, fits_an_int};
use crate::{AttentionOp, Card, Spec};

const SOFTMAX: &str = include_str!("attention.cuh");
pub(super) static WGMMA: Program =
    Program::new("attention_wgmma", &[COMMON, HOPPER, SOFTMAX, include_str!("attention_wgmma.cu")]);
pub(super) static MMA: Program =
    Program::new("attention_mma", &[COMMON, AMPERE, SOFTMAX, include_str!("attention_mma.cu")]);

/// With larger heads, registers hold the outputs of only half as many queries, and no `wgmma` runs.
const MAX_SMALL_HEAD: usize = 128;
/// A block computes at most so many of a head's values.
const MAX_PART: usize = 256;
/// The shared memory that the driver reserves for each block.
const DRIVER_SHARED_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    heads: i64,
    queries: i64,
    keys: i64,
    window: i64,
    scale: f64,
    query: Strides,
    key: Strides,
    value: Strides,
    mask: Strides,
    bias: Strides,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Strides {
    batch: i64,
    head: i64,
    row: i64,
    column: i64,
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    /// Batch, heads, queries and head size.
    pub output: [usize; 4],
    scale: f32,
    is_causal: bool,
    window: Option<usize>,
    has_bias: bool,
    has_sinks: bool,
    card: Card,
}

impl Attention {
    pub fn new(card: Card, op: &AttentionOp) -> Option<Self> {
        let AttentionOp { query, key, value, mask, bias, .. } = op;
        let dims = |it: &Spec| <[usize; 4]>::try_from(&*it.shape).ok();
        let (output @ [batch, heads, queries, head], [_, _, keys, _]) = (dims(query)?, dims(key)?);
        let broadcasts = |found: &[usize], to: &[usize]| {
            found.len() == to.len()
                && found.iter().zip(to).all(|(found, to)| found == to || *found == 1)
        };
        let has_keys = |it: &Spec| {
            dims(it)
                .is_some_and(|it| broadcasts(&it[..2], &[batch, heads]) && it[2..] == [keys, head])
        };
        let fits_scores = |it: &Spec| broadcasts(&it.shape, &[batch, heads, queries, keys]);
        let is_covered = are_half_precision([query, key, value])
            && [64, 128, 256, 512].contains(&head)
            && has_keys(key)
            && has_keys(value)
            && op.softcap.is_none()
            && mask.iter().all(|it| fits_scores(it) && [1, 4].contains(&it.dtype.size()))
            && bias
                .iter()
                .all(|it| fits_scores(it) && [query.dtype, DType::F32].contains(&it.dtype))
            && (op.window.is_none() || op.is_causal);
        let scale = op.scale.unwrap_or((head as f64).sqrt().recip()) as f32;
        let (is_causal, has_bias, has_sinks) = (op.is_causal, bias.is_some(), op.has_sinks);
        let card = Card { has_wgmma: card.has_wgmma && head <= MAX_SMALL_HEAD, ..card };
        let window = op.window.filter(|&it| it < keys);
        let kernel = Self { output, scale, is_causal, window, has_bias, has_sinks, card };
        (is_covered && fits_an_int(kernel.blocks())).then_some(kernel)
    }

    fn tile_queries(&self) -> usize {
        if self.output[3] <= MAX_SMALL_HEAD { 128 } else { 64 }
    }

    fn blocks(&self) -> usize {
        let [batch, heads, queries, head] = self.output;
        batch * heads * queries.div_ceil(self.tile_queries()) * head.div_ceil(MAX_PART)
    }

    /// The keys in a tile, and how many tiles of keys and of values are in shared memory at once.
    pub fn tiling(&self) -> (usize, usize) {
        if self.card.has_wgmma {
            return (128, 2);
        }
        // With only four warps each, two blocks must share a multiprocessor to keep it busy.
        let fits_twice = |&keys: &usize| {
            2 * (self.shared_bytes(keys, 1) + DRIVER_SHARED_BYTES) <= self.card.shared_bytes
        };
        ([64, 32].into_iter().find(fits_twice).unwrap_or(16), 1)
    }

    pub fn shared_bytes(&self, tile_keys: usize, stages: usize) -> usize {
        let (head, part) = (self.output[3], self.output[3].min(MAX_PART));
        let tiles = 2 * (head * self.tile_queries() + (head + part) * stages * tile_keys);
        tiles + if self.card.has_wgmma { SHARED_OVERHEAD } else { 1024 }
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let [query, key, value] = [(); 3]
            .map(|()| inputs.next().expect("attention has three operands").in_rows(self.name()));
        let bias = self.has_bias.then(|| inputs.next()).flatten();
        let sinks =
            self.has_sinks.then(|| inputs.next()).flatten().map(|it| it.in_rows(self.name()));
        let mask = inputs.next();
        let [mask_bytes, bias_bytes] =
            [&mask, &bias].map(|it| it.as_ref().map_or(0, |it| it.dtype.size()));
        // The kernel does not read an operand that is absent, so any tensor can stand in for it.
        let [mask, bias, sinks] = [&mask, &bias, &sinks].map(|it| it.as_ref().unwrap_or(&query));
        let strides = |tensor: &Tensor<B>| {
            let [batch, head, row, column] =
                [0, 1, 2, 3].map(|it| tensor.broadcast_stride(it) as i64);
            Strides { batch, head, row, column }
        };

        let ([_, heads, queries, head], (tile_keys, stages)) = (self.output, self.tiling());
        let buffers = [&query, &key, &value, mask, bias, sinks, output].map(|it| &it.buffer);
        let maps = match self.card.has_wgmma {
            true => vec![query.map(self.tile_queries()), key.map(tile_keys), value.map(tile_keys)],
            false => Vec::new(),
        };
        B::launch(Launch {
            program: self.program(),
            defines: vec![
                ("HEAD", head),
                ("TILE_QUERIES", self.tile_queries()),
                ("TILE_KEYS", tile_keys),
                ("STAGES", stages),
                ("IS_CAUSAL", self.is_causal.into()),
                ("HAS_WINDOW", self.window.is_some().into()),
                ("HAS_SINKS", self.has_sinks.into()),
                ("MASK_BYTES", mask_bytes),
                ("BIAS_BYTES", bias_bytes),
                ("IS_SCALE_POSITIVE", (self.scale >= f32::MIN_POSITIVE).into()),
                element_type(query.dtype),
            ],
            blocks: self.blocks(),
            threads: if self.card.has_wgmma { 384 } else { 128 },
            shared_bytes: self.shared_bytes(tile_keys, stages),
            buffers: &buffers[maps.len()..],
            maps,
            problem: cast_slice(&[Problem {
                heads: heads as i64,
                queries: queries as i64,
                keys: key.shape[2] as i64,
                window: self.window.unwrap_or(0) as i64,
                scale: self.scale.into(),
                query: strides(&query),
                key: strides(&key),
                value: strides(&value),
                mask: strides(mask),
                bias: strides(bias),
            }]),
        });
    }

    fn program(&self) -> &'static Program {
        if self.card.has_wgmma { &WGMMA } else { &MMA }
    }
}

impl Described for Attention {
    fn name(&self) -> &'static str {
        self.program().entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        let [_, heads, queries, head] = self.output;
        // Models go on to join each query's heads, which this order lets them do without a copy.
        let strides = vec![queries * heads * head, head, heads * head, 1];
        vec![Output::New { spec: Spec { shape: self.output.into(), dtype }, strides }]
    }
}
