// output = (x − mean) / √(variance + epsilon) · gain + bias along each row, worked out in f32.
//
// A block takes one row and keeps it in registers, so memory is read once and written once.
//
// Parameters: WIDTH (a multiple of 8), THREADS (a multiple of 32) and HAS_BIAS.

constexpr int CHUNKS = WIDTH / CHUNK_COLUMNS;
constexpr int OWN_CHUNKS = (CHUNKS + THREADS - 1) / THREADS;

struct Problem {
    i64 input_stride, output_stride;
    double epsilon;
};

DEVICE void widen_chunk(float (&values)[CHUNK_COLUMNS], uint4 chunk) {
    const u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    UNROLL for (int i = 0; i < CHUNK_COLUMNS; i++) values[i] = widen(pairs[i / 2] >> i % 2 * 16);
}

// Calls `work(index among this thread's chunks, index in the row)`.
template <typename Work>
DEVICE void for_each_chunk(Work work) {
    UNROLL for (int i = 0; i < OWN_CHUNKS; i++) {
        const int chunk = i * THREADS + threadIdx.x;
        if (CHUNKS % THREADS == 0 || chunk < CHUNKS) work(i, chunk);
    }
}

// Each call needs `partials` of its own.
DEVICE float mean_over_row(float sum, float (&partials)[THREADS / 32]) {
    UNROLL for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
    if (lane_index() == 0) partials[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0.f;
    UNROLL for (int i = 0; i < THREADS / 32; i++) sum += partials[i];
    return sum / WIDTH;
}

extern "C" __global__ void __launch_bounds__(THREADS)
layer_norm(const u16* __restrict__ input, const uint4* __restrict__ gain, const uint4* __restrict__ bias,
           u16* __restrict__ output, const __grid_constant__ Problem problem) {
    __shared__ float partials[2][THREADS / 32];
    const uint4* from = (const uint4*)(input + blockIdx.x * problem.input_stride);
    uint4* to = (uint4*)(output + blockIdx.x * problem.output_stride);

    float x[OWN_CHUNKS][CHUNK_COLUMNS], sum = 0.f, squares = 0.f;
    for_each_chunk([&](int i, int chunk) { widen_chunk(x[i], from[chunk]); });
    for_each_chunk([&](int i, int) {
        UNROLL for (int j = 0; j < CHUNK_COLUMNS; j++) sum += x[i][j];
    });
    const float mean = mean_over_row(sum, partials[0]);
    for_each_chunk([&](int i, int) {
        UNROLL for (int j = 0; j < CHUNK_COLUMNS; j++) {
            x[i][j] -= mean;
            squares = fmaf(x[i][j], x[i][j], squares);
        }
    });
    const float factor = rsqrtf(mean_over_row(squares, partials[1]) + (float)problem.epsilon);

    for_each_chunk([&](int i, int chunk) {
        float gains[CHUNK_COLUMNS], y[CHUNK_COLUMNS] = {};
        widen_chunk(gains, gain[chunk]);
        if (HAS_BIAS) widen_chunk(y, bias[chunk]);
        UNROLL for (int j = 0; j < CHUNK_COLUMNS; j++) y[j] = fmaf(x[i][j] * factor, gains[j], y[j]);
        to[chunk] = make_uint4(pack(y[0], y[1]), pack(y[2], y[3]), pack(y[4], y[5]), pack(y[6], y[7]));
    });
}
