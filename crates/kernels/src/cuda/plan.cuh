// The plan of one pass through routed experts, which `route.cu` writes and the other kernels follow.
//
// A pair is one token's choice of one expert, and has the index `token × per_token + rank`. The
// pairs are sorted by expert, and each expert's are cut into tiles. The experts that are not in the
// cache take turns in the staging memory, so tiles run in rounds.

struct __align__(16) Tile {
    // Of the expert's slot.
    u64 address;
    // A tile that is not needed has no round.
    short round, pairs;
    // Among the sorted pairs.
    int first;
};

constexpr short NO_ROUND = -1;

struct __align__(16) Fetch {
    const uint4* from;
    uint4* to;
};

// The plan begins with its tiles. These are the starts of its other arrays, in bytes.
struct Plan {
    // `Fetch` for each miss, by round, and the index of each round's first as an `int`.
    i64 fetches_at, rounds_at;
    // For each pair: its expert as an `int` and its share as a `float`. Then the sorted pairs.
    i64 experts_at, shares_at, sorted_at;
};
