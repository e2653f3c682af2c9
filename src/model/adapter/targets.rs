//! Shows the core a model's weights, so that it can match an adapter's layers to them.

use burn::module::Module;
use burn_backend::{Backend, TensorData, TensorMetadata};
use burn_offload_core::model::{Adaptable, AdaptedWeight, Candidates};
use burn_offload_core::tensor::{DType, Shape};
use burn_tensor::Tensor;

use crate::convert::ToCore;
use crate::model::walk::{Primitive, Visited, visit_weights};
use crate::{Adapter, Error, OffloadBackend};

pub(super) fn find<'a, B: Backend>(
    model: &impl Module<OffloadBackend<B>>,
    adapter: &'a Adapter,
) -> Result<Vec<AdaptedWeight<'a>>, Error> {
    let mut candidates = Candidates::default();
    visit_weights(model, |position, Visited { value, .. }| candidates.add(position, Base(value)));
    candidates.find(adapter)
}

#[derive(Clone)]
struct Base<B: Backend>(Primitive<B>);

impl<B: Backend> Adaptable for Base<B> {
    fn shape(&self) -> Shape {
        self.0.shape().to_core()
    }

    fn dtype(&self) -> DType {
        self.0.dtype().to_core()
    }

    fn has_values(&self, is_transposed: bool, values: Vec<f32>) -> Result<bool, String> {
        let own = Tensor::<_, 2>::from_primitive(self.0.clone());
        let own = if is_transposed { own.transpose() } else { own };
        let (own, len) = (own.try_into_data().map_err(|error| error.to_string())?, values.len());
        Ok(TensorData::new(values, [len]).convert_dtype(own.dtype).as_bytes() == own.as_bytes())
    }
}
