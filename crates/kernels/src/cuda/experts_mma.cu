// One matrix of every expert of a round, times the rows that chose it, with `mma.sync`. A block
// takes a tile of 128 pairs and 128 outputs. It decodes the weights into shared memory, so they are
// never expanded in device memory.
//
//     shared memory, twice over:  [ inputs ]  [ weights ]
//
// Parameters: those of product.cuh.

constexpr int TILE = 128, STEP = 64, THREADS = 256;
constexpr int TILE_BYTES = 2 * TILE * STEP;
// A warp takes 32 rows and 64 columns, in sixteens.
constexpr int DOWN = 2, ACROSS = 4;
// The weights' tile keeps the direction of the stored rows.
constexpr int STORED_ROWS = RUNS_ALONG_INPUTS ? TILE : STEP, ROW_UNITS = TILE * STEP / STORED_ROWS / UNIT;
constexpr int COPIED_ROWS = TILE * STEP / CHUNK_COLUMNS / THREADS;

DEVICE void decode_weights(u32 to, int first_input, const Work<TILE>& work, const Problem& problem) {
    const int rows = RUNS_ALONG_INPUTS ? problem.outputs : problem.inputs;
    const int columns = RUNS_ALONG_INPUTS ? problem.inputs : problem.outputs;
    UNROLL for (int i = 0; i < TILE * STEP / UNIT; i += THREADS) {
        const int own_row = (i + threadIdx.x) / ROW_UNITS, own_unit = threadIdx.x % ROW_UNITS;
        const int row = own_row + (RUNS_ALONG_INPUTS ? work.first_output : first_input);
        const int column = own_unit * UNIT + (RUNS_ALONG_INPUTS ? first_input : work.first_output);
        const bool is_inside = row < rows && column < columns;
        // Reading the first unit in place of one outside avoids a branch, so all loads go out together.
        const Unit unit = work.weights.read(is_inside ? row : 0, is_inside ? column : 0, columns - (is_inside ? column : 0));
        UNROLL for (int half = 0; half < 2; half++) {
            const auto pair = [&](int j) { return is_inside ? pack(unit[8 * half + j], unit[8 * half + j + 1]) : 0; };
            asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                         ::"r"(chunk_address<STORED_ROWS>(to, own_row, 2 * own_unit + half)),
                         "r"(pair(0)), "r"(pair(2)), "r"(pair(4)), "r"(pair(6)) : "memory");
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
experts_mma(const u16* input, const u8* stored, const u8* plan, u16* output, EXPERT_BIASES
            const __grid_constant__ Problem problem) {
    const Work<TILE> work(stored, plan, problem);
    if (work.rows == 0) return;
    const u32 tiles = shared_base();
    const int lane = lane_index(), warp = warp_index(), k = problem.inputs;
    // Warps that share a scheduler have other rows, so a short tile still keeps every scheduler busy.
    const int first_row = warp / 2 * DOWN * 16, first_column = warp % 2 * ACROSS * 16;

    const int copied_chunk = threadIdx.x % 8;
    const auto copied_row = [&](int i) { return i * THREADS / 8 + (int)threadIdx.x / 8; };
    const u16* sources[COPIED_ROWS];
    UNROLL for (int i = 0; i < COPIED_ROWS; i++) {
        sources[i] = input + work.input_offset(min(copied_row(i), work.rows - 1), problem);
    }
    const auto load = [&](int step) {
        const u32 stage = tiles + step % 2 * 2 * TILE_BYTES;
        const int first = step * STEP + copied_chunk * CHUNK_COLUMNS, bytes = 2 * min(max(k - first, 0), CHUNK_COLUMNS);
        UNROLL for (int i = 0; i < COPIED_ROWS; i++) {
            if (copied_row(i) >= work.rows) continue;
            copy_chunk(chunk_address<TILE>(stage, copied_row(i), copied_chunk), sources[i] + (bytes > 0 ? first : 0), bytes);
        }
        decode_weights(stage + TILE_BYTES, step * STEP, work, problem);
    };

    const u32 own_inputs = chunk_address<TILE>(tiles, first_row + lane % 16, lane / 16);
    const u32 own_weights =
        RUNS_ALONG_INPUTS ? chunk_address<TILE>(tiles + TILE_BYTES, first_column + lane % 8 + lane / 16 * 8, lane / 8 % 2)
                          : chunk_address<STEP>(tiles + TILE_BYTES, lane % 16, first_column / 8 + lane / 16);
    float sums[DOWN][ACROSS * 8] = {};
    const int steps = divide_up(k, STEP);
    load(0);
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (step + 1 < steps) load(step + 1);
        if (first_row >= work.rows) continue;
        const u32 stage = step % 2 * 2 * TILE_BYTES;
        UNROLL for (int part = 0; part < STEP / 16; part++) {
            u32 left[DOWN][4], right[4];
            UNROLL for (int i = 0; i < DOWN; i++) LOAD_MATRICES("", left[i], moved<TILE>(own_inputs + stage, i, part));
            UNROLL for (int j = 0; j < ACROSS; j++) {
                if (RUNS_ALONG_INPUTS) LOAD_MATRICES("", right, moved<TILE>(own_weights + stage, j, part));
                else LOAD_MATRICES(".trans", right, moved<STEP>(own_weights + stage, part, j));
                UNROLL for (int i = 0; i < DOWN; i++) multiply(sums[i] + 8 * j, left[i], right);
            }
        }
    }

    const u16* own_biases = HAS_BIAS ? biases + work.bias_offset(plan, problem) : nullptr;
    UNROLL for (int i = 0; i < 2 * DOWN; i++) {
        const int row = first_row + 8 * i + lane / 4;
        if (row >= work.rows) continue;
        u16* results = output + work.output_offset(row, problem);
        UNROLL for (int j = 0; j < 2 * ACROSS; j++) {
            const int column = work.first_output + first_column + 8 * j + 2 * (lane % 4);
            if (column >= problem.outputs) continue;
            // Rows are padded, so a pair of columns may hang over the end of one.
            u32& pair = *(u32*)(results + column);
            float* own = sums[i / 2] + 4 * j + 2 * (i % 2);
            if (HAS_BIAS) own[0] += widen(own_biases[column]), own[1] += widen(own_biases[column + 1]);
            pair = IS_GATED ? pack(gated(widen(pair), own[0]), gated(widen(pair >> 16), own[1])) : pack(own[0], own[1]);
        }
    }
}
