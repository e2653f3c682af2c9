//! Convolutions: by this crate's kernel where it covers them, and otherwise by Burn's.

use burn_backend::ops::ConvOptions;
use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, DType, FloatDType, TensorMetadata};

use super::workarounds::dense;
use super::{Aliasing, LeasedOperands, OffloadTensor, Operand, with_kernel};
use crate::device::health::Health;
use crate::kernels::{self, describe};

/// Turns a table of signatures into methods that call [`burns`]. A row ends in the [`Sums`] that
/// CubeCL has for it.
macro_rules! convolutions {
    ($($name:ident($($float:ident: Float),* $(, @$bias:ident)?; $options:ty) $sums:ident;)*) => {$(
        fn $name(
            $($float: OffloadTensor<B>,)* $($bias: Option<OffloadTensor<B>>,)? options: $options,
        ) -> OffloadTensor<B> {
            let sums = conv::Sums::$sums.with_groups(options.groups);
            conv::burns([$($float),*], None$(.or($bias))?, sums, |[$($float),*], _bias| {
                B::$name($($float,)* $({ let $bias = _bias; $bias },)? options)
            })
        }
    )*};
}

/// The type in which CubeCL adds up a convolution of bf16 or f16 operands.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sums {
    /// Autotune can choose a kernel for tensor cores, which add in f32.
    WideIfTuned,
    /// The operands' own, which in bf16 is several percent off.
    Narrow,
}

impl Sums {
    /// No kernel for tensor cores takes groups.
    pub fn with_groups(self, groups: usize) -> Self {
        if groups == 1 { self } else { Self::Narrow }
    }
}

type Inner<B, const AXES: usize> =
    fn(FloatTensor<B>, FloatTensor<B>, Option<FloatTensor<B>>, ConvOptions<AXES>) -> FloatTensor<B>;

pub(super) fn conv<B: Backend, const AXES: usize>(
    [x, weight]: [OffloadTensor<B>; 2],
    bias: Option<OffloadTensor<B>>,
    options: ConvOptions<AXES>,
    inner: Inner<B, AXES>,
) -> OffloadTensor<B> {
    if let Some(kernel) = kernels::instead_of_burn::<B>(
        &x.device(),
        || describe::conv([&x, &weight], bias.as_ref(), &options),
        false,
    ) {
        return with_kernel(kernel, [x, weight].into_iter().chain(bias), None);
    }
    let sums = Sums::WideIfTuned.with_groups(options.groups);
    burns([x, weight], bias, sums, |[x, weight], bias| inner(x, weight, bias, options))
}

/// Runs one of Burn's convolutions, in f32 if its sums would otherwise be narrow.
pub(super) fn burns<B: Backend, const N: usize>(
    floats: [OffloadTensor<B>; N],
    bias: Option<OffloadTensor<B>>,
    sums: Sums,
    op: impl FnOnce([FloatTensor<B>; N], Option<FloatTensor<B>>) -> FloatTensor<B> + Send,
) -> OffloadTensor<B> {
    let dtype = floats[0].dtype();
    let widens = matches!(dtype, DType::BF16 | DType::F16)
        && (sums == Sums::Narrow || !has_autotune())
        && Health::of::<B>(&floats[0].device()).is_cubecl();
    let cast = |it, dtype| if widens { B::float_cast(it, dtype) } else { it };
    let is_bias_stored_so =
        bias.iter().any(|it| it.as_lazy().is_some_and(|it| it.views.is_empty()));
    let operands = floats.iter().chain(&bias).map(Operand::Float);
    OffloadTensor::from_inner(LeasedOperands::of(operands, Aliasing::Never).run(|operands| {
        let floats = floats.map(|it| cast(operands.take(it), FloatDType::F32));
        let bias = bias.map(|it| cast(operands.take(it), FloatDType::F32));
        cast(op(floats, if is_bias_stored_so { bias } else { bias.map(dense::<B>) }), dtype.into())
    }))
}

/// Any crate in the build can have switched it on.
fn has_autotune() -> bool {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    return !matches!(Default::default(), burn_cubecl::kernel::conv::ConvStrategy::Direct);
    #[cfg(not(any(feature = "cuda", feature = "wgpu")))]
    false
}
