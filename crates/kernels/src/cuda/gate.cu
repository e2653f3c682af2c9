// A gate over a whole tensor. A block takes part of a row.
//
// Parameters: those of activation.cuh.

struct Problem {
    i64 width, block_width, gate_stride, up_stride, output_stride;
};

extern "C" __global__ void apply_gate(const element* __restrict__ gate, const element* __restrict__ up,
                                      element* __restrict__ output, const __grid_constant__ Problem problem) {
    const u32 blocks = divide_up(problem.width, problem.block_width), row = blockIdx.x / blocks;
    const int first = blockIdx.x % blocks * problem.block_width, end = min(first + problem.block_width, problem.width);
    gate += row * problem.gate_stride, up += row * problem.up_stride, output += row * problem.output_stride;
    _Pragma("unroll 4") for (int i = first + threadIdx.x; i < end; i += blockDim.x) {
        output[i] = to_element(gated(to_float(gate[i]), to_float(up[i])));
    }
}
