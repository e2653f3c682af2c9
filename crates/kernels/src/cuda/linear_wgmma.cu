// output[rows, columns] = input[rows, K] · weight[K, columns] + bias, on Hopper.
//
// Each block works through many tiles of the output. One thread copies slices of the operands into
// a ring of stages, and each other warpgroup multiplies 64 of the tile's rows.
//
//     shared memory:  STAGES × [ input: TILE_ROWS × 64 | weight: TILE_COLUMNS / 64 boxes of 64 × 64 ]
//                     for each warp, 2 × [ output: 16 × 64 ]
//                     barriers
//
// Parameters: TILE_ROWS (64 or 128), TILE_COLUMNS (64, 128 or 256), STAGES, HAS_BIAS, and
//     IS_ROW_MAJOR   0 for a weight that is stored as [columns, K]
//     IS_SCALED      the matmul is multiplied by `scale`
//     HAS_SECOND     a second matmul, of `second_k` and in the same layout, joins the sums

constexpr int CONSUMERS = TILE_ROWS / WARPGROUP_ROWS;
constexpr int PANELS = TILE_COLUMNS / PANEL_COLUMNS;
constexpr int STAGE_K = PANEL_COLUMNS;
constexpr int BOX_BYTES = 64 * PANEL_ROW_BYTES;
constexpr int INPUT_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + PANELS * BOX_BYTES;
constexpr int OUTPUT_BYTES = WARP_ROWS * PANEL_ROW_BYTES;

struct Problem {
    i64 rows, columns, k, bias_stride, second_k;
    double scale;
};

struct Shared {
    u32 stages, outputs;
    Barrier full, empty;
};

// Calls `work(first_row, first_column)` for each of this block's tiles.
template <typename Work>
DEVICE void for_each_tile(const Problem& problem, Work work) {
    const int tiles = divide_up(problem.rows, TILE_ROWS) * divide_up(problem.columns, TILE_COLUMNS);
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const int2 corner = corner_of_tile<TILE_ROWS, TILE_COLUMNS>(tile, problem.rows, problem.columns);
        work(corner.x, corner.y);
    }
}

struct Operands {
    const TensorMap &input, &weight;
};

DEVICE void produce(Operands first, Operands second, const Problem& problem, Shared shared) {
    RingPosition<STAGES> ring;
    const auto load = [&](Operands operands, i64 k, int row, int column) {
        for (int at = 0; at < k; at += STAGE_K, ring.advance()) {
            const u32 stage = shared.stages + ring.stage * STAGE_BYTES;
            const Barrier full = shared.full[ring.stage];
            shared.empty[ring.stage].wait(ring.parity ^ 1);
            full.arrive_and_expect(STAGE_BYTES);
            load_box(stage, operands.input, full, at, row);
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                const int n = column + panel * PANEL_COLUMNS;
                const u32 to = stage + INPUT_BYTES + panel * BOX_BYTES;
                load_box(to, operands.weight, full, IS_ROW_MAJOR ? n : at, IS_ROW_MAJOR ? at : n);
            }
        }
    };
    for_each_tile(problem, [&](int row, int column) {
        load(first, problem.k, row, column);
        if (HAS_SECOND) load(second, problem.second_k, row, column);
    });
}

DEVICE void release(Barrier empty) {
    if (lane_index() == 0) empty.arrive();
}

