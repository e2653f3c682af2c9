// output = input × weight + bias for a few rows, straight from the weight as it is stored.
//
// The order of each sum depends only on the number of inputs and on the direction of the stored
// rows. So a tile of the outputs, another number of rows and lossless packing change no bit.
//
// Parameters: those of product.cuh, and MAX_ROWS, which is at least the number of rows.

constexpr int MAX_THREADS = RUNS_ALONG_INPUTS ? 128 : 256;
// Across the stored rows, a block takes two units of each, which fill a sector of memory or more.
constexpr int OUTPUTS = RUNS_ALONG_INPUTS ? 4 : 2 * UNIT;

typedef float Partials[MAX_THREADS / 32][MAX_ROWS][OUTPUTS];

// A thread takes the same unit of each of the block's stored rows, so it loads its inputs once.
DEVICE void sum_along_rows(Partials& partials, const element* (&inputs)[MAX_ROWS], const Work<OUTPUTS>& work,
                           const Problem& problem) {
    const int k = problem.inputs, last_output = problem.outputs - 1;
    float sums[MAX_ROWS][OUTPUTS] = {};
    for (int first = UNIT * threadIdx.x; first < k; first += UNIT * blockDim.x) {
        Unit units[OUTPUTS];
        UNROLL for (int i = 0; i < OUTPUTS; i++) {
            units[i] = work.weights.read(min(work.first_output + i, last_output), first, k - first);
        }
        UNROLL for (int row = 0; row < MAX_ROWS; row++) {
            float x[UNIT], total = 0.f;
            if (IS_RAGGED && k - first < UNIT) {
                UNROLL for (int j = 0; j < UNIT; j++) x[j] = first + j < k ? to_float(inputs[row][first + j]) : 0.f;
            } else {
                Elements<UNIT> loaded;
                loaded.load(inputs[row] + first);
                UNROLL for (int j = 0; j < UNIT; j++) x[j] = loaded[j];
            }
            UNROLL for (int j = 0; j < UNIT; j++) total += x[j];
            UNROLL for (int i = 0; i < OUTPUTS; i++) {
                float dot = 0.f;
                UNROLL for (int j = 0; j < UNIT; j++) dot = fmaf(units[i].codes[j], x[j], dot);
                sums[row][i] = fmaf(units[i].scale, dot, sums[row][i]);
                if (HAS_OFFSET) sums[row][i] = fmaf(units[i].offset, total, sums[row][i]);
            }
        }
    }
    UNROLL for (int row = 0; row < MAX_ROWS; row++) {
        UNROLL for (int i = 0; i < OUTPUTS; i++) {
            const float sum = sum_over_lanes(sums[row][i]);
            if (lane_index() == 0) partials[threadIdx.x / 32][row][i] = sum;
        }
    }
}

// Even threads take the block's first unit of some stored rows, and odd threads its second.
DEVICE void sum_across_rows(Partials& partials, const element* (&inputs)[MAX_ROWS], const Work<OUTPUTS>& work,
                            const Problem& problem) {
    const int own = threadIdx.x % 2 * UNIT, column = work.first_output + own, count = problem.outputs - column;
    const int k = count > 0 ? problem.inputs : 0;
    float sums[MAX_ROWS][UNIT] = {};
    _Pragma("unroll 2") for (int input = threadIdx.x / 2; input < k; input += MAX_THREADS / 2) {
        const Unit unit = work.weights.read(input, column, count);
        UNROLL for (int row = 0; row < MAX_ROWS; row++) {
            const float x = to_float(inputs[row][input]);
            UNROLL for (int j = 0; j < UNIT; j++) sums[row][j] = fmaf(unit[j], x, sums[row][j]);
        }
    }
    UNROLL for (int row = 0; row < MAX_ROWS; row++) {
        UNROLL for (int j = 0; j < UNIT; j++) {
            float sum = sums[row][j];
            UNROLL for (int step = 16; step > 1; step /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
            if (lane_index() < 2) partials[threadIdx.x / 32][row][(own + j) % OUTPUTS] = sum;
        }
    }
}

// `extra` is the bias or the plan.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
matvec(const element* input, const u8* stored, const u8* extra, element* output, EXPERT_BIASES
       const __grid_constant__ Problem problem) {
    __shared__ Partials partials;
    const Work<OUTPUTS> work(stored, extra, problem);
    if (work.rows == 0) return;
    const element* inputs[MAX_ROWS];
    UNROLL for (int row = 0; row < MAX_ROWS; row++) inputs[row] = input + work.input_offset(min(row, work.rows - 1), problem);
    RUNS_ALONG_INPUTS ? sum_along_rows(partials, inputs, work, problem) : sum_across_rows(partials, inputs, work, problem);
    __syncthreads();

    const int row = threadIdx.x / OUTPUTS, column = work.first_output + threadIdx.x % OUTPUTS;
    if (row >= work.rows || column >= problem.outputs) return;
    float sum = 0.f;
    for (int warp = 0; warp < blockDim.x / 32; warp++) sum += partials[warp][row][threadIdx.x % OUTPUTS];
    element& result = output[work.output_offset(row, problem) + column];
    if (HAS_BIAS && IS_ROUTED) sum += to_float(biases[work.bias_offset(extra, problem) + column]);
    if (HAS_BIAS && !IS_ROUTED) sum += to_float(((const element*)extra)[column * problem.bias_stride]);
    result = to_element(IS_GATED ? gated(to_float(result), sum) : sum);
}
