//! The rotation of ComfyUI's ConvRot, which spreads a weight's outliers before it is quantized.
//!
//! Each group of a row's values is multiplied by a Kronecker power of the matrix below, and divided
//! by the root of the group's size. Doing that twice gives the values back.
//!
//! ```text
//!  1  1  1 -1
//!  1  1 -1  1
//!  1 -1  1  1
//! -1  1  1  1
//! ```

/// The sizes of group that can be undone here.
pub const GROUPS: [usize; 4] = [16, 64, 256, 1024];

/// `values` are whole groups. For the values of 8-bit integers nothing is rounded.
pub(super) fn rotate(values: &mut [f32], group: usize) {
    assert!(values.len().is_multiple_of(group), "a rotated weight is read in whole groups");
    for stride in (0..group.ilog(4)).map(|digit| 4usize.pow(digit)) {
        for block in values.chunks_exact_mut(4 * stride) {
            for first in 0..stride {
                let four = [0, 1, 2, 3].map(|it| block[first + it * stride]);
                let half_sum = four.iter().sum::<f32>() / 2.0;
                (0..4).for_each(|it| block[first + it * stride] = half_sum - four[3 - it]);
            }
        }
    }
}
