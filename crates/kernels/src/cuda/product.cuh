// What the products of activations and stored weights share: finding the operands, and finishing an
// output. With IS_ROUTED, a row is a pair of the plan, and its tile says which expert's weights to read.
//
// Parameters: IS_ROUTED, HAS_BIAS, and IS_GATED, which says that the output holds a gate to apply.

// A routed product with biases has them as one more argument, with a row for each expert.
#if IS_ROUTED && HAS_BIAS
#define EXPERT_BIASES const element* biases,
#else
#define EXPERT_BIASES
constexpr const element* biases = nullptr;
#endif

struct Problem {
    i64 rows, inputs, outputs, input_stride, output_stride, bias_stride;
    Matrix matrix;
    // The weights lie this far into the tile's slot. If it is negative, they are the argument.
    i64 offset_in_slot;
    i64 round, first_tile, pairs_per_input;
    Plan plan;
};

// The work of one block, which has `OUTPUTS` columns of a tile's rows.
template <int OUTPUTS>
struct Work {
    Weights weights;
    int rows, first_output;
    const int* pairs = nullptr;

    // `rows` is zero if the tile belongs to another round.
    DEVICE Work(const u8* stored, const u8* plan, const Problem& problem) : weights{stored, problem.matrix} {
        const u32 blocks = divide_up(problem.outputs, OUTPUTS);
        rows = problem.rows;
        first_output = (IS_ROUTED ? blockIdx.x % blocks : blockIdx.x) * OUTPUTS;
        if (!IS_ROUTED) return;
        const Tile tile = ((const Tile*)plan)[problem.first_tile + blockIdx.x / blocks];
        rows = tile.round == problem.round ? tile.pairs : 0;
        pairs = (const int*)(plan + problem.plan.sorted_at) + tile.first;
        if (problem.offset_in_slot < 0 || rows == 0) return;
        weights.stored = (const u8*)tile.address + problem.offset_in_slot;
#if !defined(BLOCK_TYPE)
        if (CODE == LOSSLESS) weights.matrix.min_exponent = weights.stored[-1];
#endif
    }

    DEVICE i64 input_offset(int row, const Problem& problem) const {
        return (IS_ROUTED ? pairs[row] / (int)problem.pairs_per_input : row) * problem.input_stride;
    }

    // Where the biases of the tile's expert begin.
    DEVICE i64 bias_offset(const u8* plan, const Problem& problem) const {
        return ((const int*)(plan + problem.plan.experts_at))[pairs[0]] * problem.bias_stride;
    }

    DEVICE i64 output_offset(int row, const Problem& problem) const {
        return (IS_ROUTED ? pairs[row] : row) * problem.output_stride;
    }
};
