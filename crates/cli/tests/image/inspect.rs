//! `burn-offload inspect`, on a diffusers pipeline.

use serde_json::json;

use super::*;

fn inspect(user: &User) -> Value {
    Outcome::of(program("inspect").arg(user.path("model"))).json().clone()
}

#[test]
fn the_smallest_budget_of_a_pipeline_draws_its_picture_and_less_is_refused() {
    let user = User::new();
    let found = inspect(&user);
    assert_eq!(
        (&found["architecture"], &found["supported"]),
        (&json!("FluxPipeline"), &json!(true))
    );
    let smallest = found["smallest_budget_bytes"].as_u64().unwrap();
    let within = |bytes: u64| user.run(&[&KITE[..], &["--budget", &format!("{bytes}B")]].concat());
    user.assert_drew(&within(smallest), "0");
    within(smallest / 2).assert_fails(&["budget"]);
}

#[test]
fn another_pipeline_still_has_its_sizes() {
    let user = User::new();
    let flux = inspect(&user);
    user.edit("model_index.json", |index| index["_class_name"] = json!("OtherPipeline"));
    let other = inspect(&user);
    assert_eq!(other["supported"], false);
    assert!(other["unsupported_because"].as_str().unwrap().contains("`OtherPipeline`"));
    assert_eq!(other["types"], flux["types"]);
}
