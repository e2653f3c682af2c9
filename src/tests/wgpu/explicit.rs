//! The explicit ops that have kernels on wgpu, against sums in f64.

use burn::prelude::*;
use burn::tensor::DType::F32;
use burn_offload_support::testing::alone::alone;

use super::{MIB, open};
use crate::ops::{Gain, add_rms_norm, rms_norm};
use crate::tests::budget;
use crate::tests::explicit::kv_cache::CacheTwins;
use crate::tests::explicit::{assert_rows_close, dot, noise, tensor};
use crate::{Kernels, Offload, OffloadBackend};

fused_and_unfused!(norms_are_right_in_one_launch, attention_over_a_cache_is_right);

/// Runs `test` in a process of its own, since it changes the device's kernels.
fn with_own_kernels<B: Backend>(test: impl FnOnce(&Offload<B>)) {
    alone(|| {
        OffloadBackend::<B>::set_kernels(&Default::default(), Kernels::Own);
        test(&open::<B>(budget(MIB)));
    });
}

fn norms_are_right_in_one_launch<B: Backend>() {
    const EPSILON: f64 = 1e-3;
    let values = |it: Tensor<OffloadBackend<B>, 2>| Vec::from_iter(it.into_data().iter::<f64>());
    with_own_kernels::<B>(|offload| {
        for [rows, width] in [[1, 4096], [7, 77], [3, 300]] {
            let [x, addend] = [0, 1].map(|seed| noise(seed, rows * width));
            let (gain, sum) =
                (noise(2, width), Vec::from_iter(x.iter().zip(&addend).map(|(a, b)| a + b)));
            let normed = |all: &[f64], offset: f64| {
                Vec::from_iter(all.chunks(width).map(|row| {
                    let rms = (dot(row, row) / width as f64 + EPSILON).sqrt();
                    row.iter().zip(&gain).map(|(x, gain)| x / rms * (gain + offset)).collect()
                }))
            };
            let [input, other] = [&x, &addend].map(|it| tensor(it, [rows, width], F32));
            let weight = tensor(&gain, [width], F32);
            // The same rows, from a buffer that has them as its columns.
            let strided =
                Tensor::from_data(input.clone().transpose().into_data(), &Default::default());
            let found = rms_norm(strided.transpose(), Gain::one_plus(weight.clone()), EPSILON);
            assert_rows_close(&values(found), &normed(&x, 1.0), F32, "a norm");
            let (total, found) = add_rms_norm(input, other, weight, EPSILON);
            assert_rows_close(&values(total), std::slice::from_ref(&sum), F32, "a sum");
            assert_rows_close(&values(found), &normed(&sum, 0.0), F32, "a sum's norm");
        }
        assert_eq!(offload.report().kernels["rms_norm"], 6);
    });
}

fn attention_over_a_cache_is_right<B: Backend>() {
    with_own_kernels::<B>(|offload| {
        let twins = CacheTwins::<OffloadBackend<B>>::new;
        twins([4, 2, 80], None, F32).check();
        twins([3, 3, 8], Some(3), F32).rich().check();
        twins([6, 2, 8], Some(70), F32).rich().check();
        let ran = offload.report().kernels;
        assert!(ran["cached_attention"] >= 20 && ran["store_keys"] >= 15, "{ran:?}");
    });
}
