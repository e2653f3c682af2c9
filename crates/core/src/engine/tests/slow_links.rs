//! Whole models in 2 GiB, behind the links that an RTX card has: PCIe 3 x8 to PCIe 4 x16.

use std::time::Duration;

use super::device::MIB;
use super::host::{Command, Host, op, repeated};

const BUDGET: u64 = 2048;

/// Each group's MiB, and the microseconds of compute that follow its use.
type Model = Vec<(u64, u64)>;

/// FLUX.1's matrices at 2816 tokens, on a card that makes `teraflops`. A weight takes `sixteenths` of
/// two bytes.
fn flux(teraflops: u64, sixteenths: f64) -> Model {
    const SQUARE: u64 = 3072 * 3072;
    let matrix = |squares: u64, tokens: u64| {
        let size = (2 * squares * SQUARE) as f64 * sixteenths / 16.0 / MIB as f64;
        (size.round() as u64, 2 * squares * SQUARE * tokens / teraflops / 1_000_000)
    };
    let attend = |(size, micros)| (size, micros + 4 * 2816 * 2816 * 3072 / teraflops / 1_000_000);
    let (image, text, both) = (2304, 512, 2816);
    let mut double = vec![matrix(6, 1), matrix(6, 1)];
    double.extend([image, image, image, text, text].map(|tokens| matrix(1, tokens)));
    double.extend([attend(matrix(1, text)), matrix(1, image), matrix(1, text)]);
    double.extend([image, image, text, text].map(|tokens| matrix(4, tokens)));
    let square = matrix(1, both);
    let single = [matrix(3, 1), square, square, attend(square), matrix(4, both), matrix(5, both)];
    [double.repeat(19), single.repeat(38)].concat()
}

/// A token of Llama-3-8B with its head, on a card that reads 500 GB/s.
fn llama(sixteenths: f64) -> Model {
    let dense = [[32, 8, 8, 32, 112, 112, 112].repeat(32), [125].repeat(8)].concat();
    let size = |dense: u64| (dense as f64 * sixteenths / 16.0).round() as u64;
    dense.into_iter().map(size).map(|size| (size, 2 * size)).collect()
}

/// The floor, and a higher bound that no schedule can beat either: an op cannot start before all
/// that the step has used until then, less the budget, has crossed the link.
fn bounds(model: &Model, link_speed: f64) -> [f64; 2] {
    let until = |split: usize| {
        let (before, after) = model.split_at(split);
        let copied = before.iter().map(|it| it.0).sum::<u64>().saturating_sub(BUDGET) * MIB;
        copied as f64 / link_speed + after.iter().map(|it| it.1).sum::<u64>() as f64 * 1e-6
    };
    [until(0).max(until(model.len())), (0..=model.len()).map(until).fold(0.0, f64::max)]
}

#[test]
fn steps_stay_within_five_percent_of_the_best_schedule() {
    const Q4_K: f64 = 4.5;
    let models = [
        ("FLUX", flux(50, 16.0)),
        ("FLUX on a fast card", flux(160, 16.0)),
        ("FLUX in Q4_K", flux(50, Q4_K)),
        ("FLUX in Q4_K on a fast card", flux(160, Q4_K)),
        ("8B", llama(16.0)),
        ("8B in Q4_K", llama(Q4_K)),
    ];
    for (name, model) in models {
        let (sizes, micros): (Vec<_>, Vec<_>) = model.iter().copied().unzip();
        for link_speed in [6e9, 12e9, 25e9] {
            let mut host = Host::new(BUDGET);
            host.device.link_speed = Some(link_speed);
            let ops =
                host.add_model(&sizes).into_iter().zip(&micros).map(|(it, &micros)| op(it, micros));
            let step = Vec::from_iter(ops.chain([Command::Sync]));
            let seconds =
                host.run(repeated(&step, 5))[3..].iter().sum::<Duration>().as_secs_f64() / 2.0;
            let [floor, shortest] = bounds(&model, link_speed);
            let ratios = [floor, shortest].map(|bound| seconds / bound);
            println!("{name} at {} GB/s: {ratios:.3?} × the two bounds", link_speed / 1e9);
            assert!(ratios[1] <= 1.05, "{name} at {link_speed} bytes a second");
        }
    }
}
