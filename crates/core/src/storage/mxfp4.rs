//! MXFP4 as safetensors files hold it: one tensor of codes, and another with an exponent for each
//! 32. Reading puts the two together as GGUF's blocks, which have the same size and values.

use std::io;

use super::region::Region;

pub(super) const CODE_BYTES: usize = 16;
const BLOCK_BYTES: usize = 1 + CODE_BYTES;

/// Fills `into` with the bytes of the blocks from `start` on.
pub(super) fn read(
    [codes, exponents]: [&Region; 2],
    start: u64,
    into: &mut [u8],
) -> io::Result<()> {
    let (first, skipped) = (start / BLOCK_BYTES as u64, (start % BLOCK_BYTES as u64) as usize);
    let count = (skipped + into.len()).div_ceil(BLOCK_BYTES);
    let (mut own_codes, mut own_exponents) = (vec![[0; CODE_BYTES]; count], vec![0; count]);
    codes.read(first * CODE_BYTES as u64, own_codes.as_flattened_mut())?;
    exponents.read(first, &mut own_exponents)?;
    let blocks = Vec::from_iter(own_codes.into_iter().zip(own_exponents).map(block));
    into.copy_from_slice(&blocks.as_flattened()[skipped..][..into.len()]);
    Ok(())
}

/// A byte of `codes` has two neighbours. In GGUF it has the values `i` and `i + 16`.
fn block((codes, exponent): ([u8; CODE_BYTES], u8)) -> [u8; BLOCK_BYTES] {
    let mut block = [exponent; BLOCK_BYTES];
    for at in 0..CODE_BYTES / 2 {
        let (low, high) = (codes[at], codes[at + CODE_BYTES / 2]);
        block[1 + 2 * at] = low & 15 | high << 4;
        block[2 + 2 * at] = low >> 4 | high & 0xf0;
    }
    block
}
