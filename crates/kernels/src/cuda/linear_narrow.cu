// output[rows, columns] = scale × input[rows, K] · weight[columns, K]ᵀ for a few columns, as in the
// first factor of a LoRA.
//
// Such an output has too few tiles to hide the wait for each step along K. So a block's warps share
// K out among them, load their operands straight into registers, and add their sums up at the end.
// K must be whole lines of 128 bytes.
//
// Parameters: TILE (32), WARPS (8).

constexpr int CHUNK = 16 / sizeof(element), LINE = 8 * CHUNK;

struct Problem {
    i64 rows, columns, k, input_stride, weight_stride, output_stride;
    double scale;
};

// A lane's share of one line of each of four rows. It takes whole chunks, which are not the places
// along K that `mma.sync` expects. Both operands are permuted alike, so the sums are the same.
struct Lines {
    u32 words[TILE / 8][2][4];

    DEVICE Lines(const element* matrix, i64 stride, int first_row, int rows, int first_k) {
        UNROLL for (int i = 0; i < TILE / 8; i++) {
            // A row past the end repeats the last one, and is not stored.
            const element* row = matrix + min(first_row + 8 * i + lane_index() / 4, rows - 1) * stride + first_k;
            UNROLL for (int half = 0; half < 2; half++) load_words(words[i][half], row + (4 * half + lane_index() % 4) * CHUNK);
        }
    }

    // One of the two registers that eight rows have for each of a line's four matmuls.
    DEVICE u32 at(int eight, int part, int second) const { return as_factor(words[eight][part / 2][part % 2 * 2 + second]); }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
linear_narrow(const element* input, const element* weight, element* __restrict__ output,
              const __grid_constant__ Problem problem) {
    const int across = divide_up(problem.columns, TILE), lane = lane_index(), warp = warp_index();
    const int first_row = blockIdx.x / across * TILE, first_column = blockIdx.x % across * TILE;
    float sums[TILE / 16][TILE / 2] = {};
    _Pragma("unroll 2") for (int k = warp * LINE; k < problem.k; k += WARPS * LINE) {
        const Lines left(input, problem.input_stride, first_row, problem.rows, k);
        const Lines right(weight, problem.weight_stride, first_column, problem.columns, k);
        UNROLL for (int part = 0; part < 4; part++) {
            UNROLL for (int i = 0; i < TILE / 8; i += 2) {
                UNROLL for (int j = 0; j < TILE / 8; j += 2) {
                    const u32 a[] = {left.at(i, part, 0), left.at(i + 1, part, 0), left.at(i, part, 1), left.at(i + 1, part, 1)};
                    const u32 b[] = {right.at(j, part, 0), right.at(j, part, 1), right.at(j + 1, part, 0), right.at(j + 1, part, 1)};
                    multiply(sums[i / 2] + 4 * j, a, b);
                }
            }
        }
    }

    __shared__ float partial[WARPS][TILE][TILE + 1];
    UNROLL for (int i = 0; i < TILE / 16; i++) {
        UNROLL for (int at = 0; at < TILE / 2; at++) {
            partial[warp][16 * i + at / 2 % 2 * 8 + lane / 4][at / 4 * 8 + lane % 4 * 2 + at % 2] = sums[i][at];
        }
    }
    __syncthreads();
    for (int row = warp; row < TILE; row += WARPS) {
        float sum = 0.f;
        UNROLL for (int i = 0; i < WARPS; i++) sum += partial[i][row][lane];
        if (first_row + row < problem.rows && first_column + lane < problem.columns) {
            output[(first_row + row) * problem.output_stride + first_column + lane] = to_element(sum * (float)problem.scale);
        }
    }
}
