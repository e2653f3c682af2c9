// What both attention kernels share: softmax(scale · Q Kᵀ + bias, masked) · V, one tile of keys at a
// time, with a running maximum and sum for each query. The scores are never written out.
//
// As in Burn, a true mask hides a key, the causal mask is aligned with the last query and key, and
// a query that sees no key gives zeros.
//
// Parameters: HEAD (64, 128, 256 or 512), TILE_QUERIES, TILE_KEYS, IS_CAUSAL, HAS_WINDOW, HAS_SINKS,
// MASK_BYTES and BIAS_BYTES (the size of an element, or 0 for none), and IS_SCALE_POSITIVE.

// Registers hold the outputs for so many of a head's values. Each such part has a block of its own.
constexpr int PART = HEAD < 256 ? HEAD : 256;
constexpr int SCORES = TILE_KEYS / 2;
constexpr int OUTPUTS = PART / 2;
constexpr int PART_CHUNKS = PART / CHUNK_COLUMNS;
constexpr int QUERY_TILE_BYTES = 2 * TILE_QUERIES * HEAD;
constexpr int KEY_TILE_BYTES = 2 * TILE_KEYS * HEAD;
constexpr float LOG2_E = 1.4426950408889634f;
// A positive scale keeps the scores' order, so it can wait for the exponent's multiply-add.
constexpr bool IS_SCALE_DEFERRED = IS_SCALE_POSITIVE && BIAS_BYTES == 0;

// In elements. An axis that is broadcast has 0.
struct Strides {
    i64 batch, head, row, column;
};

struct Problem {
    i64 heads, queries, keys, window;
    double scale;
    Strides query, key, value, mask, bias;
};

// The end of the keys that a query sees.
DEVICE int keys_up_to(int query, const Problem& problem) {
    return (int)problem.keys - (IS_CAUSAL ? max((int)problem.queries - 1 - query, 0) : 0);
}

// The queries of one block, which all belong to one head.
struct Tile {
    int batch, head, first_query, first_column;
    // The tiles of keys that any of them can see.
    int skipped_tiles, key_tiles;

    DEVICE explicit Tile(const Problem& problem) {
        const u32 tiles = divide_up(problem.queries, TILE_QUERIES), heads = problem.heads;
        const u32 block = blockIdx.x / (HEAD / PART), index = block % tiles;
        first_column = blockIdx.x % (HEAD / PART) * PART;
        // Late queries see the most keys, so they start first.
        first_query = (IS_CAUSAL ? tiles - 1 - index : index) * TILE_QUERIES;
        head = block / tiles % heads;
        batch = block / tiles / heads;
        skipped_tiles = HAS_WINDOW ? max(keys_up_to(first_query, problem) - (int)problem.window, 0) / TILE_KEYS : 0;
        key_tiles = divide_up(max(keys_up_to(first_query + TILE_QUERIES - 1, problem), 1), TILE_KEYS) - skipped_tiles;
    }

    DEVICE int first_key(int key_tile) const { return (skipped_tiles + key_tile) * TILE_KEYS; }

    DEVICE i64 offset(const Strides& strides) const { return batch * strides.batch + head * strides.head; }
};

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Sixteen queries of one warp, in the register layout that common.cuh describes.
struct Rows {
    float outputs[OUTPUTS] = {};
    // For each of the lane's two queries. The sum covers only the lane's own keys.
    float maximum[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
    float sum[2] = {};
    // What the outputs so far must be multiplied by, now that the maximum has moved.
    float correction[2] = {};

    // Turns a tile's scores into shares that are not yet normalised.
    DEVICE void weigh(float (&scores)[SCORES], float scale) {
        const float factor = IS_SCALE_DEFERRED ? scale * LOG2_E : LOG2_E;
        UNROLL for (int half = 0; half < 2; half++) {
            float peak = maximum[half];
            UNROLL for (int i = 2 * half; i < SCORES; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
            peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, 1));
            peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, 2));
            const float base = peak == NEGATIVE_INFINITY ? 0.f : peak;
            correction[half] = exp2_fast((maximum[half] - base) * factor);
            maximum[half] = peak;

