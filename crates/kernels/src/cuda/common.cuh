// What every kernel here uses. Nothing includes a header: the host joins these files, after
// `#define`s for the names that each lists as its parameters.
//
// Parameters: IS_BF16, which is 0 for f16.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NEGATIVE_INFINITY __int_as_float(0xff800000)

#if IS_BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

constexpr u32 WHOLE_WARP = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }

// Through a shuffle, so that the compiler knows it to be the same in every lane.
DEVICE int warp_index() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

DEVICE int divide_up(int count, int size) { return (count - 1) / size + 1; }

// The first row and column of a matmul's tile. Tiles go down a band of 2048 rows before they go
// across, so that those which are computed at one time share their operands in L2.
template <int ROWS, int COLUMNS>
DEVICE int2 corner_of_tile(int tile, int rows, int columns) {
    constexpr int BAND = 2048 / ROWS;
    const int in_a_band = BAND * divide_up(columns, COLUMNS);
    const int top = tile / in_a_band * BAND, index = tile % in_a_band, height = min(BAND, divide_up(rows, ROWS) - top);
    return make_int2((top + index % height) * ROWS, index / height * COLUMNS);
}

// Rounds two values to elements, with the first in the low half.
DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE float widen(u16 element) {
#if IS_BF16
    return __uint_as_float((u32)element << 16);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(element));
    return value;
#endif
}

// The address of the launch's shared memory, rounded up as swizzled tiles need it. A front end that
// cannot ask for dynamic shared memory defines STATIC_SHARED_BYTES.
DEVICE u32 shared_base() {
#ifdef STATIC_SHARED_BYTES
    __shared__ u8 shared[STATIC_SHARED_BYTES];
#else
    extern __shared__ u8 shared[];
#endif
    return ((u32)__cvta_generic_to_shared(shared) + 1023) & ~1023u;
}

// A tile in shared memory is a series of panels, each of 64 columns and all its rows. A panel's row
// is eight chunks of 16 bytes, whose order is XORed with the row's index so that a column lies in
// every bank. This is the 128-byte swizzle of the tensor memory accelerator (TMA).
//
//     panel 0, row 0:  0 1 2 3 4 5 6 7      panel 1, row 0:  8 9 ...
//              row 1:  1 0 3 2 5 4 7 6               row 1:  9 8 ...
constexpr int PANEL_COLUMNS = 64;
constexpr int PANEL_ROW_BYTES = 128;
constexpr int CHUNK_COLUMNS = 8;

template <int ROWS>
DEVICE u32 chunk_address(u32 tile, int row, int chunk) {
    return tile + (chunk / 8 * ROWS + row) * PANEL_ROW_BYTES + ((chunk ^ row) & 7) * 16;
}

// Tensor cores give a warp 16 rows of results. Register `4 * i + 2 * half + j` of a lane holds
//
//     row `lane / 4 + 8 * half`,  column `8 * i + 2 * (lane % 4) + j`.
//
// Packed in pairs, each eight registers are also the left operand of a matmul with K = 16.
constexpr int WARP_ROWS = 16;
