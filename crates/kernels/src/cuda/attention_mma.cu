// Attention on Ampere and later, with `mma.sync`. Where registers allow, a warp takes 32 queries,
// so that every fragment of keys or values that it reads from shared memory serves two matmuls. A
// tile's values are copied in while its scores are computed, and the next keys while its outputs are.
//
//     shared memory:  [ queries ]  [ keys ]  [ values ]
//
// Parameters: those of attention.cuh, with TILE_QUERIES of 64 or 128, and TILE_KEYS of 16, 32 or 64.

constexpr int THREADS = 128;
// Sets of 16 queries in a warp.
constexpr int SETS = TILE_QUERIES / WARP_ROWS / (THREADS / 32);

// Starts copying the rows from `first` on. Those from `end` on become zeros.
template <int ROWS, int COLUMNS = HEAD>
DEVICE void load_tile(u32 to, const u16* head, i64 row_stride, int first, int end) {
    // A thread takes at most two panels at once, so that its rows all have the same swizzle.
    constexpr int CHUNKS = COLUMNS > PANEL_COLUMNS ? 16 : 8, ROWS_AT_ONCE = THREADS / CHUNKS;
    const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    const u16* from = head + (first + row) * row_stride + chunk * CHUNK_COLUMNS;
    to = chunk_address<ROWS>(to, row, chunk);
    const auto copy = [&](int i, const u16* source, int bytes) {
        UNROLL for (int column = 0; column < COLUMNS; column += CHUNKS * CHUNK_COLUMNS) {
            copy_chunk(to + (column / PANEL_COLUMNS * ROWS + i) * PANEL_ROW_BYTES, source + column, bytes);
        }
    };
    if (first + ROWS <= end) {
        UNROLL for (int i = 0; i < ROWS; i += ROWS_AT_ONCE) copy(i, from + i * row_stride, 16);
        return;
    }
    for (int i = 0; i < ROWS; i += ROWS_AT_ONCE) {
        const bool is_inside = first + row + i < end;
        copy(i, is_inside ? from + i * row_stride : head, is_inside ? 16 : 0);
    }
}

// Also says that every warp has finished with what it read before.
DEVICE void wait_for_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
attention_mma(const u16* query, const u16* key, const u16* value, const u8* __restrict__ mask,
              const u8* __restrict__ bias, const u16* __restrict__ sinks, u16* __restrict__ output,
              const __grid_constant__ Problem problem) {
    const Tile tile(problem);
    const u32 queries = shared_base(), keys = queries + QUERY_TILE_BYTES, values = keys + KEY_TILE_BYTES;
    const int lane = lane_index(), row = warp_index() * SETS * WARP_ROWS;
    const u32 own_queries = chunk_address<TILE_QUERIES>(queries, row + lane % 16, lane / 16);
    const u32 own_keys = chunk_address<TILE_KEYS>(keys, lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const u32 own_values = chunk_address<TILE_KEYS>(values, lane % 16, lane / 16);
    const float scale = problem.scale;
    query += tile.offset(problem.query);
    key += tile.offset(problem.key);
    value += tile.offset(problem.value) + tile.first_column;

    load_tile<TILE_QUERIES>(queries, query, problem.query.row, tile.first_query, problem.queries);
    load_tile<TILE_KEYS>(keys, key, problem.key.row, tile.first_key(0), problem.keys);
    Rows rows[SETS];
    for (int key_tile = 0; key_tile < tile.key_tiles; key_tile++) {
        wait_for_tiles();
        load_tile<TILE_KEYS, PART>(values, value, problem.value.row, tile.first_key(key_tile), problem.keys);
        float scores[SETS][SCORES] = {};
        UNROLL for (int k = 0; k < HEAD / 16; k++) {
            u32 left[SETS][4], right[4];
            UNROLL for (int set = 0; set < SETS; set++) {
                LOAD_MATRICES("", left[set], moved<TILE_QUERIES>(own_queries, set, k));
            }
            UNROLL for (int n = 0; n < TILE_KEYS / 16; n++) {
                LOAD_MATRICES("", right, moved<TILE_KEYS>(own_keys, n, k));
                UNROLL for (int set = 0; set < SETS; set++) multiply(scores[set] + 8 * n, left[set], right);
            }
        }

        wait_for_tiles();
        if (key_tile + 1 < tile.key_tiles) {
            load_tile<TILE_KEYS>(keys, key, problem.key.row, tile.first_key(key_tile + 1), problem.keys);
        }
        u32 shares[SETS][SCORES / 2];
        UNROLL for (int set = 0; set < SETS; set++) {
            adjust(scores[set], row + set * WARP_ROWS, key_tile, mask, bias, tile, problem);
        }
        UNROLL for (int set = 0; set < SETS; set++) {
            rows[set].weigh(scores[set], scale);
            rows[set].correct_outputs();
            pack_shares(shares[set], scores[set]);
        }
        UNROLL for (int k = 0; k < TILE_KEYS / 16; k++) {
            UNROLL for (int n = 0; n < PART / 16; n++) {
                u32 right[4];
                LOAD_MATRICES(".trans", right, moved<TILE_KEYS>(own_values, k, n));
                UNROLL for (int set = 0; set < SETS; set++) multiply(rows[set].outputs + 8 * n, shares[set] + 4 * k, right);
            }
        }
    }
    UNROLL for (int set = 0; set < SETS; set++) rows[set].store(output, sinks, queries, row + set * WARP_ROWS, tile, problem);
}
