// Attention on Hopper. One thread copies tiles of keys and values into two rings, and each of two
// warpgroups takes 64 queries. A warpgroup starts one tile's scores together with the last tile's
// outputs, and the two take turns at that, so one's softmax runs beside the other's matmuls.
//
//     shared memory:  [ queries ]  STAGES × [ keys ]  STAGES × [ values ]  barriers
//
// Parameters: those of attention.cuh, with tiles of 128 and heads of up to 128, and STAGES.

constexpr int CONSUMER_WARPS = TILE_QUERIES / WARP_ROWS;
constexpr int KEY_PANEL_BYTES = TILE_KEYS * PANEL_ROW_BYTES;
// Numbers of the block's named barriers, of which each warpgroup has one. `__syncthreads` takes 0.
constexpr int TURN_BARRIERS = 1, OWN_BARRIERS = 3;

struct Ring {
    u32 tiles;
    Barrier full, empty;
    RingPosition<STAGES> position;

    DEVICE u32 tile() const { return tiles + position.stage * KEY_TILE_BYTES; }
    DEVICE void wait_until_full() const { full[position.stage].wait(position.parity); }

    DEVICE void release() {
        if (lane_index() == 0) empty[position.stage].arrive();
        position.advance();
    }
};

template <int ROWS>
DEVICE void load_tile(u32 to, Barrier full, const TensorMap& map, const Strides& strides, int row, const Tile& tile) {
    full.arrive_and_expect(2 * ROWS * HEAD);
    UNROLL for (int panel = 0; panel < HEAD / PANEL_COLUMNS; panel++) {
        load_box(to + panel * ROWS * PANEL_ROW_BYTES, map, full, panel * PANEL_COLUMNS, row,
                 strides.head ? tile.head : 0, strides.batch ? tile.batch : 0);
    }
}

DEVICE void refill(Ring& ring, const TensorMap& map, const Strides& strides, int key_tile, const Tile& tile) {
    ring.empty[ring.position.stage].wait(ring.position.parity ^ 1);
    load_tile<TILE_KEYS>(ring.tile(), ring.full[ring.position.stage], map, strides, tile.first_key(key_tile), tile);
    ring.position.advance();
}

DEVICE void start_scores(float (&scores)[SCORES], u32 queries, u32 keys) {
    pin(scores);
    begin_products();
    UNROLL for (int i = 0; i < HEAD / 16; i++) {
        const u32 left = queries + i / 4 * TILE_QUERIES * PANEL_ROW_BYTES, right = keys + i / 4 * KEY_PANEL_BYTES;
        multiply<false>(scores, descriptor(left + i % 4 * 32), descriptor(right + i % 4 * 32), i > 0);
    }
    commit_products();
}

DEVICE void start_outputs(float (&outputs)[OUTPUTS], u32 (&shares)[SCORES / 2], u32 values) {
    pin(outputs);
    pin(shares);
    begin_products();
    UNROLL for (int i = 0; i < TILE_KEYS / 16; i++) {
        multiply(outputs, shares + 4 * i, descriptor(values + i * 16 * PANEL_ROW_BYTES, KEY_PANEL_BYTES));
    }
    commit_products();
}

DEVICE void wait_for_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(TURN_BARRIERS + group) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(TURN_BARRIERS + 1 - group) : "memory"); }

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP_THREADS, 1)
attention_wgmma(const __grid_constant__ TensorMap query, const __grid_constant__ TensorMap key,
                const __grid_constant__ TensorMap value,
                // CubeCL passes each map's memory, which is then listed again as a buffer.
                void*, void*, void*, void*, void*, void*,
                const u8* __restrict__ mask, const u8* __restrict__ bias, const u16* __restrict__ sinks,
                u16* __restrict__ output, const __grid_constant__ Problem problem) {
    const Tile tile(problem);
    const u32 queries = shared_base(), key_tiles = queries + QUERY_TILE_BYTES;
    const u32 value_tiles = key_tiles + STAGES * KEY_TILE_BYTES;
    const Barrier barriers = {value_tiles + STAGES * KEY_TILE_BYTES}, queries_full = barriers[4 * STAGES];
    Ring keys = {key_tiles, barriers, barriers[STAGES]};
    Ring values = {value_tiles, barriers[2 * STAGES], barriers[3 * STAGES]};
    if (threadIdx.x <= 4 * STAGES) {
        const bool is_for_empty = threadIdx.x / STAGES % 2 == 1;
        barriers[threadIdx.x].init(is_for_empty ? CONSUMER_WARPS : 1);
        publish_barriers();
    }
    __syncthreads();

    const int warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        give_up_registers();
        if (threadIdx.x != 32 * CONSUMER_WARPS) return;
        load_tile<TILE_QUERIES>(queries, queries_full, query, problem.query, tile.first_query, tile);
        // Each tile of keys is needed along with the values of the one before.
        for (int i = 0; i <= tile.key_tiles; i++) {
            if (i < tile.key_tiles) refill(keys, key, problem.key, i, tile);
            if (i > 0) refill(values, value, problem.value, i - 1, tile);
        }
    } else {
        take_registers();
        const int group = warp / 4, row = warp * WARP_ROWS;
        const u32 own_queries = queries + group * WARPGROUP_ROWS * PANEL_ROW_BYTES;
        const float scale = problem.scale;
        Rows rows;
        float scores[SCORES] = {};
        u32 shares[SCORES / 2];
        const auto weigh = [&](int key_tile) {
            pin(scores);
            keys.release();
            adjust(scores, row, key_tile, mask, bias, tile, problem);
            rows.weigh(scores, scale);
        };

        if (group == 1 && tile.key_tiles > 1) pass_turn(group);
        queries_full.wait(0);
        keys.wait_until_full();
        start_scores(scores, own_queries, keys.tile());
        wait_for_products<0>();
        weigh(0);
        pack_shares(shares, scores);

        for (int i = 1; i < tile.key_tiles; i++) {
            keys.wait_until_full();
            wait_for_turn(group);
            start_scores(scores, own_queries, keys.tile());
            values.wait_until_full();
            start_outputs(rows.outputs, shares, values.tile());
            if (group == 0 || i + 1 < tile.key_tiles) pass_turn(group);
            wait_for_products<1>();
            weigh(i);
            pin(scores);
            wait_for_products<0>();
            pin(rows.outputs);
            pin(shares);
            values.release();
            rows.correct_outputs();
            pack_shares(shares, scores);
        }
        values.wait_until_full();
        start_outputs(rows.outputs, shares, values.tile());
        wait_for_products<0>();
        pin(rows.outputs);
        // The warpgroup's matmuls have all read their queries before any are overwritten.
        asm volatile("bar.sync %0, 128;" ::"r"(OWN_BARRIERS + group) : "memory");
        rows.store(output, sinks, queries, row, tile, problem);
    }
}
