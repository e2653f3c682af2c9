// output = x / √(mean(x²) + epsilon) · gain along each row. With HAS_ADDEND, x is the sum of the
// input and the addend, which is rounded and written out too. A block takes one row, or with
// IS_NARROW each of its warps does.
//
// Parameters: HAS_ADDEND, IS_NARROW, and ADDS_ONE, which adds one to the gain.

struct Problem {
    i64 width, rows, input_stride, addend_stride, output_stride;
    double epsilon;
};

extern "C" __global__ void __launch_bounds__(1024)
rms_norm(const element* __restrict__ input, const element* __restrict__ gain, const element* __restrict__ addend,
         element* output, element* sum, const __grid_constant__ Problem problem) {
    const int width = problem.width;
    const int first = IS_NARROW ? lane_index() : threadIdx.x, threads = IS_NARROW ? 32 : blockDim.x;
    const i64 row = IS_NARROW ? (i64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32 : blockIdx.x;
    if (IS_NARROW && row >= problem.rows) return;
    input += row * problem.input_stride, addend += row * problem.addend_stride;
    output += row * problem.output_stride, sum += row * problem.output_stride;
    const auto x = [&](int i) { return HAS_ADDEND ? to_element(to_float(input[i]) + to_float(addend[i])) : input[i]; };

    float squares = 0.f;
    _Pragma("unroll 4") for (int i = first; i < width; i += threads) {
        squares = fmaf(to_float(x(i)), to_float(x(i)), squares);
    }
    squares = IS_NARROW ? sum_over_lanes(squares) : sum_over_block(squares);
    const float factor = rsqrtf(squares / width + (float)problem.epsilon);

    _Pragma("unroll 4") for (int i = first; i < width; i += threads) {
        const element value = x(i);
        output[i] = to_element(to_float(value) * factor * (ADDS_ONE ? 1.f + to_float(gain[i]) : to_float(gain[i])));
        if (HAS_ADDEND) sum[i] = value;
    }
}
