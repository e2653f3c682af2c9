//! Every op, with an offloaded weight in each of its places, against the plain backend.

#[macro_use]
mod row;

mod case;
mod float;
mod module;
mod operand;
mod quantized;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::module::{Param, ParamId};
use burn::prelude::*;
use burn_backend::{TensorMetadata, TensorPrimitive};
use burn_flex::Flex;
use regex::Regex;

use super::budget;
use super::rig::{Rig, Tolerance, on_the_cpu};
use crate::backend::Lazy;
use crate::{Offload, OffloadBackend};
use case::Case;
use operand::{LeasedOperands, Route};
use row::Row;

/// It has no room to keep the fillers, and so no small weight is kept.
const BUDGET: u64 = 48 << 10;
const FILLERS: usize = 4;
/// One filler covers all the memory that an op's weights can have had.
const FILLER_ELEMENTS: usize = 6 << 10;
const RECYCLINGS: usize = 12;
const ANOTHER_ORDER: Tolerance = Tolerance(1e-5);
const ANOTHER_KERNEL: Tolerance = Tolerance(1e-2);

/// They take no float or quantized tensor.
const WITHOUT_OPERANDS: [&str; 8] = [
    "float_empty",
    "float_from_data",
    "float_full",
    "float_ones",
    "float_random",
    "float_zeros",
    "has_ctc_loss_backward",
    "q_from_data",
];

pub(super) struct Quirks {
    /// The ops that a backend lacks.
    missing: &'static [&'static str],
    /// Those that add or multiply in another order than the offloaded op.
    unordered: &'static [&'static str],
}

const FLEX: Quirks =
    Quirks { missing: &["float_argtopk", "ctc_loss_backward", "q_argtopk"], unordered: &[] };
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(super) const CUBECL: Quirks = Quirks {
    missing: &[
        "q_expand",
        "q_flip",
        "q_gather",
        "q_select",
        "q_slice",
        // These gather.
        "q_max",
        "q_max_abs",
        "q_max_abs_dim",
        "q_max_dim",
        "q_max_dim_with_indices",
        "q_min",
        "q_min_dim",
        "q_min_dim_with_indices",
    ],
    // The first sums with atomics. The others get a transposed tensor's values in the wrong places.
    unordered: &["deform_conv2d_backward", "q_mean", "q_prod"],
};

fn table<B: Backend>() -> Vec<Row<B>> {
    [float::rows(), module::rows(), quantized::rows()].into_iter().flatten().collect()
}

#[test]
fn each_gives_the_plain_result_and_keeps_it() {
    on_the_cpu(|rig| check_all(rig, &FLEX));
}

/// Clippy sees to it that those files have every method of their traits, but for the arithmetic on
/// quantized tensors, which is left to Burn's own code.
#[test]
fn the_table_has_every_op() {
    let sources = [
        include_str!("../../backend/ops/activation.rs"),
        include_str!("../../backend/ops/float.rs"),
        include_str!("../../backend/ops/module.rs"),
        include_str!("../../backend/ops/quantized.rs"),
    ]
    .concat();
    let names = Regex::new(r"(?m)^    fn (\w+)|^        ((?:\w+,\s+)*\w+)(?::\s+\(|\((?:$|\w+:))");
    let (names, mut methods) = (names.unwrap(), BTreeSet::new());
    for row in names.captures_iter(&sources) {
        methods.extend(row.extract::<1>().1[0].split(',').map(str::trim));
    }
    let tested = table::<Flex>().into_iter().map(|row| row.name).chain(WITHOUT_OPERANDS);
    let tested = tested.filter(|name| methods.contains(name) || !name.starts_with("q_")).collect();
    assert_eq!(Vec::from_iter(methods.symmetric_difference(&tested)), [&""; 0]);
}

#[test]
fn the_ops_that_are_left_out_fail_on_the_plain_backend() {
    for row in table::<Flex>().into_iter().filter(|row| FLEX.missing.contains(&row.name)) {
        let run = AssertUnwindSafe(|| (row.run)(&mut LeasedOperands::default()));
        assert!(catch_unwind(run).is_err(), "{} can be tested", row.name);
    }
}

pub(super) fn check_all<B: Backend>(rig: &Rig<B>, quirks: &Quirks) {
    let offload = (rig.open)(budget(BUDGET).with_prefetch(false));
    let rows =
        std::iter::zip(table::<B>(), table()).filter(|it| !quirks.missing.contains(&it.0.name));
    let fails = |(plain, offloaded): &(Row<B>, _)| {
        let is_unordered = quirks.unordered.contains(&plain.name);
        let tolerance = if is_unordered { ANOTHER_ORDER } else { rig.tolerance };
        catch_unwind(AssertUnwindSafe(|| check_row(tolerance, &offload, plain, offloaded))).is_err()
    };
    assert_eq!(Vec::from_iter(rows.filter(fails).map(|it| it.0.name)), [""; 0]);
}

fn check_row<B: Backend>(
    tolerance: Tolerance,
    offload: &Offload<B>,
    plain: &Row<B>,
    offloaded: &Row<OffloadBackend<B>>,
) {
    // Burn's own kernels refuse or misread a few views, and then there is nothing to compare.
    let with_result = |case: Case| {
        let expected = catch_unwind(AssertUnwindSafe(|| {
            let weights = case.weights();
            let expected = case.run(plain, &weights).read();
            ANOTHER_KERNEL.check(&expected, &case.run_on_copies(plain, &weights).read(), "a view");
            expected
        }));
        if expected.is_err() {
            println!("The plain backend fails {} {case}", plain.name);
            assert!(case.route != Route::Direct);
        }
        Some((case, expected.ok()?))
    };
    let cases: Vec<_> = Case::all_of(plain).into_iter().filter_map(with_result).collect();

    // A panic on one of CubeCL's threads fails the device, also one of the plain backend's.
    if OffloadBackend::<B>::sync(&Default::default()).is_err() {
        offload.release();
    }

    let hold = |(case, _): &(Case, _)| case.weights().into_iter().map(Held::new).collect();
    let filler = |value| {
        let values = Tensor::full([FILLER_ELEMENTS], value as f32 - 99.0, &Default::default());
        Filler { values: Param::from_tensor(values) }
    };
    let model = (cases.iter().map(hold).collect(), (0..FILLERS).map(filler).collect());
    let (held, fillers): (Vec<Vec<_>>, Vec<_>) = offload.apply(model).unwrap();

    let run = |((case, _), held): (&(Case, _), &Vec<Held<_>>)| {
        let weights: Vec<_> = held.iter().map(Held::primitive).collect();
        assert!(weights.iter().all(|it| Lazy::within(it).is_some()), "{} {case}", plain.name);
        case.run(offloaded, &weights)
    };
    let results: Vec<_> = cases.iter().zip(&held).map(run).collect();
    for filler in fillers.iter().cycle().take(RECYCLINGS) {
        filler.values.val().neg().into_data();
    }
    for ((case, expected), found) in cases.iter().zip(results) {
        tolerance.check(&found.read(), expected, &format!("{} {case}", plain.name));
    }
}

#[derive(Module, Debug)]
struct Filler<B: Backend> {
    values: Param<Tensor<B, 1>>,
}

/// A parameter of any rank.
#[derive(Module, Debug)]
enum Held<B: Backend> {
    One(Param<Tensor<B, 1>>),
    Two(Param<Tensor<B, 2>>),
    Three(Param<Tensor<B, 3>>),
    Four(Param<Tensor<B, 4>>),
    Five(Param<Tensor<B, 5>>),
}

impl<B: Backend> Held<B> {
    fn new(weight: TensorPrimitive<B>) -> Self {
        fn param<B: Backend, const D: usize>(weight: TensorPrimitive<B>) -> Param<Tensor<B, D>> {
            Param::initialized(ParamId::new(), Tensor::from_primitive(weight))
        }
        match weight.rank() {
            1 => Self::One(param(weight)),
            2 => Self::Two(param(weight)),
            3 => Self::Three(param(weight)),
            4 => Self::Four(param(weight)),
            _ => Self::Five(param(weight)),
        }
    }

    fn primitive(&self) -> TensorPrimitive<B> {
        match self {
            Self::One(it) => it.val().into_primitive(),
            Self::Two(it) => it.val().into_primitive(),
            Self::Three(it) => it.val().into_primitive(),
            Self::Four(it) => it.val().into_primitive(),
            Self::Five(it) => it.val().into_primitive(),
        }
    }
}
