//! What one of an adapter's layers adds to a parameter.

use std::sync::Arc;

use burn::module::Param;
use burn::tensor::Tensor;
use burn_offload_core::model::Strength;

pub(crate) struct Term {
    /// `down` and `up`, or only a difference from the whole parameter. They are as the file has them.
    pub factors: Vec<Param<Tensor<2>>>,
    /// Whether the parameter is `[inputs, outputs]`, and so the transpose of their product.
    pub has_inputs_first: bool,
    pub scale: f64,
    pub strength: Arc<Strength>,
}

/// A matrix, as the product of one factor or two, times `scale`.
pub(crate) struct Change {
    pub factors: Vec<Tensor<2>>,
    pub scale: f64,
}

impl Change {
    /// Those of the terms that have an effect now, in the parameter's own orientation.
    pub fn all_of(terms: &[Arc<Term>]) -> impl Iterator<Item = Self> {
        terms.iter().filter_map(|term| {
            let scale = Some(term.scale * term.strength.get()).filter(|&it| it != 0.0)?;
            let change =
                Self { factors: term.factors.iter().rev().map(Param::val).collect(), scale };
            Some(if term.has_inputs_first { change.transposed() } else { change })
        })
    }

    pub fn transposed(self) -> Self {
        Self { factors: self.factors.into_iter().rev().map(Tensor::transpose).collect(), ..self }
    }

    /// `base` with this change merged in.
    pub fn add_to<const D: usize>(self, base: Tensor<D>) -> Tensor<D> {
        let product = self.factors.into_iter().reduce(Tensor::matmul).expect("there is a factor");
        let shape = base.dims();
        base + product.reshape(shape) * self.scale
    }
}