// Adds the bias to a warp's 16 rows of one panel, and lays them out for the TMA. Lane `i` has the
// bias of the panel's columns `2i` and `2i + 1`.
DEVICE void stage_panel(const float* sums, u32 bias, u32 buffer) {
    UNROLL for (int i = 0; i < PANEL_COLUMNS / 16; i++) {
        u32 pairs[4];
        UNROLL for (int j = 0; j < 4; j++) {
            float first = sums[8 * i + 2 * j], second = sums[8 * i + 2 * j + 1];
            if (HAS_BIAS) {
                const u32 own = __shfl_sync(WHOLE_WARP, bias, 8 * i + j / 2 * 4 + lane_index() % 4);
                first += widen(own);
                second += widen(own >> 16);
            }
            pairs[j] = pack(first, second);
        }
        const u32 address = chunk_address<WARP_ROWS>(buffer, lane_index() % 16, 2 * i + lane_index() / 16);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void consume(const TensorMap& output, const u16* bias, const Problem& problem, Shared shared, int warp) {
    RingPosition<STAGES> ring;
    int stores = 0;
    float sums[TILE_COLUMNS / 2] = {};
    // The second matmul starts on a new stage. Zeros fill the rest of the first one's last.
    const i64 k = HAS_SECOND ? divide_up(problem.k, STAGE_K) * STAGE_K + problem.second_k
                             : problem.k;
    for_each_tile(problem, [&](int row, int column) {
        // Asked for now, so that it has arrived when the tile ends.
        u16 biases[PANELS][2] = {};
        UNROLL for (int i = 0; HAS_BIAS && i < 2 * PANELS; i++) {
            const int own = column + i / 2 * PANEL_COLUMNS + 2 * lane_index() + i % 2;
            if (own < problem.columns) biases[i / 2][i % 2] = bias[own * problem.bias_stride];
        }

        int previous = 0;
        for (int at = 0; at < k; at += STAGE_K, ring.advance()) {
            const u32 stage = shared.stages + ring.stage * STAGE_BYTES;
            const u32 left = stage + warp / 4 * BOX_BYTES, right = stage + INPUT_BYTES;
            shared.full[ring.stage].wait(ring.parity);
            begin_products();
            UNROLL for (int i = 0; i < STAGE_K / 16; i++) {
                const u64 weight = IS_ROW_MAJOR ? descriptor(right + i * 16 * PANEL_ROW_BYTES, BOX_BYTES)
                                                : descriptor(right + i * 32);
                multiply<IS_ROW_MAJOR>(sums, descriptor(left + i * 32), weight, at > 0 || i > 0);
            }
            commit_products();
            wait_for_products<1>();
            if (at > 0) release(shared.empty[previous]);
            previous = ring.stage;
        }
        wait_for_products<0>();
        pin(sums);
        release(shared.empty[previous]);
        UNROLL for (int i = 0; IS_SCALED && i < TILE_COLUMNS / 2; i++) sums[i] *= (float)problem.scale;

        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            const u32 buffer = shared.outputs + (2 * warp + stores++ % 2) * OUTPUT_BYTES;
            if (lane_index() == 0) wait_for_stores<1>();
            __syncwarp();
            stage_panel(sums + 32 * panel, biases[panel][0] | (u32)biases[panel][1] << 16, buffer);
            __syncwarp();
            if (lane_index() == 0) {
                store_box(output, buffer, column + panel * PANEL_COLUMNS, row + warp * WARP_ROWS);
            }
        }
        pin(sums);
    });
    if (lane_index() == 0) wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP_THREADS, 1)
linear_wgmma(const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap weight,
             const __grid_constant__ TensorMap output,
#if HAS_SECOND
             const __grid_constant__ TensorMap second_input, const __grid_constant__ TensorMap second_weight,
             void*, void*, void*, void*,
#endif
             // CubeCL passes each map's memory, which is then listed again as a buffer.
             void*, void*, void*, void*, void*, void*,
             const u16* bias, const __grid_constant__ Problem problem) {
    const u32 stages = shared_base(), outputs = stages + STAGES * STAGE_BYTES;
    const Barrier barriers = {outputs + 4 * CONSUMERS * 2 * OUTPUT_BYTES};
    const Shared shared = {stages, outputs, barriers, barriers[STAGES]};
    if (threadIdx.x < STAGES) {
        shared.full[threadIdx.x].init(1);
        shared.empty[threadIdx.x].init(4 * CONSUMERS);
        publish_barriers();
    }
    __syncthreads();

#if HAS_SECOND
    const Operands second = {second_input, second_weight};
#else
    const Operands second = {input, weight};
#endif
    const int warp = warp_index();
    if (warp >= 4 * CONSUMERS) {
        if (CONSUMERS > 1) give_up_registers();
        if (threadIdx.x == CONSUMERS * WARPGROUP_THREADS) produce({input, weight}, second, problem, shared);
    } else {
        if (CONSUMERS > 1) take_registers();
        consume(output, bias, problem, shared, warp);
    }
}
