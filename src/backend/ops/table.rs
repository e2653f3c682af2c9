//! The macros that turn tables of signatures into methods.
//!
//! A row of `forward!` is `name, ..: (argument: kind, ..) -> kind;`, and passes each of those ops on
//! to the inner backend. A kind is one of the names in [`kind`], or any other type, in brackets if
//! it is more than one word. A result may also be a pair of kinds, or one of Burn's structs as
//! `{Name: field: kind, ..}`. A table begins with the [`Aliasing`] of its rows; when in doubt an op
//! belongs under `Possible`. A `Dense` operand is one that CubeCL misreads if it is a view.
//!
//! [`Aliasing`]: crate::Aliasing

macro_rules! forward {
    ($aliasing:ident: $($($name:ident),+: $arguments:tt -> $output:tt;)*) => {
        $($(forward!(@one $aliasing $name $arguments $output);)+)*
    };
    (@one $aliasing:ident $name:ident ($($argument:ident: $kind:tt),*) $output:tt) => {
        fn $name($($argument: kind!($kind)),*) -> kind!($output) {
            let floats = std::iter::empty()$(.chain(operands_in!($argument: $kind)))*;
            let operands = $crate::backend::LeasedOperands::<B>::of(floats, $crate::Aliasing::$aliasing);
            // Some ops have no float operand, and so take none.
            wrap!(operands.run(|_operands| B::$name($(unwrap!(_operands, $argument: $kind)),*)) => $output)
        }
    };
}

/// For the ops that this crate has code for. A row ends in `= body;`.
macro_rules! implement {
    ($($name:ident: ($($argument:ident: $kind:tt),*) -> $output:tt = $body:expr;)*) => {$(
        fn $name($($argument: kind!($kind)),*) -> kind!($output) {
            $body
        }
    )*};
}

#[rustfmt::skip]
macro_rules! kind {
    (Float) => { $crate::OffloadTensor<B> };
    (Dense) => { $crate::OffloadTensor<B> };
    (DenseInt) => { B::IntTensorPrimitive };
    (Floats) => { Vec<$crate::OffloadTensor<B>> };
    (MaybeFloat) => { Option<$crate::OffloadTensor<B>> };
    (Quant) => { $crate::OffloadQuantizedTensor<B> };
    (Int) => { B::IntTensorPrimitive };
    (Bool) => { B::BoolTensorPrimitive };
    (Device) => { &B::Device };
    (($first:tt, $second:tt)) => { (kind!($first), kind!($second)) };
    ({$name:ident: $($fields:tt)*}) => { $name<Self> };
    ([$other:ty]) => { $other };
    ($other:ident) => { $other };
}

#[rustfmt::skip]
macro_rules! operands_in {
    ($value:ident: Float) => { Some($crate::backend::Operand::Float(&$value)) };
    ($value:ident: Dense) => { operands_in!($value: Float) };
    ($value:ident: Floats) => { $value.iter().map($crate::backend::Operand::Float) };
    ($value:ident: MaybeFloat) => { $value.iter().map($crate::backend::Operand::Float) };
    ($value:ident: Quant) => { Some($crate::backend::Operand::Quantized(&$value)) };
    ($value:ident: $other:tt) => { None };
}

#[rustfmt::skip]
macro_rules! unwrap {
    ($operands:ident, $value:ident: Float) => { $operands.take($value) };
    ($operands:ident, $value:ident: Dense) => { $crate::backend::workarounds::dense::<B>($operands.take($value)) };
    ($operands:ident, $value:ident: DenseInt) => { $crate::backend::workarounds::dense_int::<B>($value) };
    ($operands:ident, $value:ident: Device) => { $crate::device::health::watch::<B>($value) };
    ($operands:ident, $value:ident: Floats) => { $value.into_iter().map(|it| $operands.take(it)).collect() };
    ($operands:ident, $value:ident: MaybeFloat) => { $value.map(|it| $operands.take(it)) };
    ($operands:ident, $value:ident: Quant) => { $operands.take_quantized($value) };
    ($operands:ident, $value:ident: $other:tt) => { $value };
}

#[rustfmt::skip]
macro_rules! wrap {
    ($value:expr => Float) => { $crate::OffloadTensor::from_inner($value) };
    ($value:expr => MaybeFloat) => { $value.map($crate::OffloadTensor::from_inner) };
    ($value:expr => Quant) => { $crate::OffloadQuantizedTensor::from_inner($value) };
    ($value:expr => ($first:tt, $second:tt)) => {{
        let (first, second) = $value;
        (wrap!(first => $first), wrap!(second => $second))
    }};
    ($value:expr => {$name:ident: $($field:ident: $kind:tt),*}) => {{
        let $name { $($field),* } = $value;
        $name { $($field: wrap!($field => $kind)),* }
    }};
    ($value:expr => $other:tt) => { $value };
}
