//! Prepares a pass's heads for attention, in f32. Queries and keys are normed and rotated, and keys
//! and values go into the KV cache. A unit takes one value.

use burn_offload_kernels::CachedAttentionOp;
use cubecl::prelude::*;

use super::{Buffer, Tensor, cubecl};

const UNITS: u32 = 256;

#[derive(CubeLaunch, CubeType)]
struct Problem {
    heads: u32,
    /// Zero if only the queries are to be prepared.
    kv_heads: u32,
    size: u32,
    pairs: u32,
    capacity: u32,
    first_slot: u32,
    epsilon: f32,
    value_epsilon: f32,
    gain_offset: f32,
}

/// Takes the op's operands up to its rotation, and gives the queries and the two caches.
pub(super) fn launch<'a>(
    op: &CachedAttentionOp,
    inputs: &mut impl Iterator<Item = &'a Tensor>,
) -> [Tensor; 3] {
    let mut next = || inputs.next().expect("the op has these operands");
    let [queries, keys, values, cached_keys, cached_values] = [(); 5].map(|()| next());
    // An absent operand is not read, so any tensor can stand in for it.
    let present = [op.norm.is_some(), op.norm.is_some(), op.has_rotation];
    let [query_gain, key_gain, rotation] = present.map(|it| if it { next() } else { queries });
    let (client, output, cube) = (&queries.client, queries.empty_like(), CubeDim::new_1d(UNITS));
    let kv_heads = op.first_slot.map_or(0, |_| op.kv_heads);
    let units = op.tokens * (op.heads + 2 * kv_heads) * op.head_size;
    let problem = ProblemLaunch::new(
        op.heads as u32,
        kv_heads as u32,
        op.head_size as u32,
        if op.has_rotation { rotation.shape[1] as u32 / 2 } else { 0 },
        cached_keys.shape[1] as u32,
        op.first_slot.unwrap_or(0) as u32,
        op.norm.map_or(0.0, |it| it.epsilon as f32),
        op.value_epsilon.unwrap_or(0.0) as f32,
        op.norm.is_some_and(|it| it.adds_one).into(),
    );
    store_keys::launch(
        client,
        cubecl::calculate_cube_count_elemwise(client, units, cube),
        cube,
        queries.argument(),
        keys.argument(),
        values.argument(),
        query_gain.argument(),
        key_gain.argument(),
        rotation.argument(),
        cached_keys.argument(),
        cached_values.argument(),
        output.argument(),
        problem,
        op.norm.is_some(),
        op.value_epsilon.is_some(),
    );
    [output, cached_keys.clone(), cached_values.clone()]
}

#[cube(launch)]
#[allow(clippy::too_many_arguments)]
fn store_keys(
    queries: &Buffer<f32>,
    keys: &Buffer<f32>,
    values: &Buffer<f32>,
    query_gain: &Buffer<f32>,
    key_gain: &Buffer<f32>,
    rotation: &Buffer<f32>,
    cached_keys: &mut Buffer<f32>,
    cached_values: &mut Buffer<f32>,
    output: &mut Buffer<f32>,
    problem: &Problem,
    #[comptime] has_norms: bool,
    #[comptime] has_value_norm: bool,
) {
    let (heads, kv_heads, size) = (problem.heads, problem.kv_heads, problem.size);
    let (row, column) = (ABSOLUTE_POS as u32 / size, ABSOLUTE_POS as u32 % size);
    let (token, head) = (row / (heads + 2 * kv_heads), row % (heads + 2 * kv_heads));
    if token * heads * size >= queries.len() as u32 {
        terminate!();
    }
    if head < heads {
        let first = (token * heads + head) * size;
        output[(first + column) as usize] =
            prepared(queries, query_gain, rotation, problem, token, first, column, has_norms);
    } else {
        let kv_head = (head - heads) % kv_heads;
        let first = (token * kv_heads + kv_head) * size;
        let to =
            ((kv_head * problem.capacity + problem.first_slot + token) * size + column) as usize;
        if head < heads + kv_heads {
            cached_keys[to] =
                prepared(keys, key_gain, rotation, problem, token, first, column, has_norms);
        } else {
            let mut value = values[(first + column) as usize];
            if has_value_norm {
                value /= rms(values, first, size, problem.value_epsilon);
            }
            cached_values[to] = value;
        }
    }
}

/// One value of the head that starts at `first`. A token's row of `rotation` has the cosines of a
/// head's pairs, and then their sines. The values after the last pair do not turn.
#[cube]
#[allow(clippy::too_many_arguments)]
fn prepared(
    heads: &Buffer<f32>,
    gain: &Buffer<f32>,
    rotation: &Buffer<f32>,
    problem: &Problem,
    token: u32,
    first: u32,
    column: u32,
    #[comptime] has_norms: bool,
) -> f32 {
    let pairs = problem.pairs;
    let is_first = column < pairs;
    let partner = select(is_first, column + pairs, column - pairs);
    let mut own = heads[(first + column) as usize];
    let mut other = heads[(first + partner) as usize];
    if has_norms {
        let rms = rms(heads, first, problem.size, problem.epsilon);
        own = own / rms * (gain[column as usize] + problem.gain_offset);
        other = other / rms * (gain[partner as usize] + problem.gain_offset);
    }
    if column < 2 * pairs {
        let at = 2 * pairs * token + select(is_first, column, partner);
        let (cosine, sine) = (rotation[at as usize], rotation[(at + pairs) as usize]);
        own = own * cosine + other * select(is_first, -sine, sine);
    }
    own
}

#[cube]
fn rms(heads: &Buffer<f32>, first: u32, size: u32, epsilon: f32) -> f32 {
    let mut squares = 0f32;
    for at in first..first + size {
        squares += heads[at as usize] * heads[at as usize];
    }
    f32::sqrt(squares / size as f32 + epsilon)
}
