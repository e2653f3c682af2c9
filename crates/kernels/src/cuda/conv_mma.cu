// A 2D or 3D convolution on Ampere and later, as a matmul whose left operand is never written
// out: its rows are the output's pixels, and its K runs over the filter's taps and the input's
// channels. All tensors have their channels innermost.
//
//     shared memory:  STAGES × [ input: TILE pixels × 64 channels | weight: TILE filters × 64 channels ]
//
// Parameters: TILE (128), STAGES, and IS_3D. Without that, the axis of frames has one of them.

constexpr int THREADS = 256;
// Each warp's part of the tile.
constexpr int WARP_PIXELS = 64, WARP_FILTERS = 32;
constexpr int OPERAND_BYTES = TILE * PANEL_ROW_BYTES;
constexpr int ROW_CHUNKS = PANEL_COLUMNS / CHUNK_COLUMNS;
constexpr int ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
constexpr int THREAD_ROWS = TILE / ROWS_AT_ONCE;

struct Axis {
    i64 input, output, taps, stride, padding, dilation;
};

struct Strides {
    i64 outer, frame, row, column;
};

struct Problem {
    i64 pixels, filters, channels, bias_stride, has_bias;
    Axis frames, down, across;
    Strides input, weight;
};

// Copies one thread's share of each stage: the same chunk of a few rows of both operands.
struct Loader {
    const Problem& problem;
    const u16 *input, *weight;
    int first_filter;
    // For each of its pixels, the image and the place of the filter's first tap in it.
    int image[THREAD_ROWS], front[THREAD_ROWS], top[THREAD_ROWS], left[THREAD_ROWS];
    int tap_frame = 0, tap_row = 0, tap_column = 0, first_channel = 0;

    DEVICE Loader(const Problem& problem, const u16* input, const u16* weight, int first_pixel, int first_filter)
        : problem(problem), input(input), weight(weight), first_filter(first_filter) {
        const int frames = IS_3D ? problem.frames.output : 1, height = problem.down.output, width = problem.across.output;
        UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
            // A row past the end repeats the last pixel, and is not stored.
            const int pixel = min(first_pixel + row(i), (int)problem.pixels - 1);
            image[i] = pixel / width / height / frames;
            front[i] = pixel / width / height % frames * problem.frames.stride - problem.frames.padding;
            top[i] = pixel / width % height * problem.down.stride - problem.down.padding;
            left[i] = pixel % width * problem.across.stride - problem.across.padding;
        }
    }

    static DEVICE int row(int i) { return threadIdx.x / ROW_CHUNKS + i * ROWS_AT_ONCE; }

    DEVICE void load_next(u32 stage) {
        const int chunk = threadIdx.x % ROW_CHUNKS, channel = first_channel + chunk * CHUNK_COLUMNS;
        const int bytes = 2 * max(0, min(CHUNK_COLUMNS, (int)problem.channels - channel));
        const auto load = [&](u32 to, const u16* tensor, Strides strides, int outer, int z, int y, int x, bool is_inside) {
            const i64 offset = outer * strides.outer + (IS_3D ? z * strides.frame : 0) + y * strides.row + x * strides.column + channel;
            is_inside &= bytes > 0;
            copy_chunk(to, is_inside ? tensor + offset : tensor, is_inside ? bytes : 0);
        };
        UNROLL for (int i = 0; i < THREAD_ROWS; i++) {
            const int z = front[i] + tap_frame * (int)problem.frames.dilation;
            const int y = top[i] + tap_row * (int)problem.down.dilation;
            const int x = left[i] + tap_column * (int)problem.across.dilation;
            const int filter = first_filter + row(i);
            const u32 to = chunk_address<TILE>(stage, row(i), chunk);
            load(to, input, problem.input, image[i], z, y, x,
                 (!IS_3D || (u32)z < (u32)problem.frames.input) && (u32)y < (u32)problem.down.input && (u32)x < (u32)problem.across.input);
            load(to + OPERAND_BYTES, weight, problem.weight, filter, tap_frame, tap_row, tap_column, filter < problem.filters);
        }
        if (++tap_column < problem.across.taps) return;
        tap_column = 0;
        if (++tap_row < problem.down.taps) return;
        tap_row = 0;
        if (IS_3D && ++tap_frame < problem.frames.taps) return;
        tap_frame = 0;
        first_channel += PANEL_COLUMNS;
    }
};

