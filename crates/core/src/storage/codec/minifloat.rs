//! Floats narrower than `f32`, converted without branches so that loops over them vectorise.

pub const F32_INFINITY: u32 = 0x7f80_0000;
pub const F32_NAN: u32 = 0x7fc0_0000;
const F32_SIGN: u32 = 1 << 31;

/// A float type whose codes are a sign bit and a *magnitude*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Minifloat {
    pub bits: u32,
    pub mantissa_bits: u32,
    pub bias: u32,
    /// The magnitude of the largest finite value.
    pub largest: u32,
    /// Whether the magnitude after `largest` is infinity. All others beyond `largest` are NaN.
    pub has_infinity: bool,
}

impl Minifloat {
    pub const E4M3: Self =
        Self { bits: 8, mantissa_bits: 3, bias: 7, largest: 0x7e, has_infinity: false };
    pub const E5M2: Self =
        Self { bits: 8, mantissa_bits: 2, bias: 15, largest: 0x7b, has_infinity: true };
    pub const F16: Self =
        Self { bits: 16, mantissa_bits: 10, bias: 15, largest: 0x7bff, has_infinity: true };
    pub const BF16: Self =
        Self { bits: 16, mantissa_bits: 7, bias: 127, largest: 0x7f7f, has_infinity: true };

    pub fn magnitude_mask(self) -> u32 {
        (1 << (self.bits - 1)) - 1
    }

    /// The bits of an `f32`'s mantissa that this type lacks.
    pub fn dropped_bits(self) -> u32 {
        23 - self.mantissa_bits
    }

    /// The difference between the two exponent fields, in the place of an `f32`'s.
    pub fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The smallest normal value, as the bits of an `f32`.
    pub fn min_normal(self) -> u32 {
        self.rebias() + (1 << 23)
    }

    /// The bits of an `f32` whose last place is this type's least subnormal, so that adding a
    /// small value to it rounds that value.
    pub fn subnormal_rounder(self) -> u32 {
        self.min_normal() + (self.dropped_bits() << 23)
    }

    #[inline(always)]
    pub fn decode(self, code: u32) -> f32 {
        let magnitude = code & self.magnitude_mask();
        let normal = (magnitude << self.dropped_bits()) + self.rebias();
        let subnormal = f32::from_bits(normal + (1 << 23)) - f32::from_bits(self.min_normal());
        let finite =
            if magnitude >> self.mantissa_bits == 0 { subnormal.to_bits() } else { normal };
        let is_infinite = self.has_infinity & (magnitude == self.largest + 1);
        let beyond = if is_infinite { F32_INFINITY } else { F32_NAN };
        let unsigned = if magnitude as i32 > self.largest as i32 { beyond } else { finite };
        f32::from_bits(unsigned | (code << (32 - self.bits)) & F32_SIGN)
    }

    /// Rounds to nearest, ties to even. A value that would overflow becomes the largest finite
    /// one, and then the flag is set.
    #[inline(always)]
    pub fn encode(self, value: f32) -> (u32, bool) {
        let (bits, dropped) = (value.abs().to_bits(), self.dropped_bits());
        let half_or_less = (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
        let normal = (bits + half_or_less).wrapping_sub(self.rebias()) >> dropped;
        let rounder = self.subnormal_rounder();
        let subnormal = (value.abs() + f32::from_bits(rounder)).to_bits().wrapping_sub(rounder);
        let rounded = if (bits as i32) < self.min_normal() as i32 { subnormal } else { normal };

        let is_infinite = self.has_infinity & (bits == F32_INFINITY);
        let overflows = rounded as i32 > self.largest as i32;
        let number = if overflows { self.largest + u32::from(is_infinite) } else { rounded };
        let magnitude = if value.is_nan() { self.magnitude_mask() } else { number };
        let sign = (value.to_bits() & F32_SIGN) >> (32 - self.bits);
        (magnitude | sign, overflows & !is_infinite & !value.is_nan())
    }
}
