//! Checkpoints that are read in place.

use burn::module::{Param, ParamId};
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload::{Checkpoint, Error};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{
    File, Weights, assert_same_steps, index_of, is_same, values, zoo,
};
use burn_store::{BurnpackStore, ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};

use crate::{CPU, Offloaded, SMALL, offload};

fn blank<const D: usize>(shape: [usize; D]) -> Param<Tensor<Offloaded, D>> {
    Param::from_tensor(Tensor::zeros(shape, &CPU))
}

#[test]
fn safetensors_and_burnpack_stream_from_their_files() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    reference.save_into(&mut BurnpackStore::from_file(folders[1].path().join("zoo.bpk"))).unwrap();
    for checkpoint in
        [weights.checkpoint_in(folders[0].path()), Checkpoint::open(&folders[1]).unwrap()]
    {
        let offload = offload(SMALL);
        let model = offload.load(Zoo::new(&CPU), checkpoint).unwrap();
        let loaded = offload.report();
        assert_eq!(
            (loaded.host_bytes, loaded.disk_bytes),
            (0, loaded.model_bytes - loaded.kept_bytes)
        );
        assert_eq!(
            loaded.model_bytes,
            4 * (reference.num_params() - reference.head.num_params()) as u64
        );

        assert_same_steps(&model, &reference, 5);
        assert!(Weights::of(&model) == weights);
        assert_same_steps(&offload.restore(model).unwrap(), &reference, 1);
    }
    assert_eq!(std::fs::read(folders[0].path().join("model.safetensors")).unwrap(), weights.0);
}

#[cfg(unix)]
#[test]
fn a_sharded_hub_snapshot_opens_through_its_links() {
    let cache = tempfile::tempdir().unwrap();
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/mój model"));
    [&blobs, &snapshot].into_iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    let tensors = [0, 1, 2].map(|seed| values(seed, &[3, 5], DType::F32));
    let first = File::default().with("model.0", &tensors[0]).with("model.2", &tensors[2]);
    let second = File::default().with("model.1", &tensors[1]);
    let shards = [("часть 1.safetensors", &first), ("часть 2.safetensors", &second)];
    let index = format!("\u{feff}{}", index_of(&shards)).into_bytes();
    let contents = shards.map(|(name, file)| (name, file.bytes())).into_iter();
    for (blob, (name, bytes)) in
        contents.chain([("model.safetensors.index.json", index)]).enumerate()
    {
        std::fs::write(blobs.join(blob.to_string()), bytes).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }

    for path in [snapshot.join("model.safetensors.index.json"), snapshot] {
        let checkpoint =
            Checkpoint::open(path).unwrap().with_key_remapping(r"^model\.(\d)", "${1}").unwrap();
        let model = offload(SMALL).load([(); 3].map(|()| blank([3, 5])), &checkpoint).unwrap();
        assert_eq!(model.map(|param| (param.val() * 1.0).into_data()), tensors);
    }
}

#[derive(Module, Debug)]
struct Head<B: Backend> {
    norm: LayerNorm<B>,
    square: Linear<B>,
    wide: Linear<B>,
}

impl<B: Backend> Head<B> {
    fn new(layout: LinearLayout) -> Self {
        let device = Default::default();
        let linear = |outputs| LinearConfig::new(40, outputs).with_layout(layout).init(&device);
        Self { norm: LayerNormConfig::new(40).init(&device), square: linear(40), wide: linear(72) }
    }

    fn forward(&self) -> Tensor<B, 2> {
        let x = Tensor::from_data(values(9, &[6, 40], DType::F32), &Default::default());
        self.wide.forward(self.square.forward(self.norm.forward(x)))
    }
}

#[test]
fn pytorchs_layout_serves_both_linear_layouts() {
    let shapes: [(_, &[_]); 6] = [
        ("norm.weight", &[40]),
        ("norm.bias", &[40]),
        ("square.weight", &[40, 40]),
        ("square.bias", &[40]),
        ("wide.weight", &[72, 40]),
        ("wide.bias", &[72]),
    ];
    let add = |file: File, (seed, (name, shape))| file.with(name, &values(seed, shape, DType::F32));
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    shapes.into_iter().enumerate().fold(File::default(), add).write(&file);
    let mut transposed = Head::<Flex>::new(LinearLayout::Row);
    let store = SafetensorsStore::from_file(&file);
    transposed.load_from(&mut store.with_from_adapter(PyTorchToBurnAdapter)).unwrap();
    let mut reference = Head::<Flex>::new(LinearLayout::Col);
    let store = SafetensorsStore::from_file(&file).with_key_remapping("norm.weight", "norm.gamma");
    reference.load_from(&mut store.with_key_remapping("norm.bias", "norm.beta")).unwrap();
    // Burn's own two layouts sum in different orders.
    assert!((transposed.forward() - reference.forward()).abs().max().into_scalar() < 1e-4);

    let checkpoint = Checkpoint::open(&file).unwrap().with_pytorch_layout();
    for layout in [LinearLayout::Row, LinearLayout::Col] {
        for is_initialised in [false, true] {
            let model = Head::<Offloaded>::new(layout);
            if is_initialised {
                model.num_params();
            }
            let model = offload(SMALL).load(model, &checkpoint).unwrap();
            assert!(is_same(model.forward(), reference.forward()), "{layout:?}");
        }
    }
}