// Stores two adjacent filters' sums for one pixel.
DEVICE void store_pair(u16* output, const u16* bias, const Problem& problem, int pixel, int filter,
                       float first, float second) {
    if (pixel >= problem.pixels || filter >= problem.filters) return;
    const bool has_second = filter + 1 < problem.filters;
    if (problem.has_bias) {
        first += widen(bias[filter * problem.bias_stride]);
        if (has_second) second += widen(bias[(filter + 1) * problem.bias_stride]);
    }
    const u32 pair = pack(first, second);
    output += pixel * problem.filters + filter;
    if (problem.filters % 2 == 0) {
        *(u32*)output = pair;
    } else {
        output[0] = pair;
        if (has_second) output[1] = pair >> 16;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
conv_mma(const u16* input, const u16* weight, const u16* __restrict__ bias, u16* __restrict__ output,
         const __grid_constant__ Problem problem) {
    const int across = divide_up(problem.filters, TILE), lane = lane_index(), warp = warp_index();
    const int first_pixel = blockIdx.x / across * TILE, first_filter = blockIdx.x % across * TILE;
    const int warp_pixel = warp % 2 * WARP_PIXELS, warp_filter = warp / 2 * WARP_FILTERS;
    const u32 stages = shared_base();
    const u32 own_input = chunk_address<TILE>(stages, warp_pixel + lane % 16, lane / 16);
    const u32 own_weight =
        chunk_address<TILE>(stages + OPERAND_BYTES, warp_filter + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const int steps = divide_up(problem.channels, PANEL_COLUMNS) * problem.frames.taps * problem.down.taps * problem.across.taps;

    Loader loader(problem, input, weight, first_pixel, first_filter);
    // An empty group past the end keeps the count of pending groups the same.
    const auto start_step = [&](int step) {
        if (step < steps) loader.load_next(stages + step % STAGES * 2 * OPERAND_BYTES);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    for (int step = 0; step < STAGES - 1; step++) start_step(step);

    float sums[WARP_PIXELS / 16][WARP_FILTERS / 2] = {};
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        // After this, no warp still reads the stage that the next copies go to.
        __syncthreads();
        start_step(step + STAGES - 1);
        const u32 stage = step % STAGES * 2 * OPERAND_BYTES;
        UNROLL for (int k = 0; k < PANEL_COLUMNS / 16; k++) {
            u32 left[4], right[WARP_FILTERS / 16][4];
            UNROLL for (int n = 0; n < WARP_FILTERS / 16; n++) {
                LOAD_MATRICES("", right[n], moved<TILE>(own_weight + stage, n, k));
            }
            UNROLL for (int m = 0; m < WARP_PIXELS / 16; m++) {
                LOAD_MATRICES("", left, moved<TILE>(own_input + stage, m, k));
                UNROLL for (int n = 0; n < WARP_FILTERS / 16; n++) multiply(sums[m] + 8 * n, left, right[n]);
            }
        }
    }

    UNROLL for (int m = 0; m < WARP_PIXELS / 16; m++) {
        UNROLL for (int i = 0; i < WARP_FILTERS / 2; i += 2) {
            store_pair(output, bias, problem, first_pixel + warp_pixel + 16 * m + lane / 4 + i / 2 % 2 * 8,
                       first_filter + warp_filter + i / 4 * 8 + lane % 4 * 2, sums[m][i], sums[m][i + 1]);
        }
    }
}
