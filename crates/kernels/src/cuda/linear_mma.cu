// output[rows, columns] = input[rows, K] · weight[K, columns] + bias, with `mma.sync`. In f32 the
// operands are rounded to TF32.
//
// A block takes one tile of the output. Each step copies STEP_BYTES along K of both operands into
// a ring of stages, several steps before they are multiplied.
//
//     shared memory:  STAGES × [ input: TILE_ROWS × STEP | weight: STEP × TILE_COLUMNS ]
//
// Parameters: TILE_ROWS, TILE_COLUMNS, STEP_BYTES (64 or 128), STAGES (at least 3), HAS_BIAS, and
//     WARP_TILE_ROWS, WARP_TILE_COLUMNS   the part of the tile that a warp takes
//     IS_DECODED       the weight is packed or unaligned, and so cannot be copied as it is
//     HAS_WHOLE_STEPS  K is a multiple of the step
//     IS_SCALED        the matmul is multiplied by `scale`
//     HAS_SECOND       a second matmul, of `second_k` and in the same layout, joins the sums

constexpr int CHUNK = 16 / sizeof(element), STEP = STEP_BYTES / sizeof(element);
constexpr int INPUT_BYTES = TILE_ROWS * STEP_BYTES, STAGE_BYTES = INPUT_BYTES + TILE_COLUMNS * STEP_BYTES;
constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_TILE_COLUMNS, THREADS = 32 * TILE_ROWS / WARP_TILE_ROWS * WARPS_ACROSS;
// A warp's part, in sixteens.
constexpr int DOWN = WARP_TILE_ROWS / 16, ACROSS = WARP_TILE_COLUMNS / 16;

struct Problem {
    i64 rows, columns, k, input_stride, output_stride, bias_stride;
    Matrix matrix;
    i64 second_k, second_input_stride, second_weight_stride;
    double scale;
};

// An operand in device memory, with the lengths of K and of its other axis.
struct Operand {
    const element* start;
    i64 stride;
    int k, other;
};

// As `copy_chunk`, under a predicate. A branch would hold up the matmuls.
DEVICE void copy_chunk_if(bool is_wanted, u32 to, const void* from, int bytes) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
                 ::"r"(to), "l"(from), "r"(bytes), "r"((int)is_wanted) : "memory");
}

// One step of an operand in shared memory. It keeps the direction of the rows in device memory.
template <int OTHER, bool IS_ALONG_K>
struct Slab {
    static constexpr int ROWS = IS_ALONG_K ? OTHER : STEP, COLUMNS = IS_ALONG_K ? STEP : OTHER;

    // Chunks are swizzled so that what a warp reads at once lies in every bank.
    static DEVICE u32 address(u32 slab, int row, int chunk) {
        if (IS_ALONG_K) return slab + row * STEP_BYTES + (chunk ^ row * STEP_BYTES / 128 % (STEP_BYTES / 16)) * 16;
        // In f32 a warp reads two chunks of each of four rows, which must then be every other row.
        return chunk_address<STEP>(slab, IS_F32 ? row / 8 * 8 + row % 4 * 2 + row / 4 % 2 : row, chunk);
    }

    static DEVICE void copy(u32 slab, const Operand& from, int first_k, int first_other) {
        constexpr int CHUNKS = COLUMNS / CHUNK;
        const int rows = IS_ALONG_K ? from.other : from.k, columns = IS_ALONG_K ? from.k : from.other;
        const int chunk = threadIdx.x % CHUNKS, column = (IS_ALONG_K ? first_k : first_other) + chunk * CHUNK;
        const int bytes = sizeof(element) * min(max(columns - column, 0), CHUNK);
        UNROLL for (int i = 0; i < ROWS; i += THREADS / CHUNKS) {
            const int own_row = i + threadIdx.x / CHUNKS, row = (IS_ALONG_K ? first_other : first_k) + own_row;
            const element* source = from.start + min(row, rows - 1) * from.stride + (bytes > 0 ? column : 0);
            // Only K needs zeros past its end. Results past the end of another axis are not stored.
            copy_chunk(address(slab, own_row, chunk), source, IS_ALONG_K || row < rows ? bytes : 0);
        }
    }

