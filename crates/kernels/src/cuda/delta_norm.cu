// An RMS norm of each head of the output, times the SiLU of its gate, in place. A warp takes one
// head of one token.

extern "C" __global__ void delta_norm(const element* __restrict__ gate, const element* __restrict__ gain,
                                      element* __restrict__ output, const __grid_constant__ Problem problem) {
    const u32 heads = problem.value_heads, token = warp_in_grid() / heads, size = problem.value_size;
    if (token >= problem.tokens) return;
    gate += token * problem.gate_stride + warp_in_grid() % heads * size;
    output += token * problem.output_stride + warp_in_grid() % heads * size;
    const float factor = inverse_rms(output, size, problem.epsilon);
    for (int i = lane_index(); i < size; i += 32) {
        output[i] = to_element(to_float(output[i]) * factor * to_float(gain[i]) * silu(to_float(gate[i])));
    }
}
