// output = x / √(mean(x²) + epsilon) · gain along each row. With HAS_ADDEND, x is the sum of the
// input and the addend, which is rounded and written out too. A block takes one row.
//
// Parameters: HAS_ADDEND.

struct Problem {
    i64 width, input_stride, addend_stride, output_stride;
    double epsilon;
};

extern "C" __global__ void __launch_bounds__(1024)
rms_norm(const element* __restrict__ input, const element* __restrict__ gain, const element* __restrict__ addend,
         element* output, element* sum, const __grid_constant__ Problem problem) {
    __shared__ float partials[32];
    const int width = problem.width;
    input += blockIdx.x * problem.input_stride, addend += blockIdx.x * problem.addend_stride;
    output += blockIdx.x * problem.output_stride, sum += blockIdx.x * problem.output_stride;
    const auto x = [&](int i) { return HAS_ADDEND ? to_element(to_float(input[i]) + to_float(addend[i])) : input[i]; };

    float squares = 0.f;
    _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += blockDim.x) {
        squares = fmaf(to_float(x(i)), to_float(x(i)), squares);
    }
    squares = sum_over_lanes(squares);
    if (lane_index() == 0) partials[threadIdx.x / 32] = squares;
    __syncthreads();
    squares = sum_over_lanes(lane_index() < blockDim.x / 32 ? partials[lane_index()] : 0.f);
    const float factor = rsqrtf(squares / width + (float)problem.epsilon);

    _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const element value = x(i);
        output[i] = to_element(to_float(value) * factor * to_float(gain[i]));
        if (HAS_ADDEND) sum[i] = value;
    }
}
