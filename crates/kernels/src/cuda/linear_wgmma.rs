//! Launches `linear_wgmma.cu`.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::Buffer;
use super::launch::{COMMON, HOPPER, Launch, Program, SHARED_OVERHEAD, element_type};
use super::linear::{Matmul, Tile};

pub(super) const NAME: &str = "linear_wgmma";
pub(super) static PROGRAM: Program =
    Program::new(NAME, &[COMMON, HOPPER, include_str!("linear_wgmma.cu")]);

pub(super) const TILES: [Tile; 3] = [
    Tile { rows: 128, columns: 256, warp: [16, 256], step_bytes: 128, stages: 4, cost: 100 },
    Tile { rows: 128, columns: 128, warp: [16, 128], step_bytes: 128, stages: 6, cost: 58 },
    Tile { rows: 64, columns: 64, warp: [16, 64], step_bytes: 128, stages: 12, cost: 33 },
];
/// The heights of the boxes that the weight is read in and the output is written in.
const WEIGHT_BOX: usize = 64;
const OUTPUT_BOX: usize = 16;
const BOX_ROW_BYTES: usize = 128;
/// One more warpgroup copies.
const PRODUCER_THREADS: usize = 128;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Problem {
    rows: i64,
    columns: i64,
    k: i64,
    bias_stride: i64,
    second_k: i64,
    scale: f64,
}

pub(super) fn launch<B: Buffer>(matmul: Matmul<B>, multiprocessors: usize) {
    let Matmul { tile, input, weight, second, scale, bias, output } = &matmul;
    let is_row_major = !weight.transposed().has_aligned_rows();
    let weight = weight.as_stored_matrix(!is_row_major, NAME);
    let mut maps = vec![input.map(tile.rows), weight.map(WEIGHT_BOX), output.map(OUTPUT_BOX)];
    if let Some((input, weight)) = second {
        let weight = weight.as_stored_matrix(!is_row_major, NAME);
        maps.extend([input.map(tile.rows), weight.map(WEIGHT_BOX)]);
    }

    let (rows, columns) = (input.shape[0], output.shape[1]);
    let box_rows = tile.stages * (tile.rows + tile.columns) + 2 * tile.rows;
    let own_defines = vec![("IS_ROW_MAJOR", is_row_major.into()), element_type(input.dtype)];
    B::launch(Launch {
        program: &PROGRAM,
        defines: [matmul.defines(), own_defines].concat(),
        blocks: tile.count(rows, columns).min(multiprocessors),
        threads: tile.threads() + PRODUCER_THREADS,
        shared_bytes: box_rows * BOX_ROW_BYTES + SHARED_OVERHEAD,
        maps,
        buffers: &[&bias.as_ref().unwrap_or(input).buffer],
        problem: cast_slice(&[Problem {
            rows: rows as i64,
            columns: columns as i64,
            k: input.shape[1] as i64,
            bias_stride: bias.as_ref().map_or(0, |bias| bias.strides[0] as i64),
            second_k: second.as_ref().map_or(0, |(input, _)| input.shape[1] as i64),
            scale: scale.unwrap_or(1.0),
        }]),
    });
}
