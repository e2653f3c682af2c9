// A 2D or 3D convolution on Ampere and later, as a matmul whose left operand is never written
// out: its rows are the output's pixels, and its K runs over the filter's taps and the input's
// channels. All tensors have their channels innermost.
//
//     shared memory:  STAGES × [ input: TILE_PIXELS × 64 of K | weight: TILE_FILTERS × 64 of K ]
//
// In K, each tap has its channels rounded up to a chunk of eight, and the next tap follows at once.
//
// Parameters: TILE_PIXELS (128), TILE_FILTERS (32, 64, 96 or 128), STAGES, and IS_3D. Without that,
// the axis of frames has one of them.

constexpr int THREADS = 256;
constexpr int WARPS_DOWN = TILE_FILTERS == 128 ? 2 : 4;
// Each warp's part of the tile.
constexpr int WARP_PIXELS = TILE_PIXELS / WARPS_DOWN, WARP_FILTERS = TILE_FILTERS / (THREADS / 32 / WARPS_DOWN);
constexpr int INPUT_BYTES = TILE_PIXELS * PANEL_ROW_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + TILE_FILTERS * PANEL_ROW_BYTES;
constexpr int ROW_CHUNKS = PANEL_COLUMNS / CHUNK_COLUMNS;
constexpr int ROWS_AT_ONCE = THREADS / ROW_CHUNKS;
constexpr int THREAD_PIXELS = TILE_PIXELS / ROWS_AT_ONCE, THREAD_FILTERS = TILE_FILTERS / ROWS_AT_ONCE;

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

DEVICE i64 offset_of(const Strides& strides, int frame, int row, int column) {
    return (IS_3D ? frame * strides.frame : 0) + row * strides.row + column * strides.column;
}

DEVICE int tap_length(const Problem& problem) { return divide_up(problem.channels, CHUNK_COLUMNS) * CHUNK_COLUMNS; }

// Copies one thread's share of each stage: the same chunk of a few rows of both operands.
struct Loader {
    const Problem& problem;
    const u16 *input, *weight;
    int first_filter;
    // For each of its pixels, the place of the filter's first tap, and the offset of that place.
    int front[THREAD_PIXELS], top[THREAD_PIXELS], left[THREAD_PIXELS];
    i64 corner[THREAD_PIXELS];
    // Where its next chunk lies in K.
    int tap_frame = 0, tap_row = 0, tap_column = 0, channel = 0;

    DEVICE Loader(const Problem& problem, const u16* input, const u16* weight, int first_pixel, int first_filter)
        : problem(problem), input(input), weight(weight), first_filter(first_filter) {
        const int frames = IS_3D ? problem.frames.output : 1, height = problem.down.output, width = problem.across.output;
        UNROLL for (int i = 0; i < THREAD_PIXELS; i++) {
            // A row past the end repeats the last pixel, and is not stored.
            const int pixel = min(first_pixel + row(i), (int)problem.pixels - 1);
            front[i] = pixel / width / height % frames * problem.frames.stride - problem.frames.padding;
            top[i] = pixel / width % height * problem.down.stride - problem.down.padding;
            left[i] = pixel % width * problem.across.stride - problem.across.padding;
            corner[i] = pixel / width / height / frames * problem.input.outer + offset_of(problem.input, front[i], top[i], left[i]);
        }
        advance(chunk() * CHUNK_COLUMNS);
    }

    static DEVICE int row(int i) { return threadIdx.x / ROW_CHUNKS + i * ROWS_AT_ONCE; }
    static DEVICE int chunk() { return threadIdx.x % ROW_CHUNKS; }

    DEVICE void advance(int columns) {
        _Pragma("unroll 1") for (channel += columns; channel >= tap_length(problem); channel -= tap_length(problem)) {
            if (++tap_column == (int)problem.across.taps) tap_column = 0, tap_row++;
            if (tap_row == (int)problem.down.taps) tap_row = 0, tap_frame++;
        }
    }

    DEVICE void load_next(u32 stage) {
        // The last step may reach past the last tap.
        const bool has_tap = tap_frame < (int)problem.frames.taps;
        const int bytes = 2 * min(CHUNK_COLUMNS, (int)problem.channels - channel);
        const auto load = [&](u32 tile, int i, const u16* tensor, i64 offset, bool is_inside) {
            is_inside &= has_tap;
            copy_chunk(chunk_address<TILE_PIXELS>(tile, row(i), chunk()), tensor + (is_inside ? offset : 0), is_inside ? bytes : 0);
        };

        const int z = tap_frame * (u32)problem.frames.dilation, y = tap_row * (u32)problem.down.dilation,
                  x = tap_column * (u32)problem.across.dilation;
        const i64 in_input = offset_of(problem.input, z, y, x) + channel;
        UNROLL for (int i = 0; i < THREAD_PIXELS; i++) {
            load(stage, i, input, corner[i] + in_input,
                 (!IS_3D || (u32)front[i] + z < (u32)problem.frames.input) & ((u32)top[i] + y < (u32)problem.down.input) &
                     ((u32)left[i] + x < (u32)problem.across.input));
        }
        const i64 in_weight = offset_of(problem.weight, tap_frame, tap_row, tap_column) + channel;
        UNROLL for (int i = 0; i < THREAD_FILTERS; i++) {
            const int filter = first_filter + row(i);
            load(stage + INPUT_BYTES, i, weight, filter * problem.weight.outer + in_weight, filter < (int)problem.filters);
        }
        advance(PANEL_COLUMNS);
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
    const int across = divide_up(problem.filters, TILE_FILTERS), lane = lane_index(), warp = warp_index();
    const int first_pixel = blockIdx.x / across * TILE_PIXELS, first_filter = blockIdx.x % across * TILE_FILTERS;
    const int warp_pixel = warp % WARPS_DOWN * WARP_PIXELS, warp_filter = warp / WARPS_DOWN * WARP_FILTERS;
    const u32 stages = shared_base();
    const u32 own_input = chunk_address<TILE_PIXELS>(stages, warp_pixel + lane % 16, lane / 16);
    const u32 own_weight =
        chunk_address<TILE_FILTERS>(stages + INPUT_BYTES, warp_filter + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const int steps =
        divide_up(tap_length(problem) * problem.frames.taps * problem.down.taps * problem.across.taps, PANEL_COLUMNS);

    Loader loader(problem, input, weight, first_pixel, first_filter);
    // An empty group past the end keeps the count of pending groups the same.
    const auto start_step = [&](int step) {
        if (step < steps) loader.load_next(stages + step % STAGES * STAGE_BYTES);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    for (int step = 0; step < STAGES - 1; step++) start_step(step);

    float sums[WARP_PIXELS / 16][WARP_FILTERS / 2] = {};
    for (int step = 0; step < steps; step++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        // After this, no warp still reads the stage that the next copies go to.
        __syncthreads();
        start_step(step + STAGES - 1);
        const u32 stage = step % STAGES * STAGE_BYTES;
        UNROLL for (int k = 0; k < PANEL_COLUMNS / 16; k++) {
            u32 left[4], right[WARP_FILTERS / 16][4];
            UNROLL for (int n = 0; n < WARP_FILTERS / 16; n++) {
                LOAD_MATRICES("", right[n], moved<TILE_FILTERS>(own_weight + stage, n, k));
            }
            UNROLL for (int m = 0; m < WARP_PIXELS / 16; m++) {
                LOAD_MATRICES("", left, moved<TILE_PIXELS>(own_input + stage, m, k));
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
