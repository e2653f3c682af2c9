// What kernels for Ampere and later share: asynchronous copies into shared memory, and `mma.sync`,
// the matmul of one warp.

// Starts copying `bytes`, which are at most 16, and fills the rest of the chunk with zeros.
DEVICE void copy_chunk(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

#define LOAD_MATRICES(modifier, registers, address) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3]) \
                 : "r"(address))

#if IS_F32
#define MMA "m16n8k8.row.col.f32.tf32.tf32.f32"
#else
#define MMA "m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32"
#endif

// A register of elements as tensor cores take it. They would cut f32 to TF32 without rounding.
DEVICE u32 as_factor(u32 word) {
#if IS_F32
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
    return word;
}

// Adds a matmul of 16 rows by 16 columns, over 32 bytes of K, to eight registers.
DEVICE void multiply(float* sums, const u32* left, const u32 (&right)[4]) {
    UNROLL for (int i = 0; i < 2; i++) {
        asm("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums[4 * i]), "+f"(sums[4 * i + 1]), "+f"(sums[4 * i + 2]), "+f"(sums[4 * i + 3])
            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * i]), "r"(right[2 * i + 1]));
    }
}

// Moves a lane's address in a tile of `ROWS` by so many sixteens of rows and of columns. Written
// this way, the offsets become constants in the instructions and take no registers.
template <int ROWS>
DEVICE u32 moved(u32 address, int down, int across) {
    return (address ^ across % 4 * 32) + (across / 4 * ROWS + down * 16) * PANEL_ROW_BYTES;
}
