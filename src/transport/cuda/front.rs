//! Burn's two CUDA backends, fused and unfused, told apart by their tensor type. That type is the
//! same for every element type.

use std::any::{Any, TypeId};

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, StreamId, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::client::GlobalFusionClient;
use burn_fusion::stream::OperationStreams;
use burn_fusion::{FusionTensor, NoOp};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};
use cubecl::cuda::{CudaDevice, CudaRuntime};

type Fused = FusionCubeRuntime<CudaRuntime>;
/// Only names the runtime for `NoOp`, so its element types do not matter.
type AnyCube = CubeBackend<CudaRuntime, f32, i32, u8>;

#[derive(Clone)]
pub(super) enum Front {
    Unfused,
    Fused(GlobalFusionClient<Fused>),
}

impl Front {
    pub fn serves<B: Backend>() -> bool {
        is::<B, CubeTensor<CudaRuntime>>() || is::<B, FusionTensor<Fused>>()
    }

    pub fn of<B: Backend>(device: &CudaDevice) -> Self {
        match is::<B, FusionTensor<Fused>>() {
            true => Self::Fused(GlobalFusionClient::load(device)),
            false => Self::Unfused,
        }
    }

    /// Turns a CubeCL tensor into `B`'s.
    pub fn adopt<B: Backend>(&self, tensor: CubeTensor<CudaRuntime>) -> FloatTensor<B> {
        let adopted: Box<dyn Any> = match self {
            Self::Unfused => Box::new(tensor),
            Self::Fused(fusion) => Box::new(introduce(fusion, tensor)),
        };
        *adopted.downcast().expect("the front was chosen by this tensor type")
    }

    /// Runs `then` once all of the stream's ops have reached CubeCL. Under Fusion it runs on the
    /// server's thread, so it must take no lock of ours.
    pub fn drained<T: Send + 'static>(
        &self,
        stream: StreamId,
        then: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        stream.executes(|| match self {
            Self::Unfused => then(),
            Self::Fused(fusion) => fusion.sync(move || stream.executes(then)),
        })
    }
}

fn is<B: Backend, T: 'static>() -> bool {
    TypeId::of::<FloatTensor<B>>() == TypeId::of::<T>()
}

fn introduce(
    fusion: &GlobalFusionClient<Fused>,
    tensor: CubeTensor<CudaRuntime>,
) -> FusionTensor<Fused> {
    let (shape, dtype) = (tensor.shape(), tensor.dtype);
    let id = fusion.register_tensor_handle(tensor.into());
    let init = OperationIr::Init(InitOperationIr::create(shape, dtype, || id));
    fusion.register(OperationStreams::default(), init, NoOp::<AnyCube>::new()).output()
}
