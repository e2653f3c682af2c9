//! `Cube` is fused or unfused as the program's features say, so both are served.

use std::fmt;
use std::marker::PhantomData;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, TensorMetadata};
use burn::tensor::{DType, Shape, StreamId};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::stream::Operation;
use burn_fusion::{ExecutionError, Fusion, FusionBackend, FusionRuntime, NoOp, get_client};
use burn_ir::{
    CustomOpIr, HandleContainer, InitOperationIr, OperationIr, OperationOutput, TensorId, TensorIr,
};

/// Launches the kernel that makes a tensor.
pub(crate) trait Launch: Send + Sync + 'static {
    fn output(&self) -> (CubeDevice, Shape, DType);

    fn launch(&self) -> CubeTensor;
}

pub(crate) trait Kind: Backend {
    fn wrap(tensor: CubeTensor) -> FloatTensor<Self>;

    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor;

    /// Fusion's name for a tensor, which differs in each other thread's clone of it.
    fn id(tensor: &FloatTensor<Self>) -> Option<TensorId>;

    /// Runs it after the calling thread's earlier ops, which have let go of their weights by then.
    fn queue(launch: impl Launch) -> FloatTensor<Self>;

    /// Runs `launch` as an op on `input`. It must give a tensor of this shape and the input's type.
    fn map(
        input: FloatTensor<Self>,
        shape: Shape,
        launch: impl Fn(CubeTensor) -> CubeTensor + Send + Sync + 'static,
    ) -> FloatTensor<Self>;

    /// Reading it or any result of it fails, under Fusion with this message.
    fn unreadable(
        device: &CubeDevice,
        shape: Shape,
        dtype: DType,
        message: String,
    ) -> FloatTensor<Self>;

    /// Runs `then` once all of the stream's ops have reached CubeCL. It must take no lock of ours.
    fn drained<T: Send + 'static>(
        device: &CubeDevice,
        stream: StreamId,
        then: impl FnOnce() -> T + Send + 'static,
    ) -> T;
}

impl Kind for CubeBackend {
    fn wrap(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn resolve(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn id(_: &CubeTensor) -> Option<TensorId> {
        None
    }

    fn queue(launch: impl Launch) -> CubeTensor {
        launch.launch()
    }

    fn map(input: CubeTensor, _: Shape, launch: impl Fn(CubeTensor) -> CubeTensor) -> CubeTensor {
        launch(input)
    }

    fn unreadable(device: &CubeDevice, shape: Shape, dtype: DType, _: String) -> CubeTensor {
        super::stub::foreign(device, shape, dtype)
    }

    fn drained<T>(_: &CubeDevice, stream: StreamId, then: impl FnOnce() -> T) -> T {
        stream.executes(then)
    }
}

impl<B> Kind for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    fn wrap(tensor: CubeTensor) -> FloatTensor<Self> {
        let (fusion, shape, dtype) =
            (get_client::<B>(&tensor.device), tensor.shape(), tensor.dtype);
        let id = fusion.register_tensor_handle(B::float_tensor_handle(tensor));
        let init = OperationIr::Init(InitOperationIr::create(shape, dtype, || id));
        fusion.register(StreamId::current(), init, NoOp::<B>::new()).output()
    }

    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn id(tensor: &FloatTensor<Self>) -> Option<TensorId> {
        Some(tensor.id)
    }

    fn queue(launch: impl Launch) -> FloatTensor<Self> {
        let (device, shape, dtype) = launch.output();
        register::<B>(&device, None, shape, dtype, Box::new(move |_| Ok(launch.launch())))
    }

    fn map(
        input: FloatTensor<Self>,
        shape: Shape,
        launch: impl Fn(CubeTensor) -> CubeTensor + Send + Sync + 'static,
    ) -> FloatTensor<Self> {
        let (device, dtype) = (input.client.device().clone(), input.dtype);
        let make = move |input: Option<_>| Ok(launch(input.expect("it was registered with one")));
        register::<B>(&device, Some(input.into_ir()), shape, dtype, Box::new(make))
    }

    fn unreadable(
        device: &CubeDevice,
        shape: Shape,
        dtype: DType,
        message: String,
    ) -> FloatTensor<Self> {
        let fail = move |_| Err(ExecutionError::WithContext { reason: message.clone() });
        register::<B>(device, None, shape, dtype, Box::new(fail))
    }

    fn drained<T: Send + 'static>(
        device: &CubeDevice,
        stream: StreamId,
        then: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        stream.executes(|| get_client::<B>(device).sync(move || stream.executes(then)))
    }
}

type Make = Box<dyn Fn(Option<CubeTensor>) -> Result<CubeTensor, ExecutionError> + Send + Sync>;

fn register<B>(
    device: &CubeDevice,
    input: Option<TensorIr>,
    shape: Shape,
    dtype: DType,
    make: Make,
) -> FloatTensor<Fusion<B>>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    let fusion = get_client::<B>(device);
    let output = TensorIr::uninit(fusion.create_empty_handle(), shape, dtype);
    let queued =
        Queued::<B> { make, input: input.clone(), output: output.id, backend: PhantomData };
    let custom =
        OperationIr::Custom(CustomOpIr::new("offloaded_weight", input.as_slice(), &[output]));
    fusion.register(StreamId::current(), custom, queued).output()
}

struct Queued<B> {
    make: Make,
    input: Option<TensorIr>,
    output: TensorId,
    backend: PhantomData<B>,
}

impl<B> fmt::Debug for Queued<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Queued").field(&self.output).finish()
    }
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime>
    for Queued<B>
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let input = self.input.as_ref().map(|it| handles.get_float_tensor::<B>(it));
        handles.register_float_tensor::<B>(&self.output, (self.make)(input)?);
        Ok(())
    }
}
