//! Points a model's parameters at the tensors of a [`Checkpoint`].

use std::sync::Arc;

use burn::module::{Module, Param};
use burn::tensor::{Bool, Int, Tensor};
use burn_offload_core::model::{Filled, Matcher, Position};
use burn_offload_core::storage::Element;
use burn_offload_core::tensor::{Axes, DType};

use super::values::{Value, Values};
use super::walk::{Change, Float, identity, walk};
use crate::convert::into_data;
use crate::deferred::View;
use crate::{Checkpoint, Error, Loader};

pub(super) fn attach<M: Module>(
    loader: &Loader,
    checkpoint: &Checkpoint,
    model: M,
    values: &mut Values,
) -> Result<(M, Filled), Error> {
    let matcher = Matcher::new(checkpoint, loader.settings()?.allow_unused)?;
    let mut attacher = Attacher { loader, matcher, values };
    Ok((walk(model, &mut attacher), attacher.matcher.finish()?))
}

struct Attacher<'a> {
    loader: &'a Loader,
    matcher: Matcher<'a>,
    values: &'a mut Values,
}

impl Attacher<'_> {
    fn attach<const D: usize>(&mut self, at: &Position, param: &Float<D>) -> Option<Float<D>> {
        let found @ (keyed, element, _) = self.matcher.find_float(at, D)?;
        if matches!(element, Element::Plain(DType::QFloat(_))) {
            self.matcher.note(keyed, "was quantized by Burn 0.21, whose layout this version lacks");
            return None;
        }
        if found.2.num_elements() == 0 {
            return self
                .matcher
                .fits(keyed, &found.2, &param.lazy_shape())
                .then(|| param.clone().map(|it| it));
        }
        let (float, host) = (self.loader.walker.float_dtype(), self.loader.walker.0.runtime.host());
        let host = Arc::new(self.matcher.weight(
            found,
            float,
            self.loader.walker.0.runtime.capabilities().padding,
            host,
        )?);
        let (path, (id, mapper)) = (at.path(), identity(param.clone()));
        let stored = Value { host: host.clone(), axes: Axes::default() }.deferred::<D>(&path);

        let mut given = stored.clone();
        let mut loaded = mapper.on_load(given.clone());
        // A `Linear` with the column layout transposes for itself.
        if self.matcher.is_pytorch_matrix(at, D)
            && View::between(&stored, &loaded) == Some(Axes::default())
        {
            given = given.transpose();
            loaded = mapper.on_load(given.clone());
        }
        // Until it is initialised, a parameter tells the shape that it would be saved in.
        let shape = if param.is_initialized() { loaded.shape() } else { given.shape() };
        self.matcher.fits(keyed, &shape, &param.lazy_shape()).then_some(())?;

        let device = param.lazy_device();
        let parked = match View::between(&stored, &loaded) {
            Some(axes) if self.values.is_movable(&path) => Ok(self
                .values
                .insert(&path, Value { host, axes })
                .parked((id, mapper), device, false)),
            Some(axes) => Value { host, axes }
                .upload(&device)
                .map(|it| Param::from_mapped_value(id, it, mapper)),
            // Its own mapper has computed something, which is moved to the host like any other
            // tensor.
            None => Ok(Param::from_mapped_value(id, loaded.to_device(&device), mapper)),
        };
        parked.map_err(|error| self.matcher.note(keyed, &error.to_string())).ok()
    }
}

impl Change for Attacher<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        self.attach(at, &param).unwrap_or(param)
    }

    fn int<const D: usize>(
        &mut self,
        at: &Position,
        param: Param<Tensor<D, Int>>,
    ) -> Param<Tensor<D, Int>> {
        let suits = |dtype: DType| dtype.is_int() || dtype.is_uint();
        let Some(found) = self.matcher.values(at, &param.lazy_shape(), suits) else { return param };
        let (tensor, id) = (Tensor::from_data(into_data(found), &param.lazy_device()), param.id);
        param.transform_for_load(tensor, id)
    }

    fn bool<const D: usize>(
        &mut self,
        at: &Position,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let suits = |dtype: DType| dtype.is_bool() || dtype.is_uint();
        let Some(found) = self.matcher.values(at, &param.lazy_shape(), suits) else { return param };
        let (data, id) = (into_data(found).convert::<bool>(), param.id);
        let tensor = Tensor::from_data(data, &param.lazy_device());
        param.transform_for_load(tensor, id)
    }
}
