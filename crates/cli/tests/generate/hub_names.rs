//! A quantization, a file or a revision in a model's name, against a mock on loopback.

use std::collections::BTreeSet;
use std::fs;

use burn_offload_support::testing::mock_hub::{MockHub, Reply};
use tempfile::TempDir;

use crate::folder::{Folder, PROMPT};
use crate::gguf::{FIXTURE, expected};
use crate::{Outcome, generate, run};

struct User {
    hub: MockHub,
    home: TempDir,
}

impl User {
    /// Only the model of this stem works. The repository's other files are no GGUF at all.
    fn with_gguf(stem: &str) -> Self {
        let part = |number| {
            let ending = format!("0000{number}-of-00002.gguf");
            (format!("{stem}-{ending}"), fs::read(format!("{FIXTURE}/llama-{ending}")).unwrap())
        };
        let others = ["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf"];
        let others = others.map(|name| (name.to_owned(), b"not this one".to_vec()));
        let files = others.into_iter().chain([1, 2].map(part)).collect();
        Self { hub: MockHub::start(files), home: tempfile::tempdir().unwrap() }
    }

    fn run(&self, model: &str, flags: &[&str]) -> Outcome {
        let mut command = generate(model);
        command.current_dir(&self.home).env("HF_HOME", self.home.path());
        run(command.env("HF_ENDPOINT", &self.hub.url).args(flags))
    }

    #[track_caller]
    fn assert_replies(&self, model: &str) {
        let expected = expected();
        let outcome = self.run(model, &["--raw", "--prompt", expected["prompt"].as_str().unwrap()]);
        assert_eq!(outcome.json()["tokens"], expected["tokens"]);
    }
}

#[test]
fn each_way_to_name_a_gguf_fetches_only_its_parts_and_then_needs_no_hub() {
    for model in ["owner/tiny", "owner/tiny:q4_k_m", "owner/tiny/big/m-Q4_K_M-00001-of-00002.gguf"]
    {
        let user = User::with_gguf("big/m-Q4_K_M");
        user.assert_replies(model);
        let requests = std::mem::take(&mut user.hub.state().requests).into_iter();
        let fetched = requests.filter(|it| it.is_download_of(".gguf"));
        let names =
            BTreeSet::from_iter(fetched.map(|it| it.path.rsplit('/').next().unwrap().to_owned()));
        assert_eq!(names, [1, 2].map(|it| format!("m-Q4_K_M-0000{it}-of-00002.gguf")).into());

        user.hub.misbehave(|_, _| Reply::new(500, b""));
        user.assert_replies(model);
        assert!(user.hub.state().requests.is_empty(), "{model}");
    }
}

#[test]
fn a_quantization_that_is_not_there_is_refused_with_those_that_are() {
    let user = User::with_gguf("m-Q5_1");
    user.run("owner/tiny:Q2_K", &[]).assert_fails(&["`Q2_K`", "m-Q5_1-00001", "m-Q8_0.gguf"]);
    user.run("owner/tiny/absent.gguf", &[]).assert_fails(&["absent.gguf"]);
    user.assert_replies("owner/tiny:Q5_1");
}

#[test]
fn a_revision_goes_in_the_name_or_in_a_flag() {
    for (model, flags, branch) in [
        ("owner/tiny@v2", &[][..], "v2"),
        ("owner/tiny", &["--revision", "refs/pr/1"], "refs%2Fpr%2F1"),
        ("owner/tiny", &["--revision", &"1".repeat(40)], "other"),
    ] {
        let user =
            User { hub: MockHub::start(Folder::new().files()), home: tempfile::tempdir().unwrap() };
        user.hub.state().branch = branch.to_owned();
        assert_eq!(
            user.run(model, &[flags, &["-p", PROMPT]].concat()).tokens(),
            Folder::new().tokens()
        );
        user.run("owner/tiny", &[]).assert_fails(&["no config.json"]);
        user.run("owner/tiny@v2", &["--revision", "v3"]).assert_fails(&["two revisions"]);
    }
    Folder::new().run(PROMPT, &["--revision", "v2"]).assert_fails(&["no revisions"]);
}
