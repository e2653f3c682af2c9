//! A few rows times a packed weight, which is decoded in registers and never expanded.
//!
//! A unit takes a *piece* of a stored row: the 8 or 16 values that `read_values` gives. Sums run in
//! f32, in an order that depends only on the number of inputs, so tiles change no bit.

use cubecl::prelude::*;

use super::kernel::{Geometry, Sections, read_values};
use super::{Buffer, cubecl, lane_of, shared_floats};
use crate::product::{LANES, TEAM, TEAMS, piece_len};
use crate::recipe::{Recipe, UNITS_IN_A_CUBE};

/// A `WeightLayout`, by its stored rows.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Matrix {
    first: u32,
    pitch: u32,
    inputs: u32,
    outputs: u32,
    pieces_in_a_row: u32,
}

/// Where in its row a piece starts. Two pieces with two runs take turns in 32 values.
#[cube]
fn start_of(piece: u32, #[comptime] recipe: Recipe) -> u32 {
    if comptime!(recipe.vectors_of_a_unit() == 2) {
        (piece / 2 * 4 + piece % 2) * LANES
    } else {
        piece * LANES
    }
}

/// How far the value `index` of a piece lies from its start.
fn offset_of(index: u32) -> u32 {
    index / LANES * 2 * LANES + index % LANES
}

/// A stored row has one output's weights. A team takes one such row, for every row of the input.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub(super) fn along_inputs<N: Size>(
    stored: &Buffer<u32>,
    stored_vectors: &Buffer<Vector<u32, N>>,
    points: &Buffer<u32>,
    input: &Buffer<f32>,
    input_quads: &Buffer<Vector<f32, N>>,
    output: &mut Buffer<f32>,
    geometry: &Geometry,
    sections: &Sections,
    matrix: &Matrix,
    #[comptime] recipe: Recipe,
    #[comptime] rows: u32,
) {
    let len = comptime!(piece_len(recipe));
    let (team, member) = (UNIT_POS / TEAM, UNIT_POS % TEAM);
    let column = CUBE_POS as u32 * TEAMS + team;
    let mut values = Array::<u32>::new(comptime!(len as usize));
    let mut sums = Array::<f32>::new(comptime!(rows as usize));
    #[unroll]
    for row in 0..rows {
        sums[row as usize] = 0.0;
    }
    let pieces = select(column < matrix.outputs, matrix.pieces_in_a_row, 0u32);
    for piece in range_stepped(member, pieces, TEAM) {
        let start = start_of(piece, recipe);
        let first = matrix.first + column * matrix.pitch + start;
        read_values(stored, stored_vectors, points, first, geometry, sections, &mut values, recipe);
        #[unroll]
        for row in 0..rows {
            let at = row * matrix.inputs + start;
            #[unroll]
            for quad in 0..comptime!(len / 4) {
                let offset = comptime!(offset_of(4 * quad));
                if comptime!(recipe.is_aligned) {
                    let x = input_quads[((at + offset) / 4) as usize];
                    #[unroll]
                    for lane in 0..4u32 {
                        let value = f32::reinterpret(values[(4 * quad + lane) as usize]);
                        sums[row as usize] +=
                            value * lane_of::<f32, N>(x, comptime!(lane as usize));
                    }
                } else {
                    #[unroll]
                    for lane in 0..4u32 {
                        if start + offset + lane < matrix.inputs {
                            let value = f32::reinterpret(values[(4 * quad + lane) as usize]);
                            sums[row as usize] += value * input[(at + offset + lane) as usize];
                        }
                    }
                }
            }
        }
    }
    let total = join(&sums, team, member, rows);
    if member < rows && column < matrix.outputs {
        output[(member * matrix.outputs + column) as usize] = total;
    }
}

/// A stored row has one input's weights. A team takes one piece of every such row, for one row of the
/// input. Neighbouring units are in different teams, so that they read neighbouring bytes.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub(super) fn along_outputs<N: Size>(
    stored: &Buffer<u32>,
    stored_vectors: &Buffer<Vector<u32, N>>,
    points: &Buffer<u32>,
    input: &Buffer<f32>,
    output: &mut Buffer<f32>,
    geometry: &Geometry,
    sections: &Sections,
    matrix: &Matrix,
    #[comptime] recipe: Recipe,
) {
    let len = comptime!(piece_len(recipe));
    let (team, member) = (UNIT_POS % TEAMS, UNIT_POS / TEAMS);
    let cubes_in_a_row = matrix.pieces_in_a_row.div_ceil(TEAMS);
    let row = CUBE_POS as u32 / cubes_in_a_row;
    let piece = CUBE_POS as u32 % cubes_in_a_row * TEAMS + team;
    let start = start_of(piece, recipe);
    let mut values = Array::<u32>::new(comptime!(len as usize));
    let mut sums = Array::<f32>::new(comptime!(len as usize));
    #[unroll]
    for index in 0..len {
        sums[index as usize] = 0.0;
    }
    let has_work = piece < matrix.pieces_in_a_row && row * matrix.inputs < input.len() as u32;
    for at in range_stepped(member, select(has_work, matrix.inputs, 0u32), TEAM) {
        let first = matrix.first + at * matrix.pitch + start;
        read_values(stored, stored_vectors, points, first, geometry, sections, &mut values, recipe);
        let x = input[(row * matrix.inputs + at) as usize];
        #[unroll]
        for index in 0..len {
            sums[index as usize] += f32::reinterpret(values[index as usize]) * x;
        }
    }
    let total = join(&sums, team, member, len);
    let column = start + member / LANES * 2 * LANES + member % LANES;
    if has_work && member < len && column < matrix.outputs {
        output[(row * matrix.outputs + column) as usize] = total;
    }
}

/// Adds up each of a team's `count` sums, and gives the nth total to its nth member. Shared memory
/// does it, as not every device has subgroups.
#[cube]
fn join(sums: &Array<f32>, team: u32, member: u32, #[comptime] count: u32) -> f32 {
    let mut shared = shared_floats(comptime!((count * UNITS_IN_A_CUBE) as usize));
    #[unroll]
    for index in 0..count {
        shared[((team * TEAM + member) * count + index) as usize] = sums[index as usize];
    }
    sync_cube();
    let mut total = 0f32;
    if member < count {
        for other in 0..TEAM {
            total += shared[((team * TEAM + other) * count + member) as usize];
        }
    }
    total
}
