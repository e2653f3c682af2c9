// The gated delta rule over all of a pass's tokens. Each value of a head has a row of the state to
// itself, which eight lanes keep in registers from the first token to the last:
//
//     state *= decay;   state += key · strength · (value - state · key);   output = state · query
//
// Parameters: KEY_SIZE, a multiple of 32.

constexpr int LANES = 8, VECTORS = KEY_SIZE / LANES / 4;

struct Token {
    float4 query[VECTORS], key[VECTORS];
    float value;
    element step, strength;
};

DEVICE float dot(const float4 (&left)[VECTORS], const float4 (&right)[VECTORS]) {
    float4 sums = {};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        sums.x = fmaf(left[i].x, right[i].x, sums.x), sums.y = fmaf(left[i].y, right[i].y, sums.y);
        sums.z = fmaf(left[i].z, right[i].z, sums.z), sums.w = fmaf(left[i].w, right[i].w, sums.w);
    }
    return sum_over_lanes<LANES>(sums.x + sums.y + (sums.z + sums.w));
}

extern "C" __global__ void __launch_bounds__(128)
delta_rule(const float* __restrict__ mixed, const element* __restrict__ steps, const element* __restrict__ strengths,
           const element* __restrict__ rates, const element* __restrict__ biases, const float* __restrict__ state,
           element* __restrict__ output, float* __restrict__ new_state, const __grid_constant__ Problem problem) {
    const int key_heads = problem.key_heads, value_heads = problem.value_heads, tokens = problem.tokens;
    const int rows = value_heads * problem.value_size, lane = threadIdx.x % LANES;
    // Lanes beyond the last row repeat it, as they take part in the shuffles.
    const int own = (blockIdx.x * blockDim.x + threadIdx.x) / LANES, row = min(own, rows - 1);
    const int head = row / (int)problem.value_size;
    const int key_head = problem.is_as_in_gguf ? head % key_heads : head / (value_heads / key_heads);
    const float rate = problem.is_as_in_gguf ? to_float(rates[head]) : -expf(to_float(rates[head]));
    const float bias = to_float(biases[head]);
    const auto load = [&](int at) {
        const float* channels = mixed + at * problem.mixed_stride;
        Token token;
        UNROLL for (int i = 0; i < VECTORS; i++) {
            token.query[i] = ((const float4*)(channels + key_head * KEY_SIZE))[i * LANES + lane];
            token.key[i] = ((const float4*)(channels + (key_heads + key_head) * KEY_SIZE))[i * LANES + lane];
        }
        token.value = channels[2 * key_heads * KEY_SIZE + row];
        token.step = steps[at * problem.step_stride + head], token.strength = strengths[at * problem.strength_stride + head];
        return token;
    };

    float4 memory[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) memory[i] = ((const float4*)(state + row * problem.state_stride))[i * LANES + lane];
    Token next = load(0);
    _Pragma("unroll 2") for (int at = 0; at < tokens; at++) {
        const Token token = next;
        next = load(min(at + 1, tokens - 1));
        const float step = to_float(token.step) + bias, decay = expf(rate * (step > 20.f ? step : log1pf(expf(step))));
        const float change = (token.value - decay * dot(memory, token.key)) * sigmoid(to_float(token.strength));
        UNROLL for (int i = 0; i < VECTORS; i++) {
            float4& it = memory[i];
            it.x = fmaf(change, token.key[i].x, decay * it.x), it.y = fmaf(change, token.key[i].y, decay * it.y);
            it.z = fmaf(change, token.key[i].z, decay * it.z), it.w = fmaf(change, token.key[i].w, decay * it.w);
        }
        const float result = dot(memory, token.query);
        if (lane == 0 && own < rows) output[at * problem.output_stride + row] = to_element(result);
    }
    if (own >= rows) return;
    UNROLL for (int i = 0; i < VECTORS; i++) ((float4*)(new_state + row * problem.new_state_stride))[i * LANES + lane] = memory[i];
}
