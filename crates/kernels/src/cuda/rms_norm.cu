// output = x / √(mean(x²) + epsilon) · gain along each row. With HAS_ADDEND, x is the sum of the
// input and the addend, which is rounded and written out too. A block takes one row.
//
// Parameters: HAS_ADDEND, and ADDS_ONE, which adds one to the gain.

struct Problem {
    i64 width, input_stride, addend_stride, output_stride;
    double epsilon;
};

extern "C" __global__ void __launch_bounds__(1024)
rms_norm(const element* __restrict__ input, const element* __restrict__ gain, const element* __restrict__ addend,
         element* output, element* sum, const __grid_constant__ Problem problem) {
    const int width = problem.width;
    input += blockIdx.x * problem.input_stride, addend += blockIdx.x * problem.addend_stride;
    output += blockIdx.x * problem.output_stride, sum += blockIdx.x * problem.output_stride;
    const auto x = [&](int i) { return HAS_ADDEND ? to_element(to_float(input[i]) + to_float(addend[i])) : input[i]; };

    float squares = 0.f;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += blockDim.x) {
        squares = fmaf(to_float(x(i)), to_float(x(i)), squares);
    }
    const float factor = rsqrtf(sum_over_block(squares) / width + (float)problem.epsilon);

    _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const element value = x(i);
        output[i] = to_element(to_float(value) * factor * (ADDS_ONE ? 1.f + to_float(gain[i]) : to_float(gain[i])));
        if (HAS_ADDEND) sum[i] = value;
    }
}
