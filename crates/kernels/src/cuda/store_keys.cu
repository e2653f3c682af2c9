// Prepares a pass's heads for attention. Queries and keys are normalized and rotated, and keys and
// values go into their places in the KV cache. A warp takes one head of one token.
//
// Parameters: HAS_NORMS, ADDS_ONE, which adds one to their gains, HAS_VALUE_NORM and HAS_ROTATION.

// The operands other than the caches have a row for each token. `kv_heads` is zero if only the
// queries are to be prepared.
struct Problem {
    i64 tokens, heads, kv_heads, head_size, pairs, first_slot;
    i64 query_stride, key_stride, value_stride, rotation_stride, output_stride;
    CacheStrides keys, values;
    double epsilon, value_epsilon;
};

// A token's row of `rotation` has the cosines of a head's pairs, and then their sines. The values
// after the last pair do not turn.
extern "C" __global__ void store_keys(const element* queries, const element* keys, const element* values,
                                      element* cached_keys, element* cached_values, const element* query_gain,
                                      const element* key_gain, const float* rotation, element* output,
                                      const __grid_constant__ Problem problem) {
    const int heads = problem.heads, kv_heads = problem.kv_heads, size = problem.head_size, pairs = HAS_ROTATION ? problem.pairs : 0;
    const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, token = warp / (heads + 2 * kv_heads);
    if (token >= problem.tokens) return;
    const int head = warp % (heads + 2 * kv_heads), kv_head = head < heads ? 0 : (head - heads) % kv_heads;
    cached_keys += offset_in(problem.keys, kv_head, problem.first_slot + token);
    cached_values += offset_in(problem.values, kv_head, problem.first_slot + token);
    if (head >= heads + kv_heads) {
        values += token * problem.value_stride + kv_head * size;
        const float factor = HAS_VALUE_NORM ? inverse_rms(values, size, problem.value_epsilon) : 1.f;
        for (int i = lane_index(); i < size; i += 32) cached_values[i] = to_element(to_float(values[i]) * factor);
        return;
    }

    const bool is_query = head < heads;
    const element* from =
        is_query ? queries + token * problem.query_stride + head * size : keys + token * problem.key_stride + kv_head * size;
    element* to = is_query ? output + token * problem.output_stride + head * size : cached_keys;
    const element* gain = is_query ? query_gain : key_gain;
    const float factor = HAS_NORMS ? inverse_rms(from, size, problem.epsilon) : 1.f;
    const auto x = [&](int i) { return HAS_NORMS ? to_float(from[i]) * factor * (to_float(gain[i]) + ADDS_ONE) : to_float(from[i]); };
    rotation += token * problem.rotation_stride;
    for (int i = lane_index(); i < pairs; i += 32) {
        const float first = x(i), second = x(pairs + i), cosine = rotation[i], sine = rotation[pairs + i];
        to[i] = to_element(first * cosine - second * sine);
        to[pairs + i] = to_element(second * cosine + first * sine);
    }
    for (int i = 2 * pairs + lane_index(); i < size; i += 32) to[i] = to_element(x(i));
}
