// Finds a token's head in a KV cache of [kv_heads, capacity, head_size].

struct CacheStrides {
    i64 head, slot;
};

DEVICE i64 offset_in(const CacheStrides& strides, int head, i64 slot) { return head * strides.head + slot * strides.slot; }
