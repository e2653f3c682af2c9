//! Makes the operands that a row asks for, out of weights where the case says so.

use std::collections::HashMap;

use burn_backend::quantization::{QuantScheme, QuantValue};
use burn_backend::tensor::{BoolTensor, FloatTensor, IntTensor, QuantizedTensor};
use burn_backend::{
    Backend, BoolDType, QTensorPrimitive, Shape, Slice, TensorData, TensorPrimitive,
    get_device_settings, read_sync,
};

pub(super) const MATRIX: [usize; 2] = [8, 12];

/// No value is zero, and there are few enough for some to be equal.
#[derive(Clone, Copy)]
pub(super) enum Values {
    /// Between -4 and 4.
    Any,
    /// Between 1 and 2.
    AboveOne,
    /// Between -1 and 1.
    Unit,
}

#[derive(Clone)]
pub(super) struct Spec {
    shape: Vec<usize>,
    values: Values,
    is_quantized: bool,
}

impl Spec {
    pub fn make<B: Backend>(&self, seed: u64) -> TensorPrimitive<B> {
        let mut state = seed;
        let value = |_| {
            state = (state ^ state >> 29).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let unit = ((state >> 58) as f32 - 31.5) / 33.0;
            match self.values {
                Values::Any => 4.0 * unit,
                Values::AboveOne => 1.5 + unit / 2.0,
                Values::Unit => unit,
            }
        };
        let values = (0..self.shape.iter().product()).map(value).collect();
        self.upload(TensorData::new(values, self.shape.clone()))
    }

    fn upload<B: Backend>(&self, values: TensorData) -> TensorPrimitive<B> {
        let floats = B::float_from_data(values, &Default::default());
        match self.is_quantized {
            true => TensorPrimitive::QFloat(B::quantize_dynamic(floats, &scheme::<B>())),
            false => TensorPrimitive::Float(floats),
        }
    }
}

pub(super) fn scheme<B: Backend>() -> QuantScheme {
    QuantizedTensor::<B>::default_scheme().with_value(QuantValue::Q8S)
}

pub(super) fn bools<B: Backend>() -> BoolDType {
    get_device_settings::<B>(&Default::default()).bool_dtype
}

/// The lazy views between a weight and its operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Route {
    Direct,
    Transposed,
    Reshaped,
    /// The later half of the first axis, which a backend need not copy.
    Sliced,
    Expanded,
    FlippedThenTransposed,
}

impl Route {
    pub const ALL: [Self; 6] = {
        use Route::*;
        [Direct, Transposed, Reshaped, Sliced, Expanded, FlippedThenTransposed]
    };

    /// The other views of a quantized weight are ops like any other.
    pub fn suits(self, operand: &Spec) -> bool {
        !operand.is_quantized || matches!(self, Self::Direct | Self::Transposed | Self::Reshaped)
    }

    pub fn stored(self, operand: &Spec) -> Spec {
        let (mut shape, last) = (operand.shape.clone(), operand.shape.len() - 1);
        match self {
            Self::Direct => {}
            Self::Transposed | Self::FlippedThenTransposed => shape.swap(0, last),
            Self::Reshaped => shape = vec![1, shape[..last].iter().product(), shape[last]],
            Self::Sliced => shape[0] *= 2,
            Self::Expanded => shape[0] = 1,
        }
        Spec { shape, ..operand.clone() }
    }

