// Turns each pair of adjacent values in each head, after an optional RMS norm of that head. A warp
// takes one head of one token.
//
// Parameters: HEAD_SIZE and HAS_NORM.

constexpr int PAIRS = HEAD_SIZE / 2, LANE_PAIRS = (PAIRS + 31) / 32;

// The strides count pairs.
struct Problem {
    i64 tokens, heads, input_stride, table_stride, output_stride;
    double epsilon;
};

struct __align__(2 * sizeof(element)) Pair {
    element first, second;
};

// A token's row of `table` has the cosine and the sine of each pair.
extern "C" __global__ void rotate_pairs(const Pair* __restrict__ input, const float2* __restrict__ table,
                                        const Pair* __restrict__ gain, Pair* __restrict__ output,
                                        const __grid_constant__ Problem problem) {
    const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const u32 token = warp / (u32)problem.heads, head = warp % (u32)problem.heads;
    if (token >= problem.tokens) return;
    input += token * problem.input_stride + head * PAIRS, output += token * problem.output_stride + head * PAIRS;
    table += token * problem.table_stride;

    float2 x[LANE_PAIRS];
    float squares = 0.f;
    UNROLL for (int i = 0; i < LANE_PAIRS; i++) {
        const int at = 32 * i + lane_index();
        const Pair pair = at < PAIRS ? input[at] : Pair{};
        x[i] = make_float2(to_float(pair.first), to_float(pair.second));
        squares += x[i].x * x[i].x + x[i].y * x[i].y;
    }
    const float factor = rsqrtf(sum_over_lanes(squares) / HEAD_SIZE + (float)problem.epsilon);
    UNROLL for (int i = 0; i < LANE_PAIRS; i++) {
        const int at = 32 * i + lane_index();
        if (at >= PAIRS) break;
        if (HAS_NORM) x[i].x *= factor * to_float(gain[at].first), x[i].y *= factor * to_float(gain[at].second);
        const float2 wave = table[at];
        output[at] = {to_element(x[i].x * wave.x - x[i].y * wave.y), to_element(x[i].y * wave.x + x[i].x * wave.y)};
    }
}
