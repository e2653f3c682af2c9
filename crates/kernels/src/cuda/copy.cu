// Copies a tensor of any strides into rows that start at multiples of eight elements, and pads each
// with zeros to such a multiple. A thread writes one such chunk of a row.
//
// CubeCL's own copy reads whole vectors if the smallest stride allows it, whatever the others are.
//
// Parameters: RANK, which is at most 8.

struct Problem {
    i64 chunks, output_stride, lengths[8], strides[8];
};

extern "C" __global__ void copy_into_rows(const element* __restrict__ input, element* __restrict__ output,
                                          const __grid_constant__ Problem problem) {
    const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= problem.chunks) return;
    const int width = problem.lengths[RANK - 1], row_chunks = divide_up(width, CHUNK_COLUMNS);
    const int first = index % row_chunks * CHUNK_COLUMNS;
    i64 row = index / row_chunks;
    output += row * problem.output_stride + first;
    UNROLL for (int axis = RANK - 2; axis >= 0; axis--) {
        input += row % problem.lengths[axis] * problem.strides[axis];
        row /= problem.lengths[axis];
    }

    struct __align__(16) {
        element values[CHUNK_COLUMNS];
    } chunk = {};
    UNROLL for (int i = 0; i < CHUNK_COLUMNS; i++) {
        if (first + i < width) chunk.values[i] = input[(first + i) * problem.strides[RANK - 1]];
    }
    *(decltype(chunk)*)output = chunk;
}
