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
    for flags in [
        ["--seed", "1"],
        ["--temperature", "0"],
        ["--top-k", "1"],
        ["--top-p", "1e-6"],
        ["--min-p", "1"],
    ] {
        assert_eq!(tokens(&flags), greedy, "{flags:?}");
    }
    assert_ne!(tokens(&["--top-k", "50", "--seed", "1"]), greedy);
    assert_ne!(tokens(&["--min-p", "0.001", "--seed", "1"]), greedy);
}

#[test]
fn each_penalty_keeps_a_token_from_coming_again_within_its_window() {
    let repeats = |flags: &[&str]| {
        let tokens = Folder::always_saying("<pad>").run(PROMPT, flags).tokens();
        tokens.iter().filter(|&&it| it == tokens[0]).count()
    };
    assert_eq!(repeats(&[]), 6);
    // The logit of that token is 32, and all others are 0.
    assert_eq!(repeats(&["--presence-penalty", "10"]), 6);
    assert_eq!(repeats(&["--presence-penalty", "40"]), 1);
    assert_eq!(repeats(&["--frequency-penalty", "10"]), 4);
    assert_eq!(repeats(&["--presence-penalty", "40", "--repeat-last-n", "1"]), 3);

    let own = Folder::new().set("generation_config.json", "repetition_penalty", json!(0.1));
    assert_ne!(own.tokens(), tokens(&[]));
    assert_eq!(own.tokens(), tokens(&["--repeat-penalty", "0.1"]));
    assert_eq!(own.run(PROMPT, &["--repeat-penalty", "1"]).tokens(), tokens(&[]));
}

#[test]
fn values_out_of_range_are_refused() {
    for flags in [
        ["--temperature", "-1"],
        ["--temperature", "NaN"],
        ["--top-k", "0"],
        ["--top-p", "0"],
        ["--top-p", "1.5"],
        ["--min-p", "2"],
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