            float total = 0.f;
            UNROLL for (int i = 0; i < SCORES / 2; i++) {
                float& score = scores[i / 2 * 4 + 2 * half + i % 2];
                // A bias may be the lowest float, which must be subtracted before it is scaled.
                score = exp2_fast(IS_SCALE_DEFERRED ? fmaf(score, factor, -base * factor) : (score - base) * factor);
                total += score;
            }
            sum[half] = fmaf(sum[half], correction[half], total);
        }
    }

    DEVICE void correct_outputs() {
        UNROLL for (int i = 0; i < OUTPUTS; i++) outputs[i] *= correction[i / 2 % 2];
    }

    // `row` counts from the tile's first query. These rows of `query_tile` are overwritten, to turn
    // the lanes' pairs into stores of 16 bytes. The output is laid out as [batch, query, head, HEAD].
    DEVICE void store(u16* output, const u16* sinks, u32 query_tile, int row, const Tile& tile, const Problem& problem) {
        const int lane = lane_index();
        UNROLL for (int half = 0; half < 2; half++) {
            float total = sum[half] + __shfl_xor_sync(WHOLE_WARP, sum[half], 1);
            total += __shfl_xor_sync(WHOLE_WARP, total, 2);
            if (HAS_SINKS) {
                const float peak = IS_SCALE_DEFERRED ? maximum[half] * (float)problem.scale : maximum[half];
                total += exp2_fast((widen(sinks[tile.batch * problem.heads + tile.head]) - peak) * LOG2_E);
            }
            const float share = total == 0.f ? 0.f : 1.f / total;
            UNROLL for (int i = 0; i < PART_CHUNKS; i++) {
                const u32 chunk = chunk_address<TILE_QUERIES>(query_tile, row + lane / 4 + 8 * half, i);
                const u32 pair = pack(outputs[4 * i + 2 * half] * share, outputs[4 * i + 2 * half + 1] * share);
                asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk + lane % 4 * 4), "r"(pair) : "memory");
            }
        }
        __syncwarp();
        UNROLL for (int i = 0; i < WARP_ROWS * PART_CHUNKS / 32; i++) {
            const int own = row + (32 * i + lane) / PART_CHUNKS, chunk = lane % PART_CHUNKS;
            const int query = tile.first_query + own;
            uint4 bytes;
            asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w)
                         : "r"(chunk_address<TILE_QUERIES>(query_tile, own, chunk)) : "memory");
            const i64 head = (tile.batch * problem.queries + query) * problem.heads + tile.head;
            if (query < problem.queries) ((uint4*)(output + head * HEAD + tile.first_column))[chunk] = bytes;
        }
    }
};

DEVICE void pack_shares(u32 (&shares)[SCORES / 2], const float (&scores)[SCORES]) {
    UNROLL for (int i = 0; i < SCORES / 2; i++) shares[i] = pack(scores[2 * i], scores[2 * i + 1]);
}

// Applies the bias and every kind of mask to the scores of a warp's 16 queries from `row` on.
DEVICE void adjust(float (&scores)[SCORES], int row, int key_tile, const u8* mask, const u8* bias,
                   const Tile& tile, const Problem& problem) {
    const int queries = problem.queries, window = problem.window;
    const int first_query = tile.first_query + row, first_key = tile.first_key(key_tile);
    if (!IS_SCALE_DEFERRED) {
        UNROLL for (int i = 0; i < SCORES; i++) scores[i] *= (float)problem.scale;
    }
    const bool is_in_window = !HAS_WINDOW || first_key >= keys_up_to(first_query + WARP_ROWS - 1, problem) - window;
    if (MASK_BYTES + BIAS_BYTES == 0 && is_in_window && first_key + TILE_KEYS <= keys_up_to(first_query, problem)) return;

    UNROLL for (int half = 0; half < 2; half++) {
        const int query = first_query + lane_index() / 4 + 8 * half;
        const int own_key = first_key + 2 * (lane_index() % 4);
        const int visible = query < queries ? keys_up_to(query, problem) - own_key : 0;
        const auto start = [&](const Strides& it) { return tile.offset(it) + query * it.row + own_key * it.column; };
        const u8* own_mask = mask + start(problem.mask) * MASK_BYTES;
        const u8* own_bias = bias + start(problem.bias) * BIAS_BYTES;
        UNROLL for (int i = 0; i < SCORES / 2; i++) {
            const int key = i / 2 * 8 + i % 2;
            float& score = scores[i / 2 * 4 + 2 * half + i % 2];
            const bool is_inside = key < visible && (!HAS_WINDOW || key >= visible - window);
            u32 is_masked = 0;
            if (BIAS_BYTES == 2 && is_inside) score += widen(((const u16*)own_bias)[key * problem.bias.column]);
            if (BIAS_BYTES == 4 && is_inside) score += ((const float*)own_bias)[key * problem.bias.column];
            if (MASK_BYTES == 1 && is_inside) is_masked = own_mask[key * problem.mask.column];
            if (MASK_BYTES == 4 && is_inside) is_masked = ((const u32*)own_mask)[key * problem.mask.column];
            if (!is_inside || is_masked) score = NEGATIVE_INFINITY;
        }
    }
}
