// Copies a round's missed experts over the link, from pinned host memory to their slots.

struct Problem {
    i64 round, slot_vectors;
    Plan plan;
};

// The vectors that a thread has on their way at once.
constexpr int DEPTH = 4;

extern "C" __global__ void fetch_experts(const u8* plan, const __grid_constant__ Problem problem) {
    const int* rounds = (const int*)(plan + problem.plan.rounds_at) + problem.round;
    const Fetch* fetches = (const Fetch*)(plan + problem.plan.fetches_at) + rounds[0];
    const u32 pieces = divide_up(problem.slot_vectors, DEPTH * blockDim.x);
    for (u32 piece = blockIdx.x; piece < (rounds[1] - rounds[0]) * pieces; piece += gridDim.x) {
        const Fetch fetch = fetches[piece / pieces];
        const u32 first = piece % pieces * DEPTH * blockDim.x + threadIdx.x;
        uint4 vectors[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (first + i * blockDim.x < problem.slot_vectors) vectors[i] = __ldcs(fetch.from + first + i * blockDim.x);
        }
        UNROLL for (int i = 0; i < DEPTH; i++) {
            if (first + i * blockDim.x < problem.slot_vectors) fetch.to[first + i * blockDim.x] = vectors[i];
        }
    }
}
