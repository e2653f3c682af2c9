//! A save over the checkpoint that a model streams from succeeds, or leaves that file whole.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use burn::nn::Linear;
use burn::prelude::*;
use burn::record::{FullPrecisionSettings, NamedMpkFileRecorder};
use burn_flex::Flex;
use burn_offload_support::testing::{Weights, is_same};
use tempfile::TempDir;

use crate::CPU;
use crate::live_files::{MIB, forward, layers, open, save};
use crate::shared::layer::assert_names;

/// A model, and the file that it has been saved to. Only burnpack's writer truncates its file.
fn saved() -> (Vec<Linear<Flex>>, TempDir, PathBuf) {
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.bpk");
    save(&reference, &path);
    (reference, folder, path)
}

#[test]
fn a_model_can_be_saved_over_its_own_checkpoint() {
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    for name in ["model.safetensors", "model.bpk"] {
        let path = folder.path().join(name);
        save(&reference, &path);
        let ((offload, model), (_, neighbour)) =
            (open(&path, folder.path()), open(&path, folder.path()));
        assert!(is_same(forward(&model), forward(&reference)));
        for _ in 0..2 {
            save(&model, &path);
            for model in [&model, &neighbour, &open(&path, folder.path()).1] {
                assert!(is_same(forward(model), forward(&reference)), "{name}");
            }
        }
        // A part of the model overwrites the others' weights too.
        let (_, fresh) = open(&path, folder.path());
        save(&fresh[0].bias, &path);
        assert!(Weights::of(&fresh) == Weights::of(&reference));
        assert!(offload.report().peak_host_bytes <= 8 * MIB);
    }
}

#[test]
fn a_recorder_can_write_over_it_too() {
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    let (path, recorder) =
        (folder.path().join("model.mpk"), NamedMpkFileRecorder::<FullPrecisionSettings>::new());
    save(&reference, &path);
    let (_, model) = open(&path, folder.path());
    model.clone().save_file(&path, &recorder).unwrap();
    assert!(is_same(forward(&model), forward(&reference)));
    let reloaded = layers::<Flex>().load_file(&path, &recorder, &CPU).unwrap();
    assert!(is_same(forward(&reloaded), forward(&reference)));
}

#[test]
fn an_export_makes_no_copy() {
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.safetensors");
    save(&reference, &path);
    let (offload, model) = open(&path, folder.path());
    offload.export(&model, &path).unwrap();
    assert_eq!(offload.report().spilled_bytes, 0);
    assert!(is_same(forward(&open(&path, folder.path()).1), forward(&reference)));
}

#[cfg(unix)]
#[test]
fn an_export_keeps_the_files_mode() {
    use std::os::unix::fs::PermissionsExt;

    let (_, folder, path) = saved();
    let ((offload, model), private) = (open(&path, folder.path()), folder.path().join("private"));
    File::create(&private).unwrap().set_permissions(PermissionsExt::from_mode(0o600)).unwrap();
    offload.export(&model, &private).unwrap();
    let found = private.metadata().unwrap();
    assert!(found.len() > 12 * MIB && found.permissions().mode() & 0o777 == 0o600);
}

#[cfg(unix)]
#[test]
fn with_no_lease_and_no_room_for_a_copy_a_save_panics_before_it_begins() {
    let (_, _folder, path) = saved();
    // The system gives no lease on a file that is open for writing.
    let (before, _writer) =
        (fs::read(&path).unwrap(), File::options().write(true).open(&path).unwrap());
    let (_, model) = open(&path, &path.join("below a file"));
    match catch_unwind(AssertUnwindSafe(|| save(&model, &path))) {
        Err(panic) => {
            assert_names(panic.downcast_ref::<String>().unwrap(), &["below a file", "is whole"])
        }
        // A file system with reflinks needs no room.
        Ok(()) => assert!(is_same(forward(&model), forward(&open(&path, &path).1))),
    }
    assert!(fs::read(&path).unwrap() == before);
}

#[cfg(target_os = "linux")]
mod under_a_lease {
    use std::time::SystemTime;

    use burn::backend::Autodiff;
    use burn::module::{AutodiffModule, Param};
    use burn_offload_support::testing::alone::{is_alone, this_test};
    use burn_store::{BurnpackStore, ModuleSnapshot};

    use super::*;
    use crate::Offloaded;
    use crate::live_files::let_the_clock_tick;

    type Model = Vec<Linear<Offloaded>>;

    #[test]
    fn a_save_is_safe_after_training_after_wrapping_anew_and_after_a_touch() {
        fn trained(model: Model) -> Model {
            let train = |layer: Linear<_>| layer.train::<Autodiff<Offloaded>>().valid();
            model.into_iter().map(train).collect()
        }
        fn wrapped_anew(model: Model) -> Model {
            let wrap = |Linear { weight, bias }: Linear<Offloaded>| Linear {
                weight: Param::from_tensor(weight.val()),
                bias: bias.map(|it| Param::from_tensor(it.val())),
            };
            model.into_iter().map(wrap).collect()
        }
        let changes = [(trained as fn(_) -> _, false), (wrapped_anew, false), (|it| it, true)];
        for (index, (change, is_touched)) in changes.into_iter().enumerate() {
            let (reference, folder, path) = saved();
            let model = change(open(&path, folder.path()).1);
            if is_touched {
                let_the_clock_tick();
                File::open(&path).unwrap().set_modified(SystemTime::now()).unwrap();
            }
            save(&model, &path);
            assert!(is_same(forward(&model), forward(&reference)), "change {index}");
            let mut reloaded = change(layers());
            reloaded.load_from(&mut BurnpackStore::from_file(&path)).unwrap();
            assert!(Weights::of(&reloaded) == Weights::of(&model), "change {index}");
        }
    }

    #[test]
    fn a_save_to_another_path_makes_no_copy() {
        let (reference, folder, path) = saved();
        // A copy could not be made here.
        let ((offload, model), other) =
            (open(&path, &path.join("below a file")), folder.path().join("other.bpk"));
        save(&model, &other);
        assert_eq!(offload.report().spilled_bytes, 0);
        assert!(is_same(forward(&open(&other, folder.path()).1), forward(&reference)));
    }

    #[test]
    fn with_no_room_for_a_copy_the_process_ends_and_the_file_is_whole() {
        if is_alone() {
            let path = std::path::absolute("model.bpk").unwrap();
            let (_, model) = open(&path, &path.join("below a file"));
            return save(&model, &path);
        }
        let (reference, folder, path) = saved();
        let output = this_test().current_dir(&folder).output().unwrap();
        // A file system with reflinks needs no room.
        if !output.status.success() {
            let error = String::from_utf8(output.stderr).unwrap();
            assert_names(&error, &["this process ends", "model.bpk", "below a file"]);
        }
        assert!(is_same(forward(&open(&path, folder.path()).1), forward(&reference)));
    }
}
