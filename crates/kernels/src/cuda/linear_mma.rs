//! Launches `linear_mma.cu`.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::Buffer;
use super::launch::{Launch, any_element_type};
use super::linear::{Matmul, Tile};
use super::weights::{Matrix, Product, describe, is_aligned};

pub(super) const NAME: &str = "linear_mma";
pub(super) const PRODUCT: Product =
    Product { entry_point: NAME, files: &[include_str!("linear_mma.cu")] };

/// Each fits the 99 KiB that an RTX card gives a block. The costs come from NVIDIA's figures for the
/// RTX 30, 40 and 50, whose multiprocessors all make 256 multiply-adds a cycle with sums in f32. At
/// that rate the tiles load 6, 8 and 16 bytes a cycle, and the last is more than L2 gives each.
pub(super) const TILES: [Tile; 3] = [
    Tile { rows: 256, columns: 128, warp: [64, 64], step_bytes: 64, stages: 4, cost: 100 },
    Tile { rows: 128, columns: 128, warp: [32, 64], step_bytes: 128, stages: 3, cost: 54 },
    Tile { rows: 64, columns: 64, warp: [32, 32], step_bytes: 128, stages: 3, cost: 19 },
];
/// Each tile of rows decodes a packed weight anew, so with more rows one expansion costs less. The
/// two are level at about 1,200 rows on an H200, and by their figures at 1,800 to 4,300 on RTX cards.
pub(super) const MAX_DECODING_ROWS: usize = 2048;
const ALIGNMENT_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    rows: i64,
    columns: i64,
    k: i64,
    input_stride: i64,
    output_stride: i64,
    bias_stride: i64,
    matrix: Matrix,
    second_k: i64,
    second_input_stride: i64,
    second_weight_stride: i64,
    scale: f64,
}

pub(super) fn launch<B: Buffer>(matmul: Matmul<B>) {
    let Matmul { tile, input, weight, second, scale, bias, output } = &matmul;
    let (stored, layout) = weight.as_weight(NAME);
    let (matrix, mut defines) = describe(&layout, stored.offset());
    let is_decoded = layout.codec.is_some() || !is_aligned(&layout, stored.offset());
    defines.extend(matmul.defines().into_iter().chain(any_element_type(input.dtype)).chain([
        ("WARP_TILE_ROWS", tile.warp[0]),
        ("WARP_TILE_COLUMNS", tile.warp[1]),
        ("STEP_BYTES", tile.step_bytes),
        ("IS_DECODED", is_decoded.into()),
        (
            "HAS_WHOLE_STEPS",
            (layout.shape[0] * input.dtype.size()).is_multiple_of(tile.step_bytes).into(),
        ),
    ]));

    let second_weight =
        second.as_ref().map(|(_, it)| it.as_stored_matrix(layout.runs_along_inputs(), NAME));
    // The input stands in for each operand that the kernel will not read.
    let [second_input, second_weight, bias] =
        [second.as_ref().map(|it| &it.0), second_weight.as_ref(), bias.as_ref()]
            .map(|it| it.unwrap_or(input));
    let (rows, [k, columns]) = (input.shape[0], layout.shape);
    B::launch(Launch {
        program: PRODUCT.program(layout.codec),
        defines,
        blocks: tile.count(rows, columns),
        threads: tile.threads(),
        shared_bytes: tile.stages * (tile.rows + tile.columns) * tile.step_bytes + ALIGNMENT_BYTES,
        maps: Vec::new(),
        buffers: &[
            &input.buffer,
            &stored,
            &second_input.buffer,
            &second_weight.buffer,
            &bias.buffer,
            &output.buffer,
        ],
        problem: cast_slice(&[Problem {
            rows: rows as i64,
            columns: columns as i64,
            k: k as i64,
            input_stride: input.strides[0] as i64,
            output_stride: output.strides[0] as i64,
            bias_stride: bias.strides[0] as i64,
            matrix,
            second_k: second_input.shape[1] as i64,
            second_input_stride: second_input.strides[0] as i64,
            second_weight_stride: second_weight.strides[0] as i64,
            scale: scale.unwrap_or(1.0),
        }]),
    });
}
