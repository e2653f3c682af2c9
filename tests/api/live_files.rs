//! What people and their tools do to a checkpoint while a model streams from it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::record::{FullPrecisionSettings, NamedMpkFileRecorder};
use burn_flex::Flex;
use burn_offload::{Checkpoint, MemorySize, Offload, OffloadConfig};
use burn_offload_support::testing::{Weights, is_same};
use burn_store::{BurnpackStore, ModuleSnapshot, SafetensorsStore};

use crate::layer::{assert_names, warnings_of};
use crate::{CPU, Offloaded};

const MIB: u64 = 1 << 20;
const SIDE: usize = 512;

/// Twelve MiB, so that some weights are read from the file on every step.
fn layers<B: Backend>() -> Vec<Linear<B>> {
    let config = LinearConfig::new(SIDE, SIDE).with_layout(LinearLayout::Col);
    (0..12).map(|_| config.init(&Default::default())).collect()
}

fn forward<B: Backend>(model: &[Linear<B>]) -> Tensor<B, 2> {
    model.iter().fold(Tensor::ones([1, SIDE], &Default::default()), |x, layer| layer.forward(x))
}

fn open(path: &Path, spill_folder: &Path) -> (Offload<Flex>, Vec<Linear<Offloaded>>) {
    let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(3 * MIB));
    let config =
        config.with_host_budget(MemorySize::bytes(8 * MIB)).with_spill_folder(spill_folder);
    let offload = Offload::new(&CPU, config).unwrap();
    let model = offload.load(layers(), Checkpoint::open(path).unwrap()).unwrap();
    (offload, model)
}

fn save<B: Backend>(model: &impl Module<B>, path: &Path) {
    match path.extension().is_some_and(|it| it == "bpk") {
        true => model.save_into(&mut BurnpackStore::from_file(path).overwrite(true)).unwrap(),
        false => model.save_into(&mut SafetensorsStore::from_file(path).overwrite(true)).unwrap(),
    }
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
fn an_export_makes_no_copy_and_a_save_with_no_room_for_one_warns() {
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    let path = folder.path().join("model.safetensors");
    save(&reference, &path);
    let (offload, model) = open(&path, folder.path());
    offload.export(&model, &path).unwrap();
    assert_eq!(offload.report().spilled_bytes, 0);

    let file = tempfile::NamedTempFile::new().unwrap();
    let (_, model) = open(&path, &file.path().join("below a file"));
    // With its name gone, there is no folder to make a reflink in.
    fs::remove_file(&path).unwrap();
    let (saved, warnings) = warnings_of(|| Weights::of(&model));
    assert!(saved == Weights::of(&reference));
    assert_names(&warnings, &["below a file", "save to another path"]);
    assert_eq!(warnings.lines().count(), 1);
}

/// File times move in ticks of a few milliseconds.
fn let_the_clock_tick() {
    std::thread::sleep(Duration::from_millis(20));
}

#[cfg(unix)]
#[test]
fn what_backup_tools_do_is_harmless_and_a_write_after_it_is_still_caught() {
    use std::os::unix::fs::PermissionsExt;

    let events: [fn(&Path); 4] = [
        |path| fs::set_permissions(path, PermissionsExt::from_mode(0o600)).unwrap(),
        |path| fs::rename(path, path.with_extension("moved")).unwrap(),
        |path| {
            fs::hard_link(path, path.with_extension("link")).unwrap();
            fs::remove_file(path.with_extension("link")).unwrap();
        },
        |path| File::open(path).unwrap().set_modified(SystemTime::now()).unwrap(),
    ];
    let (reference, folder) = (layers::<Flex>(), tempfile::tempdir().unwrap());
    for (index, event) in events.into_iter().enumerate() {
        let path = folder.path().join(format!("{index}.safetensors"));
        save(&reference, &path);
        let mut file = File::options().write(true).open(&path).unwrap();
        let ((_, used), (_, unread)) = (open(&path, folder.path()), open(&path, folder.path()));
        assert!(is_same(forward(&used), forward(&reference)));
        let_the_clock_tick();
        event(&path);
        assert!(is_same(forward(&used), forward(&reference)), "event {index}");
        // Nothing tells `touch` from a write to bytes that were never read.
        let read = unread[5].weight.val().try_into_data();
        assert_eq!(read.is_ok(), index < 3, "event {index}");

        let modified = file.metadata().unwrap().modified().unwrap();
        file.seek(SeekFrom::End(-100_000)).unwrap();
        file.write_all(&[0x55]).and_then(|()| file.write_all(&[0xaa; 3])).unwrap();
        file.set_modified(modified).unwrap();
        let mut reads = used.iter().map(|layer| layer.weight.val().try_into_data());
        let error = reads.find_map(Result::err).expect("the write was missed");
        assert_names(&error.to_string(), &["it has been changed"]);
    }
}
