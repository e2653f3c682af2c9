//! The flags for sampling.

use serde_json::json;

use crate::folder::{Folder, PROMPT};

fn tokens(flags: &[&str]) -> Vec<u64> {
    Folder::new().run(PROMPT, flags).tokens()
}

#[test]
fn a_seed_repeats_a_sample_and_a_random_one_is_printed() {
    let outcome = Folder::new().run(PROMPT, &["--temperature", "2"]);
    let seed = outcome.stderr.split("--seed ").nth(1).unwrap().split('.').next().unwrap();
    let seeded = |seed| tokens(&["--temperature", "2", "--seed", seed]);
    assert_eq!(seeded(seed), outcome.tokens());
    assert_ne!(seeded("1"), seeded("2"));
}

#[test]
fn the_narrowest_settings_are_greedy_and_a_wide_cut_samples() {
    let greedy = tokens(&[]);
    for flags in [["--seed", "1"], ["--temperature", "0"], ["--top-k", "1"], ["--top-p", "1e-6"]] {
        assert_eq!(tokens(&flags), greedy, "{flags:?}");
    }
    assert_ne!(tokens(&["--top-k", "50", "--seed", "1"]), greedy);
}

#[test]
fn values_out_of_range_are_refused() {
    for flags in [
        ["--temperature", "-1"],
        ["--temperature", "NaN"],
        ["--top-k", "0"],
        ["--top-p", "0"],
        ["--top-p", "1.5"],
        ["--draft-tokens", "8"],
    ] {
        Folder::new().run(PROMPT, &flags).assert_fails(&flags[..1]);
    }
}

#[test]
fn a_models_own_settings_are_the_defaults_and_the_flags_overrule_them() {
    let own = |key, value| {
        Folder::new().set("generation_config.json", "do_sample", json!(true)).set(
            "generation_config.json",
            key,
            value,
        )
    };
    let warm = own("temperature", json!(2));
    let seeded = tokens(&["--temperature", "2", "--top-k", "50", "--seed", "1"]);
    assert_eq!(warm.run(PROMPT, &["--seed", "1"]).tokens(), seeded);
    assert_eq!(warm.run(PROMPT, &["--temperature", "0"]).tokens(), tokens(&[]));
    own("typical_p", json!(0.5)).run(PROMPT, &[]).assert_says(&["`typical_p`", "not supported"]);
    own("top_k", json!("few")).run(PROMPT, &[]).assert_fails(&["`top_k`"]);
}
