// output = routed + sigmoid(x · gate) · shared. A block takes one row.

struct Problem {
    i64 width, routed_stride, shared_stride, input_stride, gate_stride, output_stride;
};

extern "C" __global__ void __launch_bounds__(1024)
add_shared_expert(const element* __restrict__ routed, const element* __restrict__ shared,
                  const element* __restrict__ input, const element* __restrict__ gate, element* __restrict__ output,
                  const __grid_constant__ Problem problem) {
    routed += blockIdx.x * problem.routed_stride, shared += blockIdx.x * problem.shared_stride;
    input += blockIdx.x * problem.input_stride, output += blockIdx.x * problem.output_stride;
    float dot = 0.f;
    for (int i = threadIdx.x; i < problem.width; i += blockDim.x) {
        dot = fmaf(to_float(input[i]), to_float(gate[i * problem.gate_stride]), dot);
    }
    const float share = sigmoid(sum_over_block(dot));
    for (int i = threadIdx.x; i < problem.width; i += blockDim.x) {
        output[i] = to_element(fmaf(share, to_float(shared[i]), to_float(routed[i])));
    }
}
