//! A stand-in for the CUDA driver. Each run is a process of its own, as a process loads the driver
//! only once.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use super::alone::{passes, this_test};

/// The libraries, and a working folder in which CubeCL keeps what it has tuned.
pub struct StandIn(TempDir);

pub struct Run {
    /// The test's own output.
    pub text: String,
    /// The calls that could have been refused, as `stand_in.c` logs them.
    pub calls: Vec<String>,
}

impl StandIn {
    #[allow(clippy::new_without_default, reason = "it runs a compiler")]
    pub fn new() -> Self {
        let stand_in = Self(tempfile::tempdir().unwrap());
        stand_in.build("libcuda.so", &[]);
        stand_in.forget_tuning();
        stand_in
    }

    /// With a stand-in for NVRTC too, and empty headers.
    pub fn with_compiler() -> Self {
        let stand_in = Self::new();
        for folder in ["lib", "include/crt"] {
            fs::create_dir_all(stand_in.path(folder)).unwrap();
        }
        stand_in.build("lib/libnvrtc.so", &["-DNVRTC", "-Wl,-soname,libnvrtc.so"]);
        for header in ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h"] {
            fs::write(stand_in.path("include").join(header), "").unwrap();
        }
        stand_in
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn build(&self, library: &str, flags: &[&str]) {
        let source = self.path("stand_in.c");
        fs::write(&source, include_str!("stand_in.c")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).arg(self.path(library)).arg(source).args(flags);
        assert!(compiler.status().unwrap().success());
    }

    pub fn forget_tuning(&self) {
        let _ = fs::remove_dir_all(self.path("tuning"));
        fs::write(self.path("cubecl.toml"), "[autotune]\ncache = { file = \"tuning\" }\n").unwrap();
    }

    /// Runs the calling test again, on a card of that compute capability.
    pub fn command(&self, card: u32) -> Command {
        let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders =
            ["", "lib"].map(|it| self.path(it)).into_iter().chain(env::split_paths(&others));
        let mut command = this_test();
        command.env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap());
        command.env("STAND_IN_CARD", card.to_string()).current_dir(self.path(""));
        // Each run compiles afresh, and no stand-in's output may get into the user's own cache.
        command.env("XDG_CACHE_HOME", tempfile::tempdir_in(&self.0).unwrap().keep());
        if self.path("include").exists() {
            command.env("CUDA_PATH", self.path(""));
        }
        command
    }
}

impl Run {
    /// The test must pass there.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let text = passes(command.env("STAND_IN_LOG", log.path()));
        Self { text, calls: fs::read_to_string(log).unwrap().lines().map(str::to_owned).collect() }
    }

    pub fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|it| it.starts_with(call)).count()
    }
}
