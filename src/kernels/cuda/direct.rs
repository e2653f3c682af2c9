//! Passes tensors from one kernel to the next without telling Fusion of them.
//!
//! Fusion cannot join these kernels with anything, yet it spends tens of microseconds on each op,
//! which is longer than most of a token's kernels run. So they are launched by plain tasks on its
//! thread. Each task first drains its stream, which keeps every op in the order of the calls.

use std::sync::{Arc, OnceLock};

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, Shape, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::{CudaDevice, CudaRuntime};

use crate::device::cube::{BackendKind, FusionThread, custom_op, same};

type Kind = BackendKind<CudaRuntime>;
type Tensor = CubeTensor<CudaRuntime>;

/// A tensor that an earlier task on Fusion's thread has made, or will make.
#[derive(Clone, Debug)]
pub(crate) struct Direct(Arc<Promise>);

#[derive(Debug)]
struct Promise {
    shape: Shape,
    dtype: DType,
    device: CudaDevice,
    tensor: OnceLock<Tensor>,
}

impl Direct {
    /// Hands the tensor back unless `B` is CUDA under Fusion.
    pub fn of<B: Backend>(inner: FloatTensor<B>) -> Result<Self, FloatTensor<B>> {
        if !Kind::is_fused::<B>() {
            return Err(inner);
        }
        let device = B::float_device(&inner);
        let direct = Self::promised(inner.shape(), inner.dtype(), same(device.clone()));
        let promised = direct.clone();
        custom_op::<B, CudaRuntime>("export", &device, vec![inner], None, vec![], move |inputs| {
            inputs.into_iter().for_each(|tensor| promised.fulfil(tensor));
            Vec::new()
        });
        // A task on another stream would not drain this one.
        fusion_thread::<B>(&device).queue_drained(|| ());
        Ok(direct)
    }

    pub fn into_inner<B: Backend>(self) -> FloatTensor<B> {
        let (device, output) = (self.device::<B>(), vec![(self.shape(), self.dtype())]);
        let import = move |_| vec![self.tensor()];
        custom_op::<B, CudaRuntime>("import", &device, vec![], None, output, import).remove(0)
    }

    pub fn device<B: Backend>(&self) -> B::Device {
        same(self.0.device.clone())
    }

    /// `launch` must give tensors with the shapes and types of `outputs`.
    pub(super) fn run<B: Backend>(
        inputs: Vec<Self>,
        outputs: Vec<(Shape, DType)>,
        launch: impl FnOnce(Vec<Tensor>) -> Vec<Tensor> + Send + 'static,
    ) -> Vec<Self> {
        let promise = |(shape, dtype)| Self::promised(shape, dtype, inputs[0].0.device.clone());
        let outputs = Vec::from_iter(outputs.into_iter().map(promise));
        let promised = outputs.clone();
        fusion_thread::<B>(&inputs[0].device::<B>()).queue_drained(move || {
            let made = launch(inputs.iter().map(Self::tensor).collect());
            promised.iter().zip(made).for_each(|(promised, tensor)| promised.fulfil(tensor));
        });
        outputs
    }

    fn promised(shape: Shape, dtype: DType, device: CudaDevice) -> Self {
        Self(Arc::new(Promise { shape, dtype, device, tensor: OnceLock::new() }))
    }

    fn fulfil(&self, tensor: Tensor) {
        self.0.tensor.get_or_init(|| tensor);
    }

    fn tensor(&self) -> Tensor {
        self.0.tensor.get().expect("the op that makes an operand has failed").clone()
    }
}

impl TensorMetadata for Direct {
    fn dtype(&self) -> DType {
        self.0.dtype
    }

    fn shape(&self) -> Shape {
        self.0.shape.clone()
    }
}

fn fusion_thread<B: Backend>(device: &B::Device) -> FusionThread<CudaRuntime> {
    FusionThread::of::<B>(device).expect("only CUDA under Fusion has direct tensors")
}
