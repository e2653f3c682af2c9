//! A row of the table: a way to call one op.

use burn_backend::tensor::{BoolTensor, FloatTensor, IntTensor, QuantizedTensor};
use burn_backend::{Backend, FloatDType, TensorData, TensorPrimitive, read_sync};

use super::operand::LeasedOperands;

pub(super) struct Row<B: Backend> {
    pub name: &'static str,
    pub run: fn(&mut LeasedOperands<B>) -> Output<B>,
}

/// Each line has the ops, their arguments, and what turns a result into an [`Output`].
macro_rules! rows {
    ($it:ident: $([$($name:ident)*] $arguments:tt => $wrap:expr;)*) => {
        pub(super) fn rows<B: burn_backend::Backend>() -> Vec<super::row::Row<B>> {
            vec![$($(super::row::Row {
                name: stringify!($name),
                run: |$it| super::row::then(B::$name $arguments, $wrap),
            },)*)*]
        }
    };
}

/// Tells a closure the type of its argument.
pub(super) fn then<T, B: Backend>(result: T, wrap: impl FnOnce(T) -> Output<B>) -> Output<B> {
    wrap(result)
}

pub(super) enum Output<B: Backend> {
    Float(FloatTensor<B>),
    Int(IntTensor<B>),
    Bool(BoolTensor<B>),
    Quant(QuantizedTensor<B>),
    Data(TensorData),
    Many(Vec<Self>),
}

impl<B: Backend> Output<B> {
    pub fn either(tensor: TensorPrimitive<B>) -> Self {
        match tensor {
            TensorPrimitive::Float(it) => Self::Float(it),
            TensorPrimitive::QFloat(it) => Self::Quant(it),
        }
    }

    pub fn fact(holds: bool) -> Self {
        Self::Data(TensorData::from([u8::from(holds)]))
    }

    pub fn read(self) -> Vec<TensorData> {
        let data = match self {
            Self::Float(it) => read_sync(B::float_into_data(it)),
            Self::Int(it) => read_sync(B::int_into_data(it)),
            Self::Bool(it) => read_sync(B::bool_into_data(it)),
            Self::Quant(it) => read_sync(B::float_into_data(B::dequantize(it, FloatDType::F32))),
            Self::Data(it) => Ok(it),
            Self::Many(all) => return all.into_iter().flat_map(Self::read).collect(),
        };
        vec![data.unwrap()]
    }
}
