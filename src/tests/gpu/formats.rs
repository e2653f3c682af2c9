//! Packed and quantized weights on a real card.

use burn::prelude::*;

use super::rig;
use crate::tests::any_gpu;

fused_and_unfused!(
    every_format_gives_the_numbers_of_its_rounded_weights,
    quantized_weights_give_the_resident_numbers,
);

fn every_format_gives_the_numbers_of_its_rounded_weights<B: Backend>() {
    any_gpu::check_formats(&rig::<B>());
}

fn quantized_weights_give_the_resident_numbers<B: Backend>() {
    any_gpu::check_quantized(&rig::<B>());
}
