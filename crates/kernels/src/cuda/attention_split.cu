// Attention of a few queries over a KV cache, split over the keys so that it fills the card.
//
// A warp takes one head of one token over one split. Neighbouring warps have the heads that share
// keys, which they then find in the L1 cache. Each writes its unnormalized output, followed by its
// largest score and the sum of its weights, for `attention_join.cu`.
//
// Parameters: HEAD, a multiple of 8 up to 256, or of 16 up to 512.

// The lanes that share a key, the values of each, and the keys that they have on their way at once.
constexpr int LANES = HEAD > 128 ? 32 : HEAD > 64 ? 16 : HEAD > 32 ? 8 : 4;
constexpr int COLUMNS = HEAD > 256 ? 16 : 8;
constexpr int BATCH = 128 / sizeof(element) / COLUMNS;

// Keys are counted from `first_slot`.
struct Problem {
    i64 tokens, heads, kv_heads, first_slot, keys, split_keys, splits, branch_start;
    i64 query_stride, visibility_stride;
    CacheStrides cached_keys, cached_values;
    double scale;
};

// A token's row of `visibility` has the start and the end of a range of keys that it sees. A flag
// for each key from `branch_start` on follows, which is not zero if it sees that key too.
extern "C" __global__ void __launch_bounds__(256)
attention_split(const element* queries, const element* keys, const element* values, const float* visibility,
                float* partials, const __grid_constant__ Problem problem) {
    const u32 heads = problem.heads, tokens = problem.tokens, warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const int head = warp % heads, token = warp / heads % tokens, split = warp / heads / tokens;
    if (split >= problem.splits) return;
    const int own_key = lane_index() / LANES, column = lane_index() % LANES * COLUMNS;
    const bool is_inside = column < HEAD;
    const int kv_head = head / (heads / (u32)problem.kv_heads);
    keys += offset_in(problem.cached_keys, kv_head, problem.first_slot) + (is_inside ? column : 0);
    values += offset_in(problem.cached_values, kv_head, problem.first_slot) + (is_inside ? column : 0);
    visibility += token * problem.visibility_stride;
    const int from = visibility[0], to = visibility[1], branch_start = problem.branch_start;
    const int end = min((split + 1) * problem.split_keys, problem.keys);

    Elements<COLUMNS> query;
    query.load(queries + token * problem.query_stride + head * HEAD + (is_inside ? column : 0));
    float outputs[COLUMNS] = {}, maximum = NEGATIVE_INFINITY, sum = 0.f;
    const auto rescale = [&](float peak) {
        const float correction = peak == maximum ? 1.f : expf(maximum - peak);
        UNROLL for (float& output : outputs) output *= correction;
        sum *= correction, maximum = peak;
    };
    for (int first = split * problem.split_keys; first < end; first += BATCH * 32 / LANES) {
        Elements<COLUMNS> own_keys[BATCH], own_values[BATCH];
        float scores[BATCH], peak = maximum;
        bool is_visible[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int key = first + i * 32 / LANES + own_key;
            own_keys[i].load(keys + min(key, end - 1) * problem.cached_keys.slot);
            own_values[i].load(values + min(key, end - 1) * problem.cached_values.slot);
            is_visible[i] = key < end && (from <= key && key < to || key >= branch_start && visibility[2 + key - branch_start] != 0.f);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            float dot = 0.f;
            UNROLL for (int j = 0; j < COLUMNS; j++) dot = fmaf(query[j], own_keys[i][j], dot);
            scores[i] = sum_over_lanes<LANES>(is_inside ? dot : 0.f) * (float)problem.scale;
            if (is_visible[i]) peak = fmaxf(peak, scores[i]);
        }
        rescale(peak);
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (!is_visible[i]) continue;
            const float weight = expf(scores[i] - peak);
            sum += weight;
            UNROLL for (int j = 0; j < COLUMNS; j++) outputs[j] = fmaf(weight, own_values[i][j], outputs[j]);
        }
    }
    UNROLL for (int step = LANES; step < 32; step *= 2) {
        rescale(fmaxf(maximum, __shfl_xor_sync(WHOLE_WARP, maximum, step)));
        sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
        UNROLL for (float& output : outputs) output += __shfl_xor_sync(WHOLE_WARP, output, step);
    }

    partials += ((i64)(token * heads + head) * problem.splits + split) * (HEAD + 2);
    if (own_key == 0 && is_inside) {
        UNROLL for (int j = 0; j < COLUMNS; j++) partials[column + j] = outputs[j];
    }
    if (lane_index() == 0) partials[HEAD] = maximum, partials[HEAD + 1] = sum;
}
