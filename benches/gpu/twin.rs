//! Gives a resident model the weights of an offloaded one, at the link's speed. It stays on
//! `OffloadBackend`, so that both run the same kernels.

use std::collections::VecDeque;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn_offload::{Aliasing, OffloadBackend, OffloadTensor};

pub fn resident_twin<B: Backend, M: Module<OffloadBackend<B>>>(source: &M, blank: M) -> M {
    let mut weights = Weights(VecDeque::new());
    source.visit(&mut weights);
    blank.map(&mut weights)
}

type Weight<B, const D: usize> = Param<Tensor<OffloadBackend<B>, D>>;

struct Weights<B: Backend>(VecDeque<OffloadTensor<B>>);

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Weights<B> {
    fn visit_float<const D: usize>(&mut self, param: &Weight<B, D>) {
        let saved = param.transform_for_save().val().into_primitive().tensor();
        let copy = OffloadBackend::with_inner([saved], Aliasing::Possible, |[copy]| copy);
        self.0.push_back(OffloadTensor::from_inner(copy));
    }
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Weights<B> {
    fn map_float<const D: usize>(&mut self, param: Weight<B, D>) -> Weight<B, D> {
        let (weight, id) = (self.0.pop_front().expect("the models are alike"), param.id);
        param.transform_for_load(Tensor::from_primitive(TensorPrimitive::Float(weight)), id)
    }
}
