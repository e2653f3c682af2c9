//! Where a matrix's values lie in a weight as it is stored.

use std::ops::Range;

use burn_offload_core::storage::Form;
use burn_offload_core::storage::codec::{Cast, Codec};
use burn_offload_core::tensor::{DType, Strided};

/// A matrix of `[inputs, outputs]` among the elements of a stored weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightLayout {
    /// The type that the values stand for, in which a dense weight is also stored.
    pub dtype: DType,
    pub codec: Option<Codec>,
    pub shape: [usize; 2],
    /// The index of its first element. This and the strides count elements, however they are packed.
    pub first: usize,
    pub strides: [usize; 2],
}

impl WeightLayout {
    /// That of a view which is one matrix of `form`, if kernels can read it.
    pub fn of(form: &Form, view: &Strided) -> Option<Self> {
        let shape = *view.shape().last_chunk()?;
        let (first, strides) = view.reshaped(&shape)?.forwards()?;
        let (dtype, codec) = (form.layout.dtype, form.codec());
        let layout = Self { dtype, codec, shape, first, strides: strides.try_into().ok()? };
        (view.shape().num_elements() == shape[0] * shape[1] && layout.is_readable())
            .then_some(layout)
    }

    /// Whether the kernels can read it where it lies: it has rows of adjacent values, which split no
    /// block and are not rotated.
    pub fn is_readable(&self) -> bool {
        let granule = self.codec.map_or(1, Codec::granule);
        self.strides.contains(&1)
            && !matches!(self.codec, Some(Codec::Cast(Cast { rotation: Some(_), .. })))
            && [self.first, self.pitch(), self.width()].iter().all(|it| it.is_multiple_of(granule))
    }

    /// The same for a range of the outputs.
    pub fn narrowed(self, outputs: Range<usize>) -> Self {
        let first = self.first + outputs.start * self.strides[1];
        Self { first, shape: [self.shape[0], outputs.len()], ..self }
    }

    /// The same for the even or the odd outputs.
    pub fn alternating(self, first_output: usize) -> Self {
        let ([inputs, outputs], [along, across]) = (self.shape, self.strides);
        let first = self.first + first_output * across;
        Self { first, shape: [inputs, outputs / 2], strides: [along, 2 * across], ..self }
    }

    /// Whether a stored row has the weights of one output, as in PyTorch's files and in GGUF.
    pub fn runs_along_inputs(&self) -> bool {
        self.strides[0] == 1
    }

    /// The values in a stored row.
    pub fn width(&self) -> usize {
        self.shape[usize::from(!self.runs_along_inputs())]
    }

    /// The elements from one stored row to the next.
    pub fn pitch(&self) -> usize {
        self.strides[usize::from(self.runs_along_inputs())]
    }
}
