//! The codes of GGUF's IQ1, IQ2 and IQ3 types. A block holds indices into a fixed list of points,
//! each of which is four or eight values, and their signs apart from that.

/// A 1 in each byte.
const ONES: u32 = 0x0101_0101;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codebook {
    pub points: Points,
    /// The low and the high bits of each point's index.
    pub low: Fields,
    pub high: Option<Fields>,
    /// One field for each eight values.
    pub flags: Fields,
    pub signs: Signs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Points {
    Iq1,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// What a field of flags says of its eight values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Signs {
    /// Each bit negates one.
    Each,
    /// The same for seven. The last is negated if that makes the number of negations even.
    Even,
    /// It is one bit, which subtracts one from each. Without it, one is added.
    Shift,
}

/// Bit fields that lie within two bytes each. All numbers count bits. The fields come in runs of
/// `run`, within which they are `step` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fields {
    pub at: u32,
    pub bits: u32,
    pub step: u32,
    pub run: u32,
    pub run_step: u32,
}

impl Fields {
    /// Adjacent ones, from the byte `at` on.
    pub(super) const fn packed(at: u32, bits: u32) -> Self {
        Self::spaced(8 * at, bits, bits)
    }

    pub(super) const fn spaced(at: u32, bits: u32, run_step: u32) -> Self {
        Self { at, bits, step: 0, run: 1, run_step }
    }

    /// Runs of four adjacent ones.
    pub(super) const fn fours(at: u32, bits: u32, run_step: u32) -> Self {
        Self { at, bits, step: bits, run: 4, run_step }
    }

    #[inline(always)]
    pub(super) fn read(self, block: &[u8], index: u32) -> u32 {
        let at = self.at + index / self.run * self.run_step + index % self.run * self.step;
        let byte = |bit: u32| u32::from(block[bit as usize / 8]);
        (byte(at) | byte(at + self.bits - 1) << 8) >> (at % 8) & ((1 << self.bits) - 1)
    }
}

impl Points {
    /// The values in one.
    pub const fn size(self) -> u32 {
        if matches!(self, Self::Iq3Xxs | Self::Iq3S) { 4 } else { 8 }
    }

    /// Their values as signed bytes. Only IQ1 has any that are not above zero.
    /// `write_points.py` writes the files.
    pub const fn bytes(self) -> &'static [u8] {
        match self {
            Self::Iq1 => include_bytes!("iq1_s.bin"),
            Self::Iq2Xxs => include_bytes!("iq2_xxs.bin"),
            Self::Iq2Xs => include_bytes!("iq2_xs.bin"),
            Self::Iq2S => include_bytes!("iq2_s.bin"),
            Self::Iq3Xxs => include_bytes!("iq3_xxs.bin"),
            Self::Iq3S => include_bytes!("iq3_s.bin"),
        }
    }
}

impl Codebook {
    /// The codes of the four values from `first` on, each in a byte with a bias of 128.
    #[inline(always)]
    pub(super) fn read_four(self, block: &[u8], first: u32) -> u32 {
        let size = self.points.size();
        let mut index = self.low.read(block, first / size);
        if let Some(high) = self.high {
            index |= high.read(block, first / size) << self.low.bits;
        }
        let words = self.points.bytes().as_chunks().0;
        let word = u32::from_le_bytes(words[(index * size + first % size) as usize / 4]);
        let mut flags = self.flags.read(block, first / 8);
        match self.signs {
            Signs::Shift => return (word ^ (128 * ONES)) + ONES - flags * 2 * ONES,
            Signs::Even => flags |= (flags.count_ones() % 2) << 7,
            Signs::Each => {}
        }
        // The multiplication puts a copy of bit `n` at `8 n`.
        let negated = ((flags >> (first % 8) & 15) * 0x0020_4081) & ONES;
        ((word ^ (negated * 0xff)) + negated) ^ (128 * ONES)
    }
}
