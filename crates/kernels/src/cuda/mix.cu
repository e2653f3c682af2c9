// Adds up each token's results from its experts by their shares, in the order of their ranks.
//
// Parameters: HAS_SCALES, which multiplies each share by a factor of its expert.

struct Problem {
    i64 width, per_token, results_stride, output_stride;
    Plan plan;
};

extern "C" __global__ void mix_experts(const element* __restrict__ results, const u8* __restrict__ plan,
                                       const element* __restrict__ scales, element* __restrict__ output,
                                       const __grid_constant__ Problem problem) {
    const u32 blocks = divide_up(problem.width, blockDim.x), token = blockIdx.x / blocks;
    const int column = blockIdx.x % blocks * blockDim.x + threadIdx.x, per_token = problem.per_token;
    if (column >= problem.width) return;
    const float* shares = (const float*)(plan + problem.plan.shares_at);
    float sum = 0.f;
    _Pragma("unroll 4") for (int pair = token * per_token; pair < (token + 1) * per_token; pair++) {
        const float scale = HAS_SCALES ? to_float(scales[((const int*)(plan + problem.plan.experts_at))[pair]]) : 1.f;
        sum = fmaf(shares[pair] * scale, to_float(results[pair * problem.results_stride + column]), sum);
    }
    output[token * problem.output_stride + column] = to_element(sum);
}
