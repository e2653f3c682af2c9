// Hopper's asynchronous instructions: barriers in shared memory, the tensor memory accelerator
// (TMA), and `wgmma`, the matmul that a warpgroup of four warps issues together.

constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUP_ROWS = 64;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The warpgroup that only issues copies gives its registers to those that compute.
DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

struct Barrier {
    u32 address;

    DEVICE Barrier operator[](int index) const { return {address + 8 * index}; }

    DEVICE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }

    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    DEVICE void arrive_and_expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(address), "r"(bytes) : "memory");
    }

    // Until the phase with this parity has ended. On a new barrier, parity 1 counts as ended.
    DEVICE void wait(u32 parity) const {
        asm volatile("{ .reg .pred done; again:"
                     "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "  @!done bra again; }"
                     ::"r"(address), "r"(parity) : "memory");
    }
};

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A place in a ring of buffers, each of which has a barrier for "full" and one for "empty".
template <int LENGTH>
struct RingPosition {
    int stage = 0;
    u32 parity = 0;

    DEVICE void advance() {
        if (++stage == LENGTH) {
            stage = 0;
            parity ^= 1;
        }
    }
};

// Coordinates go innermost first. What lies outside the tensor is read as zero and is not written.
DEVICE void load_box(u32 to, const TensorMap& map, Barrier full, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(full.address), "r"(x), "r"(y) : "memory");
}

DEVICE void load_box(u32 to, const TensorMap& map, Barrier full, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(to), "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

DEVICE void store_box(const TensorMap& map, u32 from, int x, int y) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                 "cp.async.bulk.commit_group;"
                 ::"l"(&map), "r"(from), "r"(x), "r"(y) : "memory");
}

// Until at most so many of this thread's stores are still reading shared memory.
template <int PENDING>
DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Describes 16 steps of a matmul's K in a swizzled tile. `panel_bytes` matters only where the
// K runs down the rows, and is then the distance from one panel to the next.
DEVICE u64 descriptor(u32 address, u32 panel_bytes = 16) {
    constexpr u64 EIGHT_ROWS = 8 * PANEL_ROW_BYTES / 16, SWIZZLE_128 = 1;
    return (address & 0x3ffff) / 16 | (u64)(panel_bytes / 16) << 16 | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
}

// Keeps the compiler from moving a use of these registers across the instruction before or after.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most so many committed groups are still running.
template <int PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define NAMES_32 \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128 NAMES_64 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define WGMMA(columns, count) \
    "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." ELEMENT "." ELEMENT " {" NAMES_##count "}, "

// `multiply` starts a matmul of 64 rows, K = 16 and twice as many columns as `sums` has
// registers. `a` to `e` are the numbers of the operands that follow those registers.
#define DEFINE_MULTIPLY(columns, count, a, b, c, d, e) \
    /* Both operands are in shared memory. Unless it `adds`, it overwrites the sums. */ \
    template <bool IS_K_DOWN_ROWS> \
    DEVICE void multiply(float (&sums)[count], u64 left, u64 right, bool adds) { \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #c ", 0;" \
                     WGMMA(columns, count) "%" #a ", %" #b ", adds, 1, 1, 0, %" #d "; }" \
                     : SUMS_##count(0) \
                     : "l"(left), "l"(right), "r"((int)adds), "n"((int)IS_K_DOWN_ROWS)); \
    } \
    /* The left one is in four registers, and the right one's K runs down its rows. */ \
    DEVICE void multiply(float (&sums)[count], const u32* left, u64 right) { \
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, 1, 0;" \
                     WGMMA(columns, count) "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", adds, 1, 1, 1; }" \
                     : SUMS_##count(0) \
                     : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)); \
    }

DEFINE_MULTIPLY(64, 32, 32, 33, 34, 35, 36)
DEFINE_MULTIPLY(128, 64, 64, 65, 66, 67, 68)
DEFINE_MULTIPLY(256, 128, 128, 129, 130, 131, 132)
