//! The rows for quantized ops.

use burn_backend::TensorPrimitive::{self, QFloat};
use burn_backend::quantization::QuantizationParametersPrimitive;
use burn_backend::tensor::QuantizedTensor;
use burn_backend::{Backend, FloatDType, IntDType::I32, Scalar, Slice, read_sync};

use super::operand::Values::{AboveOne, Any};
use super::operand::{MATRIX, bools, scheme};
use super::row::Output::{self, Bool, Float, Int, Many, Quant};

const HALF: Scalar = Scalar::Float(0.5);

/// CubeCL dequantizes a transposed tensor wrongly, and not alike on every run.
fn swapped_back<B: Backend>(transposed: QuantizedTensor<B>) -> Output<B> {
    Quant(B::q_swap_dims(transposed, 0, 1))
}

rows! { it:
    [quantize_dynamic] (it.matrix(), &scheme::<B>()) => Quant;
    [quantize] (
        it.matrix(),
        &scheme::<B>(),
        QuantizationParametersPrimitive { scales: it.float_of(&[1], AboveOne) },
    ) => Quant;
    [dequantize] (it.quant(), FloatDType::F32) => Float;

    [q_neg q_exp q_erf q_cos q_sin q_tan q_cosh q_sinh q_tanh q_sum q_mean]
        (it.quant()) => Output::either;
    [q_recip q_log q_log1p q_sqrt q_prod] (it.positive_quant()) => Output::either;
    [q_add q_sub q_mul] (it.quant(), it.quant()) => Output::either;
    [q_div q_powf] (it.positive_quant(), it.positive_quant()) => Output::either;
    [q_add_scalar q_sub_scalar q_mul_scalar q_div_scalar q_clamp_min q_clamp_max q_powf_scalar]
        (it.positive_quant(), HALF) => Output::either;
    [q_clamp] (it.quant(), HALF, Scalar::Float(2.0)) => Output::either;
    [q_powi] (it.quant(), it.indices(&MATRIX, 4)) => Output::either;
    [q_powi_scalar] (it.quant(), Scalar::Int(3)) => Output::either;
    [q_matmul] (QFloat(it.quant()), QFloat(it.quant_of(&[12, 4], Any))) => Output::either;
    [q_matmul]
        (TensorPrimitive::Float(it.matrix()), QFloat(it.quant_of(&[12, 4], Any))) => Output::either;
    [q_matmul] (QFloat(it.quant()), TensorPrimitive::Float(it.float(&[12, 4]))) => Output::either;
    [q_sum_dim q_prod_dim q_mean_dim q_cumsum q_cumprod q_cummin q_cummax]
        (it.quant(), 0) => Output::either;

    [q_any q_all] (it.quant(), bools::<B>()) => Bool;
    [q_any_dim q_all_dim] (it.quant(), 0, bools::<B>()) => Bool;
    [q_argmax q_argmin] (it.quant(), 0, I32) => Int;
    [q_argtopk] (it.quant(), 0, 3, I32) => Int;
    [q_argsort] (it.quant(), 0, false, I32) => Int;
    [q_abs q_max q_min q_max_abs q_detach] (it.quant()) => Quant;
    [q_max_dim q_min_dim q_max_abs_dim] (it.quant(), 0) => Quant;
    [q_max_dim_with_indices q_min_dim_with_indices]
        (it.quant(), 0, I32) => |(values, places)| Many(vec![Quant(values), Int(places)]);
    [q_topk] (it.quant(), 0, 3) => Quant;
    [q_sort] (it.quant(), 0, true) => Quant;
    [q_sort_with_indices]
        (it.quant(), 0, true, I32) => |(values, places)| Many(vec![Quant(values), Int(places)]);

    [q_gather] (0, it.quant(), it.indices(&[3, 12], 8)) => Quant;
    [q_select] (it.quant(), 0, it.indices(&[3], 8)) => Quant;
    [q_slice] (it.quant(), &[Slice::from(4..8), Slice::from(0..12)]) => Quant;
    [q_cat] (vec![it.quant(), it.quant()], 0) => Quant;
    [q_repeat_dim] (it.quant(), 0, 2) => Quant;
    [q_expand] (it.quant(), [2, 8, 12].into()) => Quant;
    [q_flip] (it.quant(), &[1, 0]) => Quant;
    [q_transpose] (it.quant()) => swapped_back;
    [q_permute] (it.quant(), &[1, 0]) => swapped_back;
    [q_swap_dims] (it.quant(), 0, 1) => swapped_back;
    [q_reshape] (it.quant(), [2, 4, 12].into()) => Quant;
    [q_into_data] (it.quant()) => |read| Output::Data(read_sync(read).unwrap().as_bytes().into());
    [q_to_device] (it.quant(), &Default::default()) => Quant;
    [q_device] (&it.quant()) => |device| Output::fact(device == Default::default());
    [q_set_require_grad] (it.quant(), true) => Quant;
    [q_is_require_grad] (&it.quant()) => Output::fact;
}
