//! Downloads, from a mock on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use burn_offload_support::testing::mock_hub::{MockHub, Reply};
use serde_json::json;
use tempfile::TempDir;

use crate::folder::{Folder, PROMPT, noise};
use crate::{Outcome, generate, run};

const WEIGHTS: &str = "model.safetensors";

struct User {
    hub: MockHub,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        Self { hub: MockHub::start(Folder::new().files()), home: tempfile::tempdir().unwrap() }
    }

    fn command(&self) -> Command {
        let mut command = generate("owner/tiny");
        command.args(["--prompt", PROMPT]).current_dir(&self.home).env("HOME", self.home.path());
        command.env("USERPROFILE", self.home.path());
        command.env("HF_HOME", "~/hf").env("HF_ENDPOINT", &self.hub.url);
        command
    }

    fn run(&self) -> Outcome {
        run(&mut self.command())
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hf/hub/models--owner--tiny").join(path)
    }

    fn weights(&self) -> PathBuf {
        self.in_cache(&format!("snapshots/{}/{WEIGHTS}", "1".repeat(40)))
    }

    fn take_ranges(&self) -> Vec<Option<String>> {
        let requests = std::mem::take(&mut self.hub.state().requests).into_iter();
        requests
            .filter(|it| it.is_download_of(WEIGHTS))
            .map(|it| it.headers.get("range").cloned())
            .collect()
    }
}

#[test]
fn a_second_run_asks_for_nothing_and_the_cache_is_as_python_keeps_it() {
    let user = User::new();
    assert_eq!(user.run().tokens(), Folder::new().tokens());
    user.hub.state().requests.clear();
    assert_eq!(user.run().tokens(), Folder::new().tokens());
    assert!(user.hub.state().requests.is_empty());
    assert!(
        user.in_cache(&format!(".no_exist/{}/generation_config.json", "1".repeat(40))).is_file()
    );

    // Any new file's permissions follow the umask.
    let usual = fs::File::create(user.home.path().join("new")).unwrap().metadata().unwrap();
    assert_eq!(user.weights().metadata().unwrap().permissions(), usual.permissions());
}

#[test]
fn a_bad_reply_with_status_200_is_not_kept() {
    let faults: [fn(Reply) -> Reply; 4] = [
        |_| Reply::new(200, b""),
        |_| Reply::new(200, b"<!DOCTYPE html><html>Sign in</html>"),
        |reply| Reply::new(200, &reply.body[..1000]),
        |reply| Reply::new(200, &[&reply.body[..reply.body.len() - 1], b"!"].concat()),
    ];
    std::thread::scope(|scope| {
        for (fault, spoils_head) in
            faults.map(|it| (it, false)).into_iter().chain([(faults[1], true)])
        {
            scope.spawn(move || {
                let user = User::new();
                user.hub.misbehave(move |request, reply| match request.path.ends_with(WEIGHTS) {
                    true if spoils_head => fault(reply).with("x-repo-commit", "1".repeat(40)),
                    true if request.method == "GET" => fault(reply),
                    _ => reply,
                });
                user.run().assert_fails(&["could not fetch model.safetensors"]);
                assert!(!user.weights().exists());
                user.hub.behave();
                assert_eq!(user.run().tokens(), Folder::new().tokens());
            });
        }
    });
}

#[test]
fn a_bad_file_that_another_client_cached_is_fetched_again() {
    let user = User::new();
    user.run().tokens();
    fs::write(user.weights(), "<html>").unwrap();
    fs::write(user.weights().with_file_name("config.json"), "").unwrap();
    assert_eq!(user.run().tokens(), Folder::new().tokens());
}

#[test]
fn it_waits_out_a_429_and_resumes_after_a_dropped_connection() {
    let (user, mut count) = (User::new(), 0);
    user.hub.misbehave(move |request, mut reply| {
        count += usize::from(request.path.ends_with(WEIGHTS));
        match count {
            _ if !request.path.ends_with(WEIGHTS) => {}
            1 | 4 => return Reply::new(429, b"").with("retry-after", 0),
            3 | 5 => reply.body.truncate(1000),
            _ => {}
        }
        reply
    });
    assert_eq!(user.run().tokens(), Folder::new().tokens());
    let range = |start| Some(format!("bytes={start}-"));
    assert_eq!(user.take_ranges(), [None, range(1000), range(1000), range(2000)]);
}

