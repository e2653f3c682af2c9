//! Runs a function of CubeCL tensors as an op of a fused or an unfused backend.

use std::any::Any;
use std::fmt;

use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, DType, Shape};
use burn_cubecl::CubeRuntime;
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::client::GlobalFusionClient;
use burn_fusion::stream::{Operation, OperationStreams};
use burn_fusion::{FusionHandle, FusionTensor};
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorId, TensorIr};

use super::BackendKind;

type Fused<R> = FusionCubeRuntime<R>;
type Launch<R> = Box<dyn Fn(Vec<CubeTensor<R>>) -> Vec<CubeTensor<R>> + Send + Sync>;

/// `launch` gets the floats and then the mask, and must give tensors with the shapes and types of
/// `outputs`. `B` must be one of `R`'s two backends.
pub(crate) fn custom_op<B: Backend, R: CubeRuntime>(
    name: &'static str,
    device: &B::Device,
    floats: Vec<FloatTensor<B>>,
    mask: Option<BoolTensor<B>>,
    outputs: Vec<(Shape, DType)>,
    launch: impl Fn(Vec<CubeTensor<R>>) -> Vec<CubeTensor<R>> + Send + Sync + 'static,
) -> Vec<FloatTensor<B>> {
    if !BackendKind::<R>::is_fused::<B>() {
        let mut inputs: Vec<CubeTensor<R>> = same(floats);
        inputs.extend(same::<_, Option<CubeTensor<R>>>(mask));
        return same(launch(inputs));
    }
    let mut inputs: Vec<FusionTensor<Fused<R>>> = same(floats);
    inputs.extend(same::<_, Option<FusionTensor<Fused<R>>>>(mask));
    let client = || GlobalFusionClient::load(&same(device.clone()));
    let client = inputs.first().map_or_else(client, |input| input.client.clone());
    same(queue(name, client, inputs, outputs, Box::new(launch)))
}

fn queue<R: CubeRuntime>(
    name: &'static str,
    client: GlobalFusionClient<Fused<R>>,
    inputs: Vec<FusionTensor<Fused<R>>>,
    outputs: Vec<(Shape, DType)>,
    launch: Launch<R>,
) -> Vec<FusionTensor<Fused<R>>> {
    let streams = OperationStreams::with_inputs(&inputs);
    let inputs: Vec<_> = inputs.into_iter().map(FusionTensor::into_ir).collect();
    let uninit = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
    let outputs: Vec<_> = outputs.into_iter().map(uninit).collect();
    let described = OperationIr::Custom(CustomOpIr::new(name, &inputs, &outputs));
    let outputs = outputs.iter().map(|output| output.id).collect();
    client.register(streams, described, Queued { name, inputs, outputs, launch })
}

struct Queued<R: CubeRuntime> {
    name: &'static str,
    inputs: Vec<TensorIr>,
    outputs: Vec<TensorId>,
    launch: Launch<R>,
}

impl<R: CubeRuntime> Operation<Fused<R>> for Queued<R> {
    fn execute(&self, handles: &mut HandleContainer<FusionHandle<Fused<R>>>) {
        let tensor = |input: &TensorIr| {
            let handle = handles.get_handle(&input.id, &input.status);
            let metadata = burn_std::Metadata::new(input.shape.clone(), handle.strides);
            CubeTensor::new(handle.client, handle.handle, metadata, handle.device, handle.dtype)
        };
        let outputs = (self.launch)(self.inputs.iter().map(tensor).collect());
        for (&id, output) in self.outputs.iter().zip(outputs) {
            handles.register_handle(id, output.into());
        }
    }
}

impl<R: CubeRuntime> fmt::Debug for Queued<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Gives a value the other name of its type.
pub(crate) fn same<T: 'static, U: 'static>(value: T) -> U {
    let mut slot = Some(value);
    let renamed = (&mut slot as &mut dyn Any).downcast_mut::<Option<U>>().and_then(Option::take);
    renamed.expect("the backend was recognised by its tensor type")
}
