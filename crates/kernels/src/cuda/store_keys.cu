// Prepares a pass's heads for attention. Queries and keys are normalized and rotated, and keys and
// values go into their places in the KV cache. A warp takes one head of one token.
//
// Parameters: HAS_NORMS and HAS_ROTATION.

// The operands other than the caches have a row for each token.
struct Problem {
    i64 tokens, heads, kv_heads, head_size, first_slot;
    i64 query_stride, key_stride, value_stride, rotation_stride, output_stride;
    CacheStrides keys, values;
    double epsilon;
};

// A token's row of `rotation` has the cosines of a head's pairs, and then their sines.
extern "C" __global__ void store_keys(const element* queries, const element* keys, const element* values,
                                      element* cached_keys, element* cached_values, const element* query_gain,
                                      const element* key_gain, const float* rotation, element* output,
                                      const __grid_constant__ Problem problem) {
    const int heads = problem.heads, kv_heads = problem.kv_heads, size = problem.head_size, half = size / 2;
    const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, token = warp / (heads + 2 * kv_heads);
    if (token >= problem.tokens) return;
    const int head = warp % (heads + 2 * kv_heads), kv_head = (head - heads) % kv_heads;
    cached_keys += offset_in(problem.keys, kv_head, problem.first_slot + token);
    cached_values += offset_in(problem.values, kv_head, problem.first_slot + token);
    if (head >= heads + kv_heads) {
        values += token * problem.value_stride + kv_head * size;
        for (int i = lane_index(); i < size; i += 32) cached_values[i] = values[i];
        return;
    }

    const bool is_query = head < heads;
    const element* from =
        is_query ? queries + token * problem.query_stride + head * size : keys + token * problem.key_stride + kv_head * size;
    element* to = is_query ? output + token * problem.output_stride + head * size : cached_keys;
    const element* gain = is_query ? query_gain : key_gain;
    float factor = 0.f;
    if (HAS_NORMS) {
        for (int i = lane_index(); i < size; i += 32) factor = fmaf(to_float(from[i]), to_float(from[i]), factor);
        factor = rsqrtf(sum_over_lanes(factor) / size + (float)problem.epsilon);
    }
    const auto x = [&](int i) { return HAS_NORMS ? to_float(from[i]) * factor * to_float(gain[i]) : to_float(from[i]); };
    rotation += token * problem.rotation_stride;
    for (int i = lane_index(); i < half; i += 32) {
        const float first = x(i), second = x(half + i);
        const float cosine = HAS_ROTATION ? rotation[i] : 1.f, sine = HAS_ROTATION ? rotation[half + i] : 0.f;
        to[i] = to_element(HAS_ROTATION ? first * cosine - second * sine : first);
        to[half + i] = to_element(HAS_ROTATION ? second * cosine + first * sine : second);
    }
}
