//! What people and their tools do to a checkpoint while a model streams from it.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn_flex::Flex;
use burn_offload::{Checkpoint, MemorySize, Offload, OffloadConfig};
use burn_offload_support::testing::is_same;
use burn_store::{BurnpackStore, ModuleSnapshot, SafetensorsStore};

use crate::shared::layer::assert_names;
use crate::{CPU, Offloaded};

pub const MIB: u64 = 1 << 20;
const SIDE: usize = 512;

/// Twelve MiB, so that some weights are read from the file on every step.
pub fn layers<B: Backend>() -> Vec<Linear<B>> {
    let config = LinearConfig::new(SIDE, SIDE).with_layout(LinearLayout::Col);
    (0..12).map(|_| config.init(&Default::default())).collect()
}

pub fn forward<B: Backend>(model: &[Linear<B>]) -> Tensor<B, 2> {
    model.iter().fold(Tensor::ones([1, SIDE], &Default::default()), |x, layer| layer.forward(x))
}

pub fn open(path: &Path, spill_folder: &Path) -> (Offload<Flex>, Vec<Linear<Offloaded>>) {
    let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(3 * MIB));
    let config =
        config.with_host_budget(MemorySize::bytes(8 * MIB)).with_spill_folder(spill_folder);
    let offload = Offload::new(&CPU, config).unwrap();
    let model = offload.load(layers(), Checkpoint::open(path).unwrap()).unwrap();
    (offload, model)
}

pub fn save<B: Backend>(model: &impl Module<B>, path: &Path) {
    match path.extension().is_some_and(|it| it == "bpk") {
        true => model.save_into(&mut BurnpackStore::from_file(path).overwrite(true)).unwrap(),
        false => model.save_into(&mut SafetensorsStore::from_file(path).overwrite(true)).unwrap(),
    }
}

/// File times move in ticks of a few milliseconds.
pub fn let_the_clock_tick() {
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
