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

pub(crate) type Outputs = Vec<(Shape, DType)>;

/// Launches the kernels of an op.
pub(crate) trait Custom:
    Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static
{
}

impl<F: Fn(Vec<CubeTensor>) -> Vec<CubeTensor> + Send + Sync + 'static> Custom for F {}

pub(crate) trait Kind: Backend {
    fn wrap(tensor: CubeTensor) -> FloatTensor<Self>;

    fn resolve(tensor: FloatTensor<Self>) -> CubeTensor;

    /// Fusion's name for a tensor, which differs in each other thread's clone of it.
    fn id(tensor: &FloatTensor<Self>) -> Option<TensorId>;

    /// Runs it after the calling thread's earlier ops, which have let go of their weights by then.
    fn queue(launch: impl Launch) -> FloatTensor<Self>;

    /// Runs `launch` as an op on `inputs`. It must give tensors with the shapes and types of `outputs`.
    fn custom_op(
        inputs: Vec<FloatTensor<Self>>,
        outputs: Outputs,
        launch: impl Custom,
    ) -> Vec<FloatTensor<Self>>;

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

    fn custom_op(inputs: Vec<CubeTensor>, _: Outputs, launch: impl Custom) -> Vec<CubeTensor> {
        launch(inputs)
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
        let make = Box::new(move |_| Ok(vec![launch.launch()]));
        register::<B>(&device, Vec::new(), vec![(shape, dtype)], make).output()
    }

    fn custom_op(
        inputs: Vec<FloatTensor<Self>>,
        outputs: Outputs,
        launch: impl Custom,
    ) -> Vec<FloatTensor<Self>> {
        let device = inputs[0].client.device().clone();
        let inputs = inputs.into_iter().map(|it| it.into_ir()).collect();
        register::<B>(&device, inputs, outputs, Box::new(move |inputs| Ok(launch(inputs))))
    }

    fn unreadable(
        device: &CubeDevice,
        shape: Shape,
        dtype: DType,
        message: String,
    ) -> FloatTensor<Self> {
        let fail = move |_| Err(ExecutionError::WithContext { reason: message.clone() });
        register::<B>(device, Vec::new(), vec![(shape, dtype)], Box::new(fail)).output()
    }

    fn drained<T: Send + 'static>(
        device: &CubeDevice,
        stream: StreamId,
        then: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        stream.executes(|| get_client::<B>(device).sync(move || stream.executes(then)))
    }
}

type Make = Box<dyn Fn(Vec<CubeTensor>) -> Result<Vec<CubeTensor>, ExecutionError> + Send + Sync>;

fn register<B>(
    device: &CubeDevice,
    inputs: Vec<TensorIr>,
    outputs: Outputs,
    make: Make,
) -> Vec<FloatTensor<Fusion<B>>>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    let fusion = get_client::<B>(device);
    let output = |(shape, dtype)| TensorIr::uninit(fusion.create_empty_handle(), shape, dtype);
    let outputs = Vec::from_iter(outputs.into_iter().map(output));
    let op = CustomOpIr::new("burn_offload", &inputs, &outputs);
    let queued = Queued::<B> { make, op: op.clone(), backend: PhantomData };
    fusion.register(StreamId::current(), OperationIr::Custom(op), queued)
}

struct Queued<B> {
    make: Make,
    op: CustomOpIr,
    backend: PhantomData<B>,
}

impl<B> fmt::Debug for Queued<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.op.fmt(f)
    }
}

impl<B: FusionBackend<FloatTensorPrimitive = CubeTensor>> Operation<B::FusionRuntime>
    for Queued<B>
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let inputs = self.op.inputs.iter().map(|it| handles.get_float_tensor::<B>(it)).collect();
        for (output, tensor) in self.op.outputs.iter().zip((self.make)(inputs)?) {
            handles.register_float_tensor::<B>(&output.id, tensor);
        }
        Ok(())
    }
}
