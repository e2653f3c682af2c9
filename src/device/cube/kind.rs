//! A CubeCL runtime's two backends, fused and unfused, told apart by their tensor type. That type
//! is the same for every element type.

use std::any::{Any, TypeId};
use std::fmt;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, TensorMetadata, TensorPrimitive};
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeRuntime};
use burn_fusion::client::GlobalFusionClient;
use burn_fusion::stream::{Operation, OperationStreams};
use burn_fusion::{FusionHandle, FusionTensor, NoOp};
use burn_ir::{
    CustomOpIr, HandleContainer, InitOperationIr, OperationIr, OperationOutput, TensorId, TensorIr,
};
use cubecl::server::Handle;

use crate::kernels::expansion::Expansion;

type Fused<R> = FusionCubeRuntime<R>;
/// Only names the runtime for `NoOp`, so its element types do not matter.
type AnyCube<R> = CubeBackend<R, f32, i32, u8>;

#[derive(Clone)]
pub(crate) enum BackendKind<R: CubeRuntime> {
    Unfused,
    Fused(GlobalFusionClient<Fused<R>>),
}

impl<R: CubeRuntime> BackendKind<R> {
    /// The device, if `B` is one of the two.
    pub fn device_of<B: Backend>(device: &B::Device) -> Option<&R::Device> {
        let serves = is::<B, CubeTensor<R>>() || is::<B, FusionTensor<Fused<R>>>();
        (device as &dyn Any).downcast_ref().filter(|_| serves)
    }

    pub fn is_fused<B: Backend>() -> bool {
        is::<B, FusionTensor<Fused<R>>>()
    }

    pub fn of<B: Backend>(device: &R::Device) -> Self {
        match Self::is_fused::<B>() {
            true => Self::Fused(GlobalFusionClient::load(device)),
            false => Self::Unfused,
        }
    }

    /// Turns a CubeCL tensor into `B`'s.
    pub fn wrap<B: Backend>(&self, tensor: CubeTensor<R>) -> TensorPrimitive<B> {
        let (shape, dtype) = (tensor.shape(), tensor.dtype);
        let Self::Fused(fusion) = self else { return primitive(tensor, dtype) };
        let id = fusion.register_tensor_handle(tensor.into());
        let init = OperationIr::Init(InitOperationIr::create(shape, dtype, || id));
        let wrapped = fusion.register(OperationStreams::default(), init, NoOp::<AnyCube<R>>::new());
        primitive::<B, FusionTensor<_>>(wrapped.output(), dtype)
    }

    /// Under Fusion this joins the queue, so that the ops before it have let go of their
    /// expansions by the time it takes memory.
    pub(in crate::device) fn expand<B: Backend>(
        &self,
        expansion: Expansion<R>,
    ) -> TensorPrimitive<B> {
        let dtype = expansion.dtype();
        let Self::Fused(fusion) = self else { return primitive(expansion.launch(), dtype) };
        let output = TensorIr::uninit(fusion.create_empty_handle(), expansion.shape(), dtype);
        let operation = Box::new(Queued { expansion, output: output.id });
        let custom = OperationIr::Custom(CustomOpIr::new("expand_weight", &[], &[output]));
        let expanded = fusion.register(OperationStreams::default(), custom, operation);
        primitive::<B, FusionTensor<_>>(expanded.output(), dtype)
    }

    /// Queues an op that drops each tensor of Fusion's whose memory `is_lost`.
    pub fn forget_tensors(&self, is_lost: impl Fn(&Handle) -> bool + Send + Sync + 'static) {
        let Self::Fused(fusion) = self else { return };
        let custom = OperationIr::Custom(CustomOpIr::new("forget_tensors", &[], &[]));
        fusion.register(OperationStreams::default(), custom, Forget(Box::new(is_lost)));
    }

    /// Runs `then` once all of the stream's ops have reached CubeCL. Under Fusion it runs on the
    /// server's thread, so it must take no lock of ours.
    pub fn drained<T: Send + 'static>(
        &self,
        stream: burn_backend::StreamId,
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

fn primitive<B: Backend, T: 'static>(tensor: T, dtype: DType) -> TensorPrimitive<B> {
    const CHOSEN: &str = "the kind was chosen by this tensor type";
    let tensor: Box<dyn Any> = Box::new(tensor);
    match dtype {
        DType::QFloat(_) => TensorPrimitive::QFloat(*tensor.downcast().expect(CHOSEN)),
        _ => TensorPrimitive::Float(*tensor.downcast().expect(CHOSEN)),
    }
}

#[derive(Debug)]
struct Queued<R: CubeRuntime> {
    expansion: Expansion<R>,
    output: TensorId,
}

impl<R: CubeRuntime> Operation<Fused<R>> for Box<Queued<R>> {
    fn execute(&self, handles: &mut HandleContainer<FusionHandle<Fused<R>>>) {
        handles.register_handle(self.output, self.expansion.launch().into());
    }
}

struct Forget(Box<dyn Fn(&Handle) -> bool + Send + Sync>);

impl fmt::Debug for Forget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Forget")
    }
}

impl<R: CubeRuntime> Operation<Fused<R>> for Forget {
    fn execute(&self, handles: &mut HandleContainer<FusionHandle<Fused<R>>>) {
        for id in handles.handle_ids().copied().collect::<Vec<_>>() {
            if handles.get_handle_ref(&id).is_some_and(|tensor| (self.0)(&tensor.handle)) {
                handles.remove_handle(id);
            }
        }
    }
}