    // The same for a step that lies within K, in fewer instructions.
    static DEVICE void copy_whole(u32 slab, const Operand& from, int first_k, int first_other) {
        constexpr int CHUNKS = COLUMNS / CHUNK;
        const int chunk = threadIdx.x % CHUNKS, own_row = threadIdx.x / CHUNKS;
        const int row = (IS_ALONG_K ? first_other : first_k) + own_row;
        const int column = (IS_ALONG_K ? first_k : first_other) + chunk * CHUNK;
        const element* source = from.start + row * from.stride + column;
        const int bytes = IS_ALONG_K ? 16 : sizeof(element) * min(from.other - column, CHUNK);
        UNROLL for (int i = 0; i < ROWS; i += THREADS / CHUNKS) {
            // The swizzle repeats every eight rows, so along K the offsets are constants.
            const u32 to = IS_ALONG_K ? address(slab, own_row, chunk) + i * STEP_BYTES : address(slab, own_row + i, chunk);
            // What is left in place of a chunk outside reaches only results that are not stored.
            copy_chunk_if((IS_ALONG_K ? row + i : column) < from.other, to, source, bytes);
            source += THREADS / CHUNKS * from.stride;
        }
    }
};

typedef Slab<TILE_ROWS, true> InputSlab;
typedef Slab<TILE_COLUMNS, RUNS_ALONG_INPUTS> WeightSlab;

// A thread's share of one step of a weight that is decoded on its way to shared memory.
struct Decoded {
    static constexpr int ROW_UNITS = WeightSlab::COLUMNS / UNIT, UNITS = WeightSlab::ROWS * ROW_UNITS;
    static constexpr int OWN = (UNITS - 1) / THREADS + 1, WORDS = UNIT * sizeof(element) / 4;
    u32 words[OWN][WORDS];

    DEVICE void read(const Weights& weights, const Problem& problem, int first_k, int first_output) {
        const int rows = RUNS_ALONG_INPUTS ? problem.columns : problem.k;
        const int columns = RUNS_ALONG_INPUTS ? problem.k : problem.columns;
        UNROLL for (int i = 0; i < OWN; i++) {
            const int index = (i * THREADS + threadIdx.x) % UNITS;
            const int row = index / ROW_UNITS + (RUNS_ALONG_INPUTS ? first_output : first_k);
            const int column = index % ROW_UNITS * UNIT + (RUNS_ALONG_INPUTS ? first_k : first_output);
            const bool is_inside = row < rows && column < columns;
            // Reading the first unit in place of one outside avoids a branch, which would hold up the matmuls.
            const Unit unit = weights.read(is_inside ? row : 0, is_inside ? column : 0, columns - (is_inside ? column : 0));
            UNROLL for (int j = 0; j < WORDS; j++) {
                const u32 word = IS_F32 ? __float_as_uint(unit[j]) : pack(unit[2 * j % UNIT], unit[(2 * j + 1) % UNIT]);
                words[i][j] = is_inside ? word : 0;
            }
        }
    }

    DEVICE void store(u32 slab) const {
        UNROLL for (int i = 0; i < OWN; i++) {
            const int index = i * THREADS + threadIdx.x;
            UNROLL for (int j = 0; j < WORDS && (UNITS >= THREADS || index < UNITS); j += 4) {
                const u32 to = WeightSlab::address(slab, index / ROW_UNITS, (index % ROW_UNITS * WORDS + j) / 4);
                asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                             ::"r"(to), "r"(words[i][j]), "r"(words[i][j + 1]), "r"(words[i][j + 2]), "r"(words[i][j + 3]));
            }
        }
    }
};

// A warp's operands for one part of a step, which is 32 bytes along K.
struct Fragments {
    u32 left[DOWN][4], right[ACROSS][4];

