// How a gate acts on what it gates.
//
// Parameters: ACTIVATION, and for CLAMPED_SILU the bits of two floats, GATE_SLOPE and GATE_LIMIT.

enum Activation { SILU, GELU, SIGMOID, CLAMPED_SILU };

DEVICE float gated(float gate, float up) {
    if (ACTIVATION == SILU) return silu(gate) * up;
    if (ACTIVATION == SIGMOID) return sigmoid(gate) * up;
    // Half of one more than tanh(x) is the sigmoid of 2 x.
    if (ACTIVATION == GELU) return gate * sigmoid(1.5957691216f * gate * (1.f + 0.044715f * gate * gate)) * up;
    // These keep a NaN, which `fminf` would hide.
    const float limit = __uint_as_float(GATE_LIMIT);
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(__uint_as_float(GATE_SLOPE) * gate) * (up + 1.f);
}
