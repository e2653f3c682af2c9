// Loads and stores for the kernels that serve f32 as well as bf16 and f16. They compute in f32.
//
// Parameters: IS_F32.

#if IS_F32
typedef float element;
DEVICE float to_float(element value) { return value; }
DEVICE element to_element(float value) { return value; }
#else
typedef u16 element;
DEVICE float to_float(element value) { return widen(value); }
DEVICE element to_element(float value) { return pack(value, 0.f); }
#endif

// Loads a multiple of 16 bytes from an address that is one too, or 8 bytes from a multiple of 8.
template <int COUNT>
DEVICE void load_words(u32 (&words)[COUNT], const void* from) {
    if (COUNT == 2) {
        const uint2 pair = __ldg((const uint2*)from);
        words[0] = pair.x, words[1] = pair.y;
    }
    UNROLL for (int i = 0; i + 3 < COUNT; i += 4) {
        const uint4 four = __ldg((const uint4*)from + i / 4);
        words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
}

// Adjacent elements, in the registers that they were loaded into.
template <int COUNT>
struct Elements {
    u32 words[COUNT * sizeof(element) / 4];

    DEVICE void load(const element* from) { load_words(words, from); }

    DEVICE float operator[](int i) const {
#if IS_F32
        return __uint_as_float(words[i]);
#elif IS_BF16
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
#else
        return widen(words[i / 2] >> i % 2 * 16);
#endif
    }
};

// Every lane gets the sum over its group of `LANES` adjacent lanes.
template <int LANES = 32>
DEVICE float sum_over_lanes(float value) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
    return value;
}

// What an RMS norm multiplies a head by. The whole warp must call it.
DEVICE float inverse_rms(const element* head, int size, float epsilon) {
    float squares = 0.f;
    for (int i = lane_index(); i < size; i += 32) squares = fmaf(to_float(head[i]), to_float(head[i]), squares);
    return rsqrtf(sum_over_lanes(squares) / size + epsilon);
}

// Every thread gets the sum over its block. A kernel may call it once.
DEVICE float sum_over_block(float value) {
    __shared__ float partials[32];
    value = sum_over_lanes(value);
    if (lane_index() == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    return sum_over_lanes(lane_index() < blockDim.x / 32 ? partials[lane_index()] : 0.f);
}

DEVICE float silu(float x) { return x / (1.f + expf(-x)); }
DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