    // The addresses are the lane's own, at the start of its warp's part.
    DEVICE void load(u32 input, u32 weight, int part) {
        UNROLL for (int i = 0; i < DOWN; i++) LOAD_MATRICES("", left[i], (input ^ 32 * part) + i * 16 * STEP_BYTES);
        UNROLL for (int j = 0; j < ACROSS; j++) {
            if (RUNS_ALONG_INPUTS) LOAD_MATRICES("", right[j], (weight ^ 32 * part) + j * 16 * STEP_BYTES);
            else if (!IS_F32) LOAD_MATRICES(".trans", right[j], moved<STEP>(weight, part, j));
            // `ldmatrix` cannot transpose 32-bit values.
            else UNROLL for (int i = 0; i < 4; i++) {
                const u32 from = moved<STEP>(weight ^ i % 2 * 16, 0, 2 * j + i / 2) + (8 * part + i % 2) * PANEL_ROW_BYTES;
                asm volatile("ld.shared.b32 %0, [%1];" : "=r"(right[j][i]) : "r"(from));
            }
        }
    }

    DEVICE void multiply_into(float (&sums)[DOWN][ACROSS * 8]) {
        UNROLL for (int i = 0; i < DOWN + ACROSS; i++) {
            UNROLL for (u32& value : i < DOWN ? left[i] : right[i - DOWN]) value = as_factor(value);
        }
        UNROLL for (int i = 0; i < DOWN; i++) {
            UNROLL for (int j = 0; j < ACROSS; j++) multiply(sums[i] + 8 * j, left[i], right[j]);
        }
    }
};

