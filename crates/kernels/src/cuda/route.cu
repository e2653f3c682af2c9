// Chooses each token's experts, decides which of them the cache keeps, and writes the plan. It is
// one block, with a thread for each expert.
//
// The cache evicts only experts that this pass does not use, so every slot that the plan names
// holds its expert until the next pass. Misses that find no such slot go to the staging memory, or
// failing that are read where they lie on the host.
//
// Parameters: HAS_BANK. Without a bank, every tile is in round 0 and has no address.

constexpr int MAX_EXPERTS = 1024;
// A use counts half as much after 32 passes.
constexpr float HEAT_KEPT = 0.9786f;
// The weight of the past in the mean of a pass's misses.
constexpr float MISSES_KEPT = 0.9f;

struct Problem {
    i64 tokens, experts, per_token, is_normalized, scores_stride, tile_pairs, tiles;
    i64 slots, staging_slots, rounds, slot_bytes, slots_at, host_address;
    Plan plan;
};

// The start of a bank. It begins as zeros, and the host reads the counters.
struct Table {
    u64 uses, misses;
    double recent_misses;
    struct {
        int slot_plus_one;
        float heat;
    } entries[MAX_EXPERTS];
};

// Orders floats as unsigned integers, above zero, with NaN at the ends.
DEVICE u32 sort_key(float score) {
    const u32 bits = __float_as_uint(score);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

// A warp's work for one token. Of equal scores the first wins. The shares are a softmax.
DEVICE void choose(const element* scores, int* chosen, float* shares, int* counts, const Problem& problem) {
    const int lane = lane_index(), experts = problem.experts;
    u32 last_key = ~0u;
    int last = -1;
    float best = 0.f, total = 0.f;
    for (int rank = 0; rank < problem.per_token; rank++) {
        u32 own_key = 0, own = 0;
        for (int expert = lane; expert < experts; expert += 32) {
            const u32 key = sort_key(to_float(scores[expert]));
            if ((key < last_key || key == last_key && expert > last) && key > own_key) own_key = key, own = expert;
        }
        last_key = __reduce_max_sync(WHOLE_WARP, own_key);
        last = __reduce_min_sync(WHOLE_WARP, own_key == last_key ? own : ~0u);
        const float score = to_float(scores[last]);
        if (rank == 0) best = score;
        const float weight = expf(score - best);
        total += weight;
        if (lane == rank % 32) {
            chosen[rank] = last, shares[rank] = weight;
            atomicAdd(counts + last, 1);
        }
    }
    if (!problem.is_normalized) {
        total = 0.f;
        for (int expert = lane; expert < experts; expert += 32) total += expf(to_float(scores[expert]) - best);
        total = sum_over_lanes(total);
    }
    for (int rank = lane; rank < problem.per_token; rank += 32) shares[rank] /= total;
}

// Gives this thread's expert an address and a round, and lists its fetch if it needs one.
DEVICE void place(Tile& tile, int count, u8* bank, u8* staging, u8* plan, const Problem& problem) {
    __shared__ float heats[MAX_EXPERTS];
    __shared__ int freed[MAX_EXPERTS];
    __shared__ u8 roles[MAX_EXPERTS];
    enum : u8 { STAYS, MISSED, EVICTABLE };
    Table& table = *(Table*)bank;
    const int expert = threadIdx.x, experts = problem.experts, slots = problem.slots;
    const bool exists = expert < experts;

    int slot = !exists ? -1 : slots == experts ? expert : table.entries[expert].slot_plus_one - 1;
    // A prompt counts as one pass, so that it does not flush what decoding keeps using.
    const float heat = exists ? table.entries[expert].heat * HEAT_KEPT + (float)count / problem.tokens : 0.f;
    const u8 role = count > 0 && slot < 0 ? MISSED : count == 0 && slot >= 0 ? EVICTABLE : STAYS;
    heats[expert] = heat, roles[expert] = role;
    const int empty = slots - __syncthreads_count(slot >= 0), used = __syncthreads_count(count > 0);
    const int misses = __syncthreads_count(role == MISSED), evictable = __syncthreads_count(role == EVICTABLE);

    // The hottest misses get the empty slots, and then those of the coldest experts.
    int rank = 0;
    if (misses > 0 && role != STAYS) {
        _Pragma("unroll 8") for (int other = 0; other < experts; other++) {
            const bool is_before = heats[other] == heat ? other < expert : (heats[other] > heat) == (role == MISSED);
            rank += roles[other] == role && is_before;
        }
    }
    if (role == EVICTABLE && rank < misses - empty) freed[rank] = slot, slot = -1;
    __syncthreads();
    const int admitted = min(misses, empty + evictable), staging_slots = problem.staging_slots;
    if (role == MISSED && rank < admitted) slot = rank < empty ? slots - empty + rank : freed[rank - empty];

    const u64 on_host = problem.host_address + expert * problem.slot_bytes;
    const int waiting = rank - admitted, fetches = min(misses, admitted + (int)problem.rounds * staging_slots);
    tile.address = slot >= 0 ? (u64)bank + problem.slots_at + slot * problem.slot_bytes : on_host;
    if (role == MISSED && rank < fetches) {
        if (slot < 0) {
            tile.address = (u64)staging + waiting % staging_slots * problem.slot_bytes;
            tile.round = waiting / staging_slots;
        }
        ((Fetch*)(plan + problem.plan.fetches_at))[rank] = {(const uint4*)on_host, (uint4*)tile.address};
    }
    const int round = threadIdx.x;
    if (round <= problem.rounds) {
        ((int*)(plan + problem.plan.rounds_at))[round] = round == 0 ? 0 : min(admitted + round * staging_slots, fetches);
    }
    if (exists) table.entries[expert] = {slot + 1, heat};
    if (expert == 0) {
        table.uses += used, table.misses += misses;
        table.recent_misses = MISSES_KEPT * (float)table.recent_misses + (1.f - MISSES_KEPT) * misses;
    }
}

// `loads` gets the number of pairs of each expert.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS)
route(const element* scores, u8* bank, u8* staging, u8* plan, float* loads, const __grid_constant__ Problem problem) {
    __shared__ int counts[MAX_EXPERTS];
    const int expert = threadIdx.x, per_token = problem.per_token, tile_pairs = problem.tile_pairs;
    int* chosen = (int*)(plan + problem.plan.experts_at);
    counts[expert] = 0;
    __syncthreads();
    for (int token = threadIdx.x / 32; token < problem.tokens; token += blockDim.x / 32) {
        float* shares = (float*)(plan + problem.plan.shares_at) + token * per_token;
        choose(scores + token * problem.scores_stride, chosen + token * per_token, shares, counts, problem);
    }
    __syncthreads();

    const int count = counts[expert], tile_shift = __ffs(tile_pairs) - 1;
    Tile tile = {0, 0, 0, 0};
    int first_tile = 0, tiles = 0;
    _Pragma("unroll 8") for (int other = 0; other < problem.experts; other++) {
        const int own_tiles = counts[other] + tile_pairs - 1 >> tile_shift;
        if (other < expert) tile.first += counts[other], first_tile += own_tiles;
        tiles += own_tiles;
    }
    __syncthreads();
    counts[expert] = tile.first;
    if (HAS_BANK) place(tile, count, bank, staging, plan, problem);
    else if (expert < problem.experts) loads[expert] = count;
    __syncthreads();

    for (int left = count; left > 0; left -= tile_pairs, tile.first += tile_pairs) {
        tile.pairs = min(left, tile_pairs);
        ((Tile*)plan)[first_tile++] = tile;
    }
    for (int i = tiles + threadIdx.x; i < problem.tiles; i += blockDim.x) ((Tile*)plan)[i] = {0, NO_ROUND, 0, 0};
    // A pair's place in its tile changes none of its numbers, so any order will do.
    for (int pair = threadIdx.x; pair < problem.tokens * per_token; pair += blockDim.x) {
        ((int*)(plan + problem.plan.sorted_at))[atomicAdd(counts + chosen[pair], 1)] = pair;
    }
}
