//! Which weights travel together, and which stay.

use burn::nn::LinearConfig;
use burn_offload::{DryRun, Error, Grouping, ModelOptions, Placement};
use burn_offload_models::Zoo;
use burn_offload_support::testing::assert_same_steps;

use crate::{CPU, Offloaded, SMALL, offload, twins};

fn dry_run(options: ModelOptions) -> Result<DryRun, Error> {
    offload(40_000).with_options(options).dry_run(&Zoo::<Offloaded>::new(&CPU))
}

fn grouped(grouping: Grouping) -> ModelOptions {
    ModelOptions::new().with_grouping(grouping)
}

fn matching(pattern: &str, per_group: usize) -> Grouping {
    Grouping::Matching { pattern: pattern.to_owned(), per_group }
}

#[test]
fn each_grouping_forms_its_groups_and_gives_the_same_numbers() {
    // Outside the trunk there are four: the tied table, two bare parameters and the convolution.
    for (grouping, groups, group_of_fourth_down) in [
        (Grouping::Auto, 16, "trunk.blocks.3.down.weight"),
        (Grouping::Leaf, 15, "trunk.blocks.3.down"),
        (Grouping::Blocks(1), 9, "trunk.blocks.3"),
        (Grouping::Blocks(2), 6, "trunk.blocks.2"),
        (Grouping::Blocks(4), 5, "trunk.blocks.0"),
        (matching(r"blocks\.[3-5]$", 3), 10, "trunk.blocks.3"),
    ] {
        let plan = dry_run(grouped(grouping.clone())).unwrap();
        let weight = plan.weights.iter().find(|it| it.path == "trunk.blocks.3.down.weight");
        assert_eq!(weight.unwrap().group.as_deref(), Some(group_of_fourth_down));

        let offload = offload(40_000);
        let (model, reference) = twins(&offload, grouped(grouping.clone()));
        assert_same_steps(&model, &reference, 5);
        let report = offload.report();
        assert_eq!(report.models[0].groups, groups, "{grouping:?}");
        assert!(report.peak_weight_bytes <= 40_000, "{grouping:?}: {report}");
    }
}

#[test]
fn patterns_keep_weights_on_the_device() {
    let options = ModelOptions::new().keep_resident("^conv$").keep_resident(r"blocks\.0\.up");
    let matrices = ["conv.weight", "trunk.blocks.0.up.weight"];
    let plan = dry_run(options.clone()).unwrap();
    let kept = plan.weights.iter().filter(|it| it.placement == Placement::Kept && it.bytes > 200);
    assert_eq!(kept.map(|it| &*it.path).collect::<Vec<_>>(), matrices);

    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, options);
    assert!(model.conv.weight.val().sum().into_scalar().is_finite());
    assert_eq!(offload.report().streamed_bytes, 0);
    assert_same_steps(&model, &reference, 3);
    assert!(offload.report().peak_weight_bytes <= SMALL);
}

#[test]
fn a_pattern_that_matches_nothing_is_an_error() {
    for options in [
        ModelOptions::new().keep_resident("layers"),
        ModelOptions::new().allow_missing("layers"),
        grouped(matching("layers", 1)),
    ] {
        let error = dry_run(options).unwrap_err();
        assert!(matches!(error, Error::UnmatchedPattern { .. }));
        assert!(
            error.to_string().contains("`layers`") && error.to_string().contains("conv.weight")
        );
    }
    let error = dry_run(ModelOptions::new().keep_resident("blocks.[")).unwrap_err();
    assert!(matches!(error, Error::InvalidPattern { .. }));
}

#[test]
fn blocks_need_a_list_and_a_count() {
    let error = dry_run(grouped(Grouping::Blocks(0))).unwrap_err();
    assert!(matches!(error, Error::InvalidGrouping { .. }));
    let linear = LinearConfig::new(4, 4).init::<Offloaded>(&CPU);
    let refused = offload(SMALL).with_options(grouped(Grouping::Blocks(1))).apply(linear);
    assert!(refused.unwrap_err().to_string().contains("Grouping::Matching"));
}
