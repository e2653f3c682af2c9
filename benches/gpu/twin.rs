//! Gives a model on the plain backend the weights of an offloaded one, at the link's speed.

use std::collections::VecDeque;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::prelude::*;
use burn::tensor::TensorPrimitive;
use burn::tensor::ops::FloatTensor;
use burn_offload::{Aliasing, OffloadBackend};

pub fn plain_twin<B: Backend, M: Module<B>>(
    source: &impl Module<OffloadBackend<B>>,
    blank: M,
) -> M {
    let mut weights = Weights(VecDeque::new());
    source.visit(&mut weights);
    blank.map(&mut weights)
}

struct Weights<B: Backend>(VecDeque<FloatTensor<B>>);

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Weights<B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        let saved = param.transform_for_save().val().into_primitive().tensor();
        self.0.push_back(OffloadBackend::with_inner([saved], Aliasing::Possible, |[copy]| copy));
    }
}

impl<B: Backend> ModuleMapper<B> for Weights<B> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let (weight, id) = (self.0.pop_front().expect("the models are alike"), param.id);
        param.transform_for_load(Tensor::from_primitive(TensorPrimitive::Float(weight)), id)
    }
}
