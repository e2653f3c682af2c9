//! Launches `attention_wgmma.cu` or `attention_mma.cu`.

use std::sync::LazyLock;

use burn_backend::ops::AttentionModuleOptions;
use burn_backend::{DType, Shape, TensorMetadata};

use super::launch::{AMPERE, COMMON, HOPPER, Launch, Program, SHARED_OVERHEAD};
use super::operand::{broadcast_strides, in_rows, tensor_map};
use super::{Card, Kernel, Tensor, are_halves, is_in_range};

const SOFTMAX: &str = include_str!("attention.cuh");
static WGMMA: LazyLock<Program> = LazyLock::new(|| {
    Program::new("attention_wgmma", &[COMMON, HOPPER, SOFTMAX, include_str!("attention_wgmma.cu")])
});
static MMA: LazyLock<Program> = LazyLock::new(|| {
    Program::new("attention_mma", &[COMMON, AMPERE, SOFTMAX, include_str!("attention_mma.cu")])
});

const TILE_QUERIES: usize = 128;
/// The shared memory that the driver keeps for each block.
const DRIVER_SHARED_BYTES: usize = 1024;

#[derive(Debug)]
pub(super) struct Attention {
    /// Batch, heads, queries and head size.
    output: [usize; 4],
    scale: f32,
    is_causal: bool,
    has_bias: bool,
    card: Card,
}

impl Attention {
    pub fn covering<T: TensorMetadata>(
        card: Card,
        operands: [&T; 3],
        mask: Option<&impl TensorMetadata>,
        bias: Option<&T>,
        options: &AttentionModuleOptions,
    ) -> Option<Self> {
        let dims = |shape: Shape| <[usize; 4]>::try_from(&shape[..]).ok();
        let output @ [batch, heads, queries, head] = dims(operands[0].shape())?;
        let keys = dims(operands[1].shape())?[2];
        let is_broadcast = |found: &[usize], to: &[usize]| {
            found.len() == to.len()
                && found.iter().zip(to).all(|(found, to)| found == to || *found == 1)
        };
        let has_keys = |it: &&T| {
            dims(it.shape()).is_some_and(|it| {
                is_broadcast(&it[..2], &[batch, heads]) && it[2..] == [keys, head]
            })
        };
        let fits_scores = |shape: Shape| is_broadcast(&shape, &[batch, heads, queries, keys]);
        let scale = options.scale.unwrap_or((head as f64).sqrt().recip()) as f32;
        let is_covered = are_halves(operands)
            && [64, 128].contains(&head)
            && operands[1..].iter().all(has_keys)
            && options.softcap.is_none()
            && mask.is_none_or(|it| fits_scores(it.shape()) && [1, 4].contains(&it.dtype().size()))
            && bias.is_none_or(|it| {
                fits_scores(it.shape()) && [operands[0].dtype(), DType::F32].contains(&it.dtype())
            })
            && is_in_range(batch * heads * queries.div_ceil(TILE_QUERIES));
        is_covered.then(|| Self {
            output,
            scale,
            is_causal: options.is_causal,
            has_bias: bias.is_some(),
            card,
        })
    }

    fn program(&self) -> &'static LazyLock<Program> {
        if self.card.has_wgmma { &WGMMA } else { &MMA }
    }

    /// The keys in a tile, and how many tiles of keys and of values are held at once.
    pub fn tiling(&self) -> (usize, usize) {
        if self.card.has_wgmma {
            return (128, 2);
        }
        // With only four warps each, two blocks must share a multiprocessor to keep it busy.
        let fits_twice =
            2 * (self.shared_bytes(64, 1) + DRIVER_SHARED_BYTES) <= self.card.shared_bytes;
        (if fits_twice { 64 } else { 32 }, 1)
    }

    pub fn shared_bytes(&self, tile_keys: usize, stages: usize) -> usize {
        let tiles = 2 * self.output[3] * (TILE_QUERIES + 2 * stages * tile_keys);
        tiles + if self.card.has_wgmma { SHARED_OVERHEAD } else { 1024 }
    }
}

impl Kernel for Attention {
    fn name(&self) -> &'static str {
        self.program().entry_point
    }

    fn output_shape(&self) -> Shape {
        self.output.into()
    }

    /// Models go on to join each query's heads, which this order lets them do without a copy.
    fn output_strides(&self) -> Vec<usize> {
        let [_, heads, queries, head] = self.output;
        vec![queries * heads * head, head, heads * head, 1]
    }

    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor) {
        let mut inputs = inputs.into_iter();
        let [query, key, value] = [(); 3]
            .map(|()| in_rows(inputs.next().expect("attention has three operands"), self.name()));
        let bias = self.has_bias.then(|| inputs.next()).flatten();
        let mask = inputs.next();

        let ([batch, heads, queries, head], (tile_keys, stages)) = (self.output, self.tiling());
        let element_bytes = |it: &Option<Tensor>| it.as_ref().map_or(0, |it| it.dtype.size());
        // The kernel does not read an operand that is absent.
        let [mask_buffer, bias_buffer] = [&mask, &bias].map(|it| it.as_ref().unwrap_or(&query));
        let buffers = [&query, &key, &value, mask_buffer, bias_buffer, output];
        let sizes = [heads, queries, key.meta.shape()[2]].map(|it| it as u64);
        let strides = buffers[..5].iter().flat_map(|it| broadcast_strides(it)).map(|it| it as u64);
        let scale = f64::from(self.scale).to_bits();
        let maps = || {
            vec![
                tensor_map(&query, TILE_QUERIES),
                tensor_map(&key, tile_keys),
                tensor_map(&value, tile_keys),
            ]
        };
        let has_wgmma = self.card.has_wgmma;
        Launch {
            program: self.program(),
            dtype: query.dtype,
            parameters: vec![
                ("HEAD", head),
                ("TILE_KEYS", tile_keys),
                ("STAGES", stages),
                ("IS_CAUSAL", self.is_causal.into()),
                ("MASK_BYTES", element_bytes(&mask)),
                ("BIAS_BYTES", element_bytes(&bias)),
                ("IS_SCALE_POSITIVE", (self.scale >= f32::MIN_POSITIVE).into()),
            ],
            blocks: batch * heads * queries.div_ceil(TILE_QUERIES),
            threads: if has_wgmma { 384 } else { 128 },
            shared_bytes: self.shared_bytes(tile_keys, stages),
            maps: if has_wgmma { maps() } else { Vec::new() },
            buffers: &buffers[if has_wgmma { 3 } else { 0 }..],
            problem: sizes.into_iter().chain([scale]).chain(strides).collect(),
        }
        .run();
    }
}