#[test]
fn ordinary_oddities_just_work() {
    let floats = [DType::BF16, DType::F16, DType::F64, DType::F32];
    let stored = floats.map(|dtype| values(dtype.size(), &[70, 33], dtype));
    // One byte in front leaves every other tensor unaligned.
    let mut file = File::default().with_raw("unused", "F8_E8M0", &[1], &[7]);
    for (index, data) in stored.iter().enumerate() {
        file = file.with(&format!("0.{index}"), data);
    }
    let mut file = file
        .with_raw("1", "F32", &[], &2.5f32.to_le_bytes())
        .with_raw("2", "F16", &[0, 4], &[])
        .with("3", &TensorData::from([3i64, -4]))
        .with_raw("4", "BOOL", &[2], &[1, 0]);
    file.header.insert("__metadata__".to_owned(), serde_json::json!({ "format": "pt" }));
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    file.write(&path);

    let ints = Param::initialized(ParamId::new(), Tensor::<Offloaded, 1, Int>::zeros([2], &CPU));
    let flags = Param::initialized(ParamId::new(), Tensor::<Offloaded, 1, Bool>::empty([2], &CPU));
    let model = (floats.map(|_| blank([70, 33])), blank([1]), blank([0, 4]), ints, flags);
    let (matrices, scalar, empty, ints, flags) =
        offload(SMALL).load(model, Checkpoint::open(&path).unwrap()).unwrap();
    assert_eq!(
        matrices.map(|it| (it.val() * 1.0).into_data()),
        stored.map(TensorData::convert::<f32>)
    );
    assert_eq!((scalar.val().into_scalar(), empty.dims()), (2.5, [0, 4]));
    assert_eq!(ints.val().into_data().iter().collect::<Vec<i64>>(), [3, -4]);
    assert_eq!(flags.val().into_data().iter().collect::<Vec<bool>>(), [true, false]);
}

#[test]
fn tensors_that_do_not_fit_are_listed() {
    let good = values(0, &[4, 6], DType::F32);
    let load = |file: File| {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        file.write(&path);
        let linear = |_| LinearConfig::new(4, 6).with_bias(false).init::<Offloaded>(&CPU);
        offload(SMALL)
            .load((0..3).map(linear).collect::<Vec<_>>(), Checkpoint::open(&path).unwrap())
            .unwrap_err()
    };
    let one_good = File::default().with("0.weight", &good);
    let error = load(one_good.clone());
    assert!(
        matches!(&error, Error::MissingWeights { paths, .. } if paths == &["1.weight", "2.weight"])
    );

    let file = one_good.with("1.weight", &values(0, &[6, 4], DType::F32));
    for (file, cause) in [
        (file.clone().with("2.weight", &values(0, &[24], DType::F32)), "`2.weight` has shape [24]"),
        (
            file.clone().with_raw("2.weight", "F8_E8M0", &[4, 6], &[0; 24]),
            "unsupported type F8_E8M0",
        ),
        (file.clone().with_raw("2.weight", "I8", &[4, 6], &[0; 24]), "`2.weight` is i8"),
        (file.clone().with("0.weight_scale", &good), "scale `0.weight_scale` would be ignored"),
        (file.with("0.scale_weight", &good), "scale `0.scale_weight` would be ignored"),
    ] {
        let message = load(file).to_string();
        assert!(
            message.contains("`1.weight` gives shape [6, 4]") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn a_remapping_must_match_and_keep_names_apart() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let data = values(0, &[2], DType::F32);
    File::default().with("a.weight", &data).with("b.weight", &data).write(&path);
    let remap = |from| Checkpoint::open(&path).unwrap().with_key_remapping(from, "c").unwrap_err();
    assert!(matches!(remap("^z"), Error::UnmatchedPattern { .. }));
    assert!(matches!(remap("("), Error::InvalidPattern { .. }));
    assert!(remap("^[ab]").to_string().ends_with("to `c.weight`"));
}

#[test]
fn weights_that_several_threads_read_arrive_whole() {
    const SHAPE: [usize; 2] = [1501, 1499];
    let (folder, stored) =
        (tempfile::tempdir().unwrap(), [0, 1].map(|it| values(it, &SHAPE, DType::F32)));
    File::default()
        .with("0", &stored[0])
        .with("1", &stored[1])
        .write(folder.path().join("model.safetensors"));
    let offload = offload(10 << 20);
    let model = offload.load(vec![blank(SHAPE), blank(SHAPE)], Checkpoint::open(&folder).unwrap());
    for (weight, stored) in model.as_ref().unwrap().iter().zip(&stored) {
        assert!((weight.val() * 1.0).into_data() == *stored);
    }
    let report = offload.report();
    assert_eq!([report.host_bytes, report.read_bytes], [report.model_bytes; 2]);
}
