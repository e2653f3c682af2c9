// Joins the splits of `attention_split.cu`. A block takes one head of one token, with a thread for
// each of its values and at least one for each split.
//
// Parameters: HAS_SINKS, which gives each head one more score that has no value.

constexpr int MAX_SPLITS = 128;

struct Problem {
    i64 heads, head_size, splits, output_stride;
};

extern "C" __global__ void attention_join(const float* __restrict__ partials, const element* __restrict__ sinks,
                                          element* __restrict__ output, const __grid_constant__ Problem problem) {
    __shared__ float maxima[MAX_SPLITS], weights[MAX_SPLITS], sums[MAX_SPLITS];
    const int size = problem.head_size, splits = problem.splits, own = threadIdx.x;
    partials += (i64)blockIdx.x * splits * (size + 2);
    if (own < splits) maxima[own] = partials[own * (size + 2) + size], sums[own] = partials[own * (size + 2) + size + 1];
    __syncthreads();
    float peak = NEGATIVE_INFINITY;
    for (int split = lane_index(); split < splits; split += 32) peak = fmaxf(peak, maxima[split]);
    UNROLL for (int step = 16; step > 0; step /= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, step));
    if (own < splits) weights[own] = expf(maxima[own] - peak);
    __syncthreads();
    if (own >= size) return;

    float value = 0.f, sum = 0.f;
    _Pragma("unroll 16") for (int split = 0; split < splits; split++) {
        value = fmaf(weights[split], partials[split * (size + 2) + own], value);
        sum = fmaf(weights[split], sums[split], sum);
    }
    const u32 heads = problem.heads;
    if (HAS_SINKS) sum += expf(to_float(sinks[blockIdx.x % heads]) - peak);
    output[blockIdx.x / heads * problem.output_stride + blockIdx.x % heads * size + own] = to_element(value / sum);
}
