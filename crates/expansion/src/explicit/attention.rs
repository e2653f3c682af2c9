//! Attention of a few queries over a KV cache, in f32. The keys are split so that they fill the GPU,
//! and a second launch joins the splits.

use burn_offload_kernels::{CachedAttentionOp, VisibleKeys};
use cubecl::prelude::*;

use super::{Buffer, Tensor, cubecl, shared_floats};

/// The keys of a split, and the units of a cube.
const SPLIT: u32 = 64;
/// With more tokens, Burn's matmuls are faster.
const MAX_TOKENS: usize = 8;
/// WebGPU's limit for each axis of a launch.
const MAX_CUBES: usize = u16::MAX as usize;
const MAX_PARTIALS: usize = 16 << 20;
/// The score of a hidden key. WGSL has no infinity.
const HIDDEN: f32 = -1e30;

/// Keys are counted from `first_slot`.
#[derive(CubeLaunch, CubeType)]
struct Problem {
    heads: u32,
    kv_heads: u32,
    size: u32,
    capacity: u32,
    first_slot: u32,
    keys: u32,
    branch_start: u32,
    scale: f32,
}

pub(super) fn covers(op: &CachedAttentionOp, visible: &VisibleKeys) -> bool {
    let [splits, rows] = cubes(op, visible);
    op.tokens <= MAX_TOKENS
        && splits.max(rows) <= MAX_CUBES
        && splits * rows * (op.head_size + 2) <= MAX_PARTIALS
}

/// One for each split of each head of each token.
fn cubes(op: &CachedAttentionOp, visible: &VisibleKeys) -> [usize; 2] {
    [visible.slots.len().div_ceil(SPLIT as usize), op.tokens * op.heads]
}

pub(super) fn launch(
    (op, visible): (&CachedAttentionOp, &VisibleKeys),
    [queries, keys, values]: &[Tensor; 3],
    visibility: &Tensor,
    sinks: Option<&Tensor>,
) -> Tensor {
    let ([splits, rows], cube) = (cubes(op, visible), CubeDim::new_1d(SPLIT));
    let (client, partials) = (&queries.client, queries.empty(vec![rows, splits, op.head_size + 2]));
    let problem = ProblemLaunch::new(
        op.heads as u32,
        op.kv_heads as u32,
        op.head_size as u32,
        keys.shape[1] as u32,
        visible.slots.start as u32,
        visible.slots.len() as u32,
        visible.branch_start as u32,
        visible.scale as f32,
    );
    attention_split::launch(
        client,
        CubeCount::new_2d(splits as u32, rows as u32),
        cube,
        queries.argument(),
        keys.argument(),
        values.argument(),
        visibility.argument(),
        partials.argument(),
        problem,
    );
    let output = queries.empty_like();
    attention_join::launch(
        client,
        CubeCount::new_1d(rows as u32),
        cube,
        partials.argument(),
        sinks.unwrap_or(queries).argument(),
        output.argument(),
        splits as u32,
        op.head_size as u32,
        sinks.is_some(),
    );
    output
}

/// Each cube writes its unnormalized output, then its largest score and the sum of its weights.
///
/// A token's row of `visibility` has the start and the end of a range of keys that it sees. A flag
/// for each key from `branch_start` on follows, which is not zero if it sees that key too.
#[cube(launch)]
fn attention_split(
    queries: &Buffer<f32>,
    keys: &Buffer<f32>,
    values: &Buffer<f32>,
    visibility: &Buffer<f32>,
    partials: &mut Buffer<f32>,
    problem: &Problem,
) {
    let (row, size, first_key) = (CUBE_POS_Y, problem.size, CUBE_POS_X * SPLIT);
    let kv_head = row % problem.heads / (problem.heads / problem.kv_heads);
    let first = (kv_head * problem.capacity + problem.first_slot + first_key) * size;
    let sight = (row / problem.heads * (2 + problem.keys - problem.branch_start)) as usize;

    let key = first_key + UNIT_POS;
    let mut is_visible = key >= visibility[sight] as u32 && key < visibility[sight + 1] as u32;
    if key >= problem.branch_start && key < problem.keys {
        is_visible =
            is_visible || visibility[sight + (2 + key - problem.branch_start) as usize] != 0.0;
    }
    let mut dot = 0f32;
    for column in 0..select(is_visible, size, 0u32) {
        dot += queries[(row * size + column) as usize]
            * keys[(first + UNIT_POS * size + column) as usize];
    }
    let score = select(is_visible, dot * problem.scale, HIDDEN);
    let mut scores = shared_floats(SPLIT as usize);
    scores[UNIT_POS as usize] = score;
    sync_cube();
    let mut peak = score;
    for other in 0..SPLIT {
        peak = f32::max(peak, scores[other as usize]);
    }
    let mut weights = shared_floats(SPLIT as usize);
    weights[UNIT_POS as usize] = select(is_visible, f32::exp(score - peak), 0f32);
    sync_cube();

    let to = (row * CUBE_COUNT_X + CUBE_POS_X) * (size + 2);
    let count = u32::min(SPLIT, problem.keys - first_key);
    for column in range_stepped(UNIT_POS, size, SPLIT) {
        let mut mixed = 0f32;
        for other in 0..count {
            let (weight, value) =
                (weights[other as usize], values[(first + other * size + column) as usize]);
            // A hidden value need not be finite.
            mixed += select(weight != 0.0, weight * value, 0f32);
        }
        partials[(to + column) as usize] = mixed;
    }
    if UNIT_POS == 0 {
        let mut sum = 0f32;
        for other in 0..count {
            sum += weights[other as usize];
        }
        partials[(to + size) as usize] = peak;
        partials[(to + size + 1) as usize] = sum;
    }
}

/// A cube takes one head of one token. A sink is one more score, whose value is zero.
#[cube(launch)]
fn attention_join(
    partials: &Buffer<f32>,
    sinks: &Buffer<f32>,
    output: &mut Buffer<f32>,
    splits: u32,
    size: u32,
    #[comptime] has_sinks: bool,
) {
    let first = CUBE_POS_X * splits * (size + 2);
    let mut sink = partials[(first + size) as usize];
    if has_sinks {
        sink = sinks[CUBE_POS_X as usize % sinks.len()];
    }
    let mut peak = sink;
    for split in 0..splits {
        peak = f32::max(peak, partials[(first + split * (size + 2) + size) as usize]);
    }
    for column in range_stepped(UNIT_POS, size, SPLIT) {
        let mut mixed = 0f32;
        let mut sum = 0f32;
        if has_sinks {
            sum = f32::exp(sink - peak);
        }
        for split in 0..splits {
            let at = first + split * (size + 2);
            let factor = f32::exp(partials[(at + size) as usize] - peak);
            mixed += factor * partials[(at + column) as usize];
            sum += factor * partials[(at + size + 1) as usize];
        }
        output[(CUBE_POS_X * size + column) as usize] = mixed / sum;
    }
}