// Stores a lane's two pairs of one row of 16 columns. Rows are padded to whole chunks.
DEVICE void store_pairs(element* row, int first_column, const float (&values)[4], bool is_inside, int columns) {
    const int lane = lane_index();
#if IS_F32
    UNROLL for (int i = 0; i < 2; i++) {
        const int column = first_column + 8 * i + 2 * (lane % 4);
        if (is_inside && column < columns) *(float2*)(row + column) = make_float2(values[2 * i], values[2 * i + 1]);
    }
#else
    // Neighbours swap a pair, so that four lanes fill a whole sector of 32 bytes.
    const u32 first = pack(values[0], values[1]), second = pack(values[2], values[3]);
    const u32 swapped = __shfl_xor_sync(WHOLE_WARP, lane % 2 ? first : second, 1);
    const int column = first_column + lane % 2 * 8 + lane % 4 / 2 * 4;
    const uint2 four = lane % 2 ? make_uint2(swapped, second) : make_uint2(first, swapped);
    if (is_inside && column < columns) *(uint2*)(row + column) = four;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
linear_mma(const element* input, const u8* stored, const element* second_input, const element* second_weight,
           const element* __restrict__ bias, element* __restrict__ output, const __grid_constant__ Problem problem) {
    const int2 tile = corner_of_tile<TILE_ROWS, TILE_COLUMNS>(blockIdx.x, problem.rows, problem.columns);
    const int rows = problem.rows, columns = problem.columns, k = problem.k, second_k = problem.second_k;
    const Weights weights = {stored, problem.matrix};
    const Operand first[] = {{input, problem.input_stride, k, rows},
                             {(const element*)stored + problem.matrix.first, problem.matrix.pitch, k, columns}};
    const Operand second[] = {{second_input, problem.second_input_stride, second_k, rows},
                              {second_weight, problem.second_weight_stride, second_k, columns}};
    Decoded decoded;
    const auto start_loading = [&](u32 stage, const Operand (&operands)[2], int step, bool is_decoded, bool is_whole) {
        if (is_whole) InputSlab::copy_whole(stage, operands[0], step * STEP, tile.x);
        else InputSlab::copy(stage, operands[0], step * STEP, tile.x);
        if (is_decoded) decoded.read(weights, problem, step * STEP, tile.y);
        else if (is_whole) WeightSlab::copy_whole(stage + INPUT_BYTES, operands[1], step * STEP, tile.y);
        else WeightSlab::copy(stage + INPUT_BYTES, operands[1], step * STEP, tile.y);
    };
    const auto commit_copies = [] { asm volatile("cp.async.commit_group;" ::: "memory"); };
    const auto wait_for_stage = [] {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
    };

    const u32 stages = shared_base();
    _Pragma("unroll 1") for (int step = 0; step < STAGES - 1; step++) {
        start_loading(stages + step * STAGE_BYTES, first, step, IS_DECODED, false);
        commit_copies();
        if (IS_DECODED) decoded.store(stages + step * STAGE_BYTES + INPUT_BYTES);
    }

    const int lane = lane_index(), warp = warp_index();
    const int own_row = warp / WARPS_ACROSS * WARP_TILE_ROWS, own_column = warp % WARPS_ACROSS * WARP_TILE_COLUMNS;
    const u32 own_input = InputSlab::address(0, own_row + lane % 16, lane / 16);
    const u32 own_weight =
        RUNS_ALONG_INPUTS ? WeightSlab::address(INPUT_BYTES, own_column + lane % 8 + lane / 16 * 8, lane / 8 % 2)
        : IS_F32          ? WeightSlab::address(INPUT_BYTES, lane % 4, own_column / CHUNK + lane / 16) + lane / 4 % 4 * 4
                          : WeightSlab::address(INPUT_BYTES, lane % 16, own_column / CHUNK + lane / 16);
    float sums[DOWN][ACROSS * 8] = {};
    Fragments even, odd;
    u32 stage = stages, spent = stages + (STAGES - 1) * STAGE_BYTES;
    wait_for_stage();
    even.load(stage + own_input, stage + own_weight, 0);

    // Multiplies the oldest stage, while step `next` of `operands` goes into the one before it. Each
    // part's fragments are loaded during the matmuls of the part before it.
    const auto advance = [&](const Operand (&operands)[2], int next, bool has_next, bool is_decoded, bool is_whole) {
        const u32 filled = spent;
        odd.load(stage + own_input, stage + own_weight, 1);
        if (has_next) start_loading(filled, operands, next, is_decoded, is_whole);
        commit_copies();
        even.multiply_into(sums);
        if (STEP_BYTES == 128) {
            even.load(stage + own_input, stage + own_weight, 2);
            odd.multiply_into(sums);
            odd.load(stage + own_input, stage + own_weight, 3);
            even.multiply_into(sums);
        }
        wait_for_stage();
        spent = stage;
        stage = stage == stages + (STAGES - 1) * STAGE_BYTES ? stages : stage + STAGE_BYTES;
        even.load(stage + own_input, stage + own_weight, 0);
        odd.multiply_into(sums);
        if (is_decoded) decoded.store(filled + INPUT_BYTES);
    };
    _Pragma("unroll 1") for (int next = STAGES - 1; next * STEP < k; next++) {
        advance(first, next, true, IS_DECODED, HAS_WHOLE_STEPS);
    }
    // The ring drains. Stages past a short K hold zeros.
    const int second_steps = HAS_SECOND ? divide_up(second_k, STEP) : 0;
    _Pragma("unroll 1") for (int next = 0; next < second_steps + STAGES - 1; next++) {
        advance(second, next, next < second_steps, false, false);
    }

    UNROLL for (int j = 0; j < ACROSS; j++) {
        const int first_column = tile.y + own_column + 16 * j;
        float biases[4];
        UNROLL for (int i = 0; HAS_BIAS && i < 4; i++) {
            const int column = first_column + i / 2 * 8 + 2 * (lane % 4) + i % 2;
            biases[i] = to_float(bias[min(column, columns - 1) * problem.bias_stride]);
        }
        UNROLL for (int i = 0; i < 2 * DOWN; i++) {
            float values[4];
            UNROLL for (int at = 0; at < 4; at++) {
                values[at] = sums[i / 2][8 * j + at / 2 * 4 + i % 2 * 2 + at % 2];
                if (IS_SCALED) values[at] *= (float)problem.scale;
                if (HAS_BIAS) values[at] += biases[at];
            }
            const int row = tile.x + own_row + 8 * i + lane / 4;
            store_pairs(output + row * problem.output_stride, first_column, values, row < rows, columns);
        }
    }
}
