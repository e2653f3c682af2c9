// A causal convolution of each channel, a SiLU, and then an L2 norm of each query and key. A warp
// takes one head of one token. The warps after the last token copy the rows that the next pass needs.

extern "C" __global__ void delta_conv(const element* __restrict__ input, const element* __restrict__ history,
                                      const element* __restrict__ taps, float* __restrict__ mixed,
                                      element* __restrict__ new_history, const __grid_constant__ Problem problem) {
    const int key_heads = problem.key_heads, heads = 2 * key_heads + problem.value_heads;
    const int token = warp_in_grid() / heads, head = warp_in_grid() % heads, tokens = problem.tokens, past = problem.taps - 1;
    if (token >= tokens + past) return;
    const bool is_value = head >= 2 * key_heads;
    const int size = is_value ? problem.value_size : problem.key_size;
    const int first = is_value ? 2 * key_heads * problem.key_size + (head - 2 * key_heads) * size : head * size;
    const auto row = [&](int at) {
        return at < 0 ? history + (at + past) * problem.history_stride : input + at * problem.input_stride;
    };
    if (token >= tokens) {
        new_history += (token - tokens) * problem.new_history_stride;
        for (int i = first + lane_index(); i < first + size; i += 32) new_history[i] = row(token - past)[i];
        return;
    }

    mixed += token * problem.mixed_stride;
    float squares = 0.f;
    _Pragma("unroll 4") for (int i = first + lane_index(); i < first + size; i += 32) {
        float sum = 0.f;
        _Pragma("unroll 4") for (int tap = 0; tap <= past; tap++) {
            sum = fmaf(to_float(taps[i * problem.taps_stride + tap]), to_float(row(token - past + tap)[i]), sum);
        }
        mixed[i] = sum = silu(sum);
        squares = fmaf(sum, sum, squares);
    }
    if (is_value) return;
    const float factor = rsqrtf(sum_over_lanes(squares) + 1e-6f) * (head < key_heads ? rsqrtf(size) : 1.f);
    for (int i = first + lane_index(); i < first + size; i += 32) mixed[i] *= factor;
}
