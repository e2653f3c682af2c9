// What the three kernels of a gated delta net share.
//
// A token's *channels* are its queries, its keys and its values, head by head.

// The strides are from one row to the next.
struct Problem {
    i64 tokens, key_heads, key_size, value_heads, value_size, taps, is_as_in_gguf;
    i64 input_stride, gate_stride, step_stride, strength_stride, taps_stride, history_stride, state_stride;
    i64 mixed_stride, output_stride, new_history_stride, new_state_stride;
    double epsilon;
};

DEVICE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }
