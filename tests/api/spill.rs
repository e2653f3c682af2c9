//! Weights beyond the host budget that are in no usable file.

use std::path::Path;

use burn::module::{Param, ParamId};
use burn::prelude::*;
use burn_flex::Flex;
use burn_offload::{Error, MemorySize, Offload, OffloadConfig};

use crate::{CPU, Offloaded};

const MIB: u64 = 1 << 20;
const SIDE: usize = 512;

type Matrices = Vec<Param<Tensor<Offloaded, 2>>>;

fn offload(folder: &Path) -> Offload<Flex> {
    let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(3 * MIB));
    Offload::new(
        &CPU,
        config.with_host_budget(MemorySize::bytes(8 * MIB)).with_spill_folder(folder),
    )
    .unwrap()
}

/// Twelve of a MiB each, filled with the numbers from `first` on.
fn matrices(first: usize) -> Matrices {
    (first..first + 12)
        .map(|it| Param::from_tensor(Tensor::full([SIDE, SIDE], it as f32, &CPU)))
        .collect()
}

fn assert_holds(model: &Matrices, first: usize) {
    for (number, matrix) in (first..).zip(model) {
        let corner = matrix.val().slice(s![-1.., -1..]) * 1.0;
        assert_eq!(corner.into_scalar(), number as f32);
    }
}

#[test]
fn models_that_share_a_spill_folder_keep_their_own_weights_and_leave_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let (shared, other) = (offload(folder.path()), offload(folder.path()));
    let models = [(&shared, 0), (&shared, 100), (&other, 200)]
        .map(|(offload, first)| (offload.apply(matrices(first)).unwrap(), first));
    for (model, first) in models.iter().chain(&models) {
        assert_holds(model, *first);
    }
    let report = shared.report();
    assert_eq!(report.spilled_bytes + report.host_bytes, 24 * MIB);
    assert!(report.peak_host_bytes <= 8 * MIB && report.host_bytes > 0, "{report}");
    if cfg!(unix) {
        // With no name, a file can be neither opened by another process nor left by a kill.
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_spill_folder_that_cannot_be_written_is_named_and_the_model_comes_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = file.path().join("below a file");
    let refused = offload(&folder).apply(matrices(0)).unwrap_err();
    assert!(matches!(refused.error(), Error::Spill { .. }));
    assert!(refused.to_string().contains("below a file"), "{refused}");
    assert_holds(&refused.into_model(), 0);
}

#[test]
fn free_space_is_checked_before_anything_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let petabyte = Param::uninitialized(
        ParamId::new(),
        |_, _| unreachable!(),
        CPU,
        false,
        [1 << 24; 2].into(),
    );
    let weights = burn_offload_support::testing::Weights::of(&matrices(0));
    let model: Matrices = matrices(0).into_iter().chain([petabyte]).collect();
    let error =
        offload(folder.path()).load(model, &mut weights.store().allow_partial(true)).unwrap_err();
    assert!(
        matches!(error, Error::Spill { .. }) && error.to_string().contains("are free"),
        "{error}"
    );
}

#[test]
fn a_host_budget_must_be_possible() {
    let open = |size: &str| {
        Offload::<Flex>::new(&CPU, OffloadConfig::new().with_host_budget(size.parse().unwrap()))
    };
    assert!(matches!(open("1MiB"), Err(Error::HostBudgetTooSmall { .. })));
    assert!(matches!(open("900TiB"), Err(Error::LargerThanHost { .. })));
    let by_default = Offload::<Flex>::new(&CPU, OffloadConfig::new()).unwrap().report();
    assert!(by_default.host_budget_bytes <= open("50%").unwrap().report().host_budget_bytes);
}