    fn follow<B: Backend>(self, weight: TensorPrimitive<B>, shape: &[usize]) -> TensorPrimitive<B> {
        use TensorPrimitive::{Float, QFloat};
        let (whole, last) = (Shape::from(shape.to_vec()), shape.len() - 1);
        match (self, weight) {
            (Self::Direct, weight) => weight,
            (Self::Transposed, QFloat(it)) => QFloat(B::q_swap_dims(it, 0, last)),
            (_, QFloat(it)) => QFloat(B::q_reshape(it, whole)),
            (Self::Transposed, Float(it)) => Float(B::float_swap_dims(it, 0, last)),
            (Self::Reshaped, Float(it)) => Float(B::float_reshape(it, whole)),
            (Self::Sliced, Float(it)) => {
                let mut slices: Vec<_> = shape.iter().map(|&len| Slice::from(0..len)).collect();
                slices[0] = Slice::from(shape[0]..2 * shape[0]);
                Float(B::float_slice(it, &slices))
            }
            (Self::Expanded, Float(it)) => Float(B::float_expand(it, whole)),
            (Self::FlippedThenTransposed, Float(it)) => {
                Float(B::float_swap_dims(B::float_flip(it, &[0]), 0, last))
            }
        }
    }
}

#[derive(Default)]
pub(super) struct LeasedOperands<B: Backend> {
    /// The weights, by their place among the float and quantized operands.
    pub given: HashMap<usize, (TensorPrimitive<B>, Route)>,
    pub copies_views: bool,
    /// What has been asked for so far.
    pub specs: Vec<Spec>,
}

impl<B: Backend> LeasedOperands<B> {
    fn next(&mut self, shape: &[usize], values: Values, is_quantized: bool) -> TensorPrimitive<B> {
        let (place, spec) =
            (self.specs.len(), Spec { shape: shape.to_vec(), values, is_quantized });
        self.specs.push(spec.clone());
        match self.given.remove(&place) {
            Some((weight, route)) if self.copies_views => {
                let view = route.follow::<B>(TensorPrimitive::Float(weight.tensor()), shape);
                spec.upload(read_sync(B::float_into_data(view.tensor())).unwrap())
            }
            Some((weight, route)) => route.follow(weight, shape),
            None => spec.make(place as u64),
        }
    }

    pub fn float_of(&mut self, shape: &[usize], values: Values) -> FloatTensor<B> {
        self.next(shape, values, false).tensor()
    }

    pub fn float(&mut self, shape: &[usize]) -> FloatTensor<B> {
        self.float_of(shape, Values::Any)
    }

    pub fn matrix(&mut self) -> FloatTensor<B> {
        self.float(&MATRIX)
    }

    pub fn positive(&mut self) -> FloatTensor<B> {
        self.float_of(&MATRIX, Values::AboveOne)
    }

    /// An op along its first axis has nothing to do, and may hand it back.
    pub fn row(&mut self) -> FloatTensor<B> {
        self.float(&[1, MATRIX[1]])
    }

    pub fn quant_of(&mut self, shape: &[usize], values: Values) -> QuantizedTensor<B> {
        match self.next(shape, values, true) {
            TensorPrimitive::QFloat(quantized) => quantized,
            TensorPrimitive::Float(_) => unreachable!("a weight is made from its spec"),
        }
    }

    pub fn quant(&mut self) -> QuantizedTensor<B> {
        self.quant_of(&MATRIX, Values::Any)
    }

    pub fn positive_quant(&mut self) -> QuantizedTensor<B> {
        self.quant_of(&MATRIX, Values::AboveOne)
    }

    /// Each is less than `bound`, and the first `bound` of them are distinct.
    pub fn indices(&self, shape: &[usize], bound: usize) -> IntTensor<B> {
        let values = (0..shape.iter().product()).map(|it: usize| (bound - 1 - it % bound) as i32);
        self.ints(TensorData::new(values.collect(), shape.to_vec()))
    }

    pub fn ints(&self, data: impl Into<TensorData>) -> IntTensor<B> {
        B::int_from_data(data.into(), &Default::default())
    }

    /// It picks about one element in `one_in`, and none if that is 0.
    pub fn mask(&self, shape: &[usize], one_in: usize) -> BoolTensor<B> {
        let wanted = if one_in == 0 { -1 } else { 0 };
        B::int_equal_elem(self.indices(shape, one_in.max(1)), wanted.into(), bools::<B>())
    }
}