#[test]
fn a_run_that_ends_early_leaves_one_visible_file_that_the_next_resumes() {
    let user = User::new();
    user.hub.misbehave(|request, mut reply| match request.headers.contains_key("range") {
        true => Reply::new(400, b""),
        false => {
            reply.body.truncate(if request.is_download_of(WEIGHTS) { 1000 } else { usize::MAX });
            reply
        }
    });
    user.run().assert_fails(&["400"]);
    let blobs = user.in_cache("blobs").read_dir().unwrap().map(|it| it.unwrap().path());
    assert_eq!(blobs.filter(|it| it.extension().is_some_and(|it| it == "incomplete")).count(), 1);

    user.hub.behave();
    user.take_ranges();
    assert_eq!(user.run().tokens(), Folder::new().tokens());
    assert_eq!(user.take_ranges(), [Some("bytes=1000-".to_owned())]);
}

#[test]
fn a_cached_commit_that_has_gone_is_replaced_whole() {
    let mut newer = Folder::with_layers(3).set("config.json", "num_hidden_layers", json!(3));
    newer.tensors.insert("lm_head.weight".to_owned(), noise(99, &[64, 32]));
    for is_mirror in [false, true] {
        let user = User::new();
        assert!(run(user.command().arg("--dry-run")).json.is_some());
        user.hub.state().commit = "2".repeat(40);
        user.hub.state().files = newer.files();
        user.hub.misbehave(
            move |_, it| if is_mirror && it.status == 404 { Reply::new(404, b"") } else { it },
        );
        assert_eq!(user.run().tokens(), newer.tokens());
    }
}

#[test]
fn a_cached_model_runs_while_the_hub_is_down_even_if_absences_were_not_recorded() {
    let user = User::new();
    let expected = user.run().tokens();
    fs::remove_dir_all(user.in_cache(".no_exist")).unwrap();
    user.hub.misbehave(|_, _| Reply::new(503, b"").with("retry-after", 0));
    let outcome = user.run();
    assert_eq!(outcome.tokens(), expected);
    outcome.assert_says(&["503", "cached files alone"]);
}

#[test]
fn a_refusal_gives_the_servers_reason() {
    let user = User::new();
    user.hub.misbehave(|_, _| Reply::new(403, b"").with("x-error-message", "Access is restricted"));
    user.run().assert_fails(&["Access is restricted", "HF_TOKEN", "/owner/tiny"]);
    user.hub.misbehave(|_, _| Reply::new(403, b"Blocked in your region"));
    user.run().assert_fails(&["Blocked in your region"]);
}

#[test]
fn the_token_follows_redirects_on_the_hub_and_goes_nowhere_else() {
    let (user, storage) = (User::new(), MockHub::start(Folder::new().files()));
    let (hub_url, storage_url) = (user.hub.url.clone(), storage.url.clone());
    user.hub.misbehave(move |request, reply| {
        let moved = |to: &str| Reply::new(307, b"").with("location", to);
        match request.path.strip_prefix("/owner/") {
            _ if request.headers.get("authorization").is_none_or(|it| it != "Bearer secret") => {
                Reply::new(401, b"")
            }
            Some(rest) => moved(&format!("{hub_url}/renamed/{rest}")),
            None if request.path.ends_with(WEIGHTS) => {
                moved(&format!("{storage_url}{}", request.path))
                    .with("x-repo-commit", &reply.headers["x-repo-commit"])
                    .with("x-linked-etag", &reply.headers["etag"])
                    .with("x-linked-size", reply.body.len())
            }
            None => reply,
        }
    });
    user.run().assert_fails(&["401"]);
    fs::write(user.home.path().join("key"), "secret\n").unwrap();
    assert_eq!(run(user.command().env("HF_TOKEN_PATH", "~/key")).tokens(), Folder::new().tokens());
    let requests = &storage.state().requests;
    assert!(requests.len() == 1 && !requests[0].headers.contains_key("authorization"));
}

#[test]
fn proxies_are_used_unless_no_proxy_says_otherwise() {
    for (name, scheme) in [("ALL_PROXY", "socks5"), ("http_proxy", "http")] {
        for is_exempt in [false, true] {
            let (user, proxy) = (User::new(), MockHub::start(Folder::new().files()));
            let mut command = user.command();
            command.env(name, proxy.url.replace("http", scheme));
            command
                .env("NO_PROXY", if is_exempt { "example.org, 127.0.0.1" } else { "example.org" });
            assert_eq!(run(&mut command).tokens(), Folder::new().tokens());
            let is_idle = |server: &MockHub| server.state().requests.is_empty();
            assert_eq!((is_idle(&proxy), is_idle(&user.hub)), (is_exempt, !is_exempt));
        }
    }
}
