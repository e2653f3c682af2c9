//! The rows for float ops and activations. An op that can be asked to do nothing also has a row
//! for that, since it may then hand its operand back.

use burn_backend::ops::{GridSampleOptions, InterpolateMode};
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{FloatDType, IntDType::I32, Scalar, Slice, read_sync};

use super::operand::Values::Unit;
use super::operand::{MATRIX, bools};
use super::row::Output::{self, Bool, Data, Float, Int, Many};

const HALF: Scalar = Scalar::Float(0.5);
const ZERO: Scalar = Scalar::Float(0.0);
const ONE: Scalar = Scalar::Float(1.0);
const HUGE: Scalar = Scalar::Float(99.0);

rows! { it:
    [float_neg float_recip float_exp float_abs float_sign float_erf float_round float_floor
        float_ceil float_trunc float_cos float_sin float_tan float_cosh float_sinh float_tanh
        float_asinh float_atan float_detach float_transpose
        relu gelu sigmoid log_sigmoid] (it.matrix()) => Float;
    [float_log float_log1p float_sqrt float_acosh] (it.positive()) => Float;
    [float_acos float_asin float_atanh] (it.float_of(&MATRIX, Unit)) => Float;
    [float_add float_sub float_mul float_div float_remainder float_atan2 prelu
        relu_backward gelu_backward sigmoid_backward log_sigmoid_backward]
        (it.matrix(), it.matrix()) => Float;
    [float_add float_sub float_mul float_div] (it.matrix(), it.row()) => Float;
    [float_add_scalar float_sub_scalar float_mul_scalar float_div_scalar float_remainder_scalar
        float_clamp_min float_clamp_max leaky_relu] (it.matrix(), HALF) => Float;
    [float_add_scalar float_sub_scalar] (it.matrix(), ZERO) => Float;
    [float_mul_scalar float_div_scalar float_powf_scalar float_powf_scalar_impl leaky_relu]
        (it.positive(), ONE) => Float;
    [float_clamp_max float_remainder_scalar] (it.positive(), HUGE) => Float;
    [float_clamp hard_sigmoid] (it.matrix(), HALF, ONE) => Float;
    [float_powf] (it.positive(), it.matrix()) => Float;
    [float_powi] (it.positive(), it.indices(&MATRIX, 4)) => Float;
    [float_powf_scalar float_powf_scalar_impl] (it.positive(), HALF) => Float;
    [float_powi_scalar float_powi_scalar_impl] (it.matrix(), Scalar::Int(3)) => Float;
    [float_powi_scalar float_powi_scalar_impl] (it.matrix(), Scalar::Int(1)) => Float;
    [float_matmul] (it.matrix(), it.float(&[12, 4])) => Float;
    [float_matmul] (it.row(), it.float(&[12, 4])) => Float;
    [float_cross] (it.float(&[4, 3]), it.float(&[4, 3]), 1) => Float;

    [float_equal float_not_equal float_greater float_greater_equal float_lower float_lower_equal]
        (it.matrix(), it.matrix(), bools::<B>()) => Bool;
    [float_equal_elem float_not_equal_elem float_greater_elem float_greater_equal_elem
        float_lower_elem float_lower_equal_elem]
        (it.float_of(&MATRIX, Unit), Scalar::Float(0.5), bools::<B>()) => Bool;
    [float_any float_all float_is_nan float_is_inf] (it.matrix(), bools::<B>()) => Bool;
    [float_any_dim float_all_dim] (it.matrix(), 0, bools::<B>()) => Bool;

    [float_sum float_mean float_max float_min float_max_abs] (it.matrix()) => Float;
    [float_prod] (it.row()) => Float;
    [float_sum float_mean float_prod float_max float_min float_max_abs] (it.float(&[1])) => Float;
    [float_sum_dim float_mean_dim float_prod_dim float_max_dim float_min_dim float_max_abs_dim
        float_cumsum float_cumprod float_cummin float_cummax softmax log_softmax softmin]
        (it.matrix(), 1) => Float;
    [float_sum_dim float_mean_dim float_prod_dim float_max_dim float_min_dim float_max_abs_dim
        float_cumsum float_cumprod float_cummin float_cummax] (it.row(), 0) => Float;
    [float_argmax float_argmin] (it.matrix(), 1, I32) => Int;
    [float_max_dim_with_indices float_min_dim_with_indices]
        (it.matrix(), 1, I32) => |(values, places)| Many(vec![Float(values), Int(places)]);
    [float_max_dim_with_indices float_min_dim_with_indices]
        (it.row(), 0, I32) => |(values, places)| Many(vec![Float(values), Int(places)]);
    [float_sort] (it.matrix(), 1, true) => Float;
    [float_sort] (it.row(), 0, false) => Float;
    [float_sort_with_indices]
        (it.matrix(), 1, true, I32) => |(values, places)| Many(vec![Float(values), Int(places)]);
    [float_argsort] (it.matrix(), 1, false, I32) => Int;
    [float_topk] (it.matrix(), 1, 3) => Float;
    [float_argtopk] (it.matrix(), 1, 3, I32) => Int;

    [float_gather] (1, it.matrix(), it.indices(&[8, 5], 12)) => Float;
    [float_gather_nd] (it.matrix(), it.indices(&[3, 1], 8)) => Float;
    [float_select] (it.matrix(), 0, it.indices(&[2], 8)) => Float;
    [float_select] (it.row(), 0, it.indices(&[1], 1)) => Float;
    [float_select] (it.matrix(), 1, it.indices(&[5], 12)) => Float;
    [float_scatter_add] (1, it.matrix(), it.indices(&[8, 4], 12), it.float(&[8, 4])) => Float;
    [float_scatter_nd]
        (it.matrix(), it.indices(&[3, 1], 8), it.float(&[3, 12]), IndexingUpdateOp::Assign) => Float;
    [float_select_add] (it.matrix(), 0, it.indices(&[3], 8), it.float(&[3, 12])) => Float;
    [float_slice_assign]
        (it.matrix(), &[Slice::from(2..5), Slice::from(0..12)], it.float(&[3, 12])) => Float;
    [float_slice_assign] (it.matrix(), &[Slice::from(0..8), Slice::from(0..12)], it.matrix()) => Float;
    [float_mask_where] (it.matrix(), it.mask(&MATRIX, 5), it.matrix()) => Float;
    [float_mask_fill] (it.matrix(), it.mask(&MATRIX, 5), HALF) => Float;
    [float_mask_fill] (it.matrix(), it.mask(&MATRIX, 0), HALF) => Float;
    [float_cat] (vec![it.matrix(), it.row(), it.matrix()], 0) => Float;
    [float_cat] (vec![it.matrix()], 0) => Float;
    [float_repeat_dim] (it.row(), 0, 3) => Float;
    [float_repeat_dim] (it.matrix(), 1, 1) => Float;
    [float_grid_sample_2d] (
        it.float(&[1, 2, 4, 4]),
        it.float_of(&[1, 3, 3, 2], Unit),
        GridSampleOptions::new(InterpolateMode::Bilinear),
    ) => Float;

    [float_swap_dims] (it.matrix(), 0, 1) => Float;
    [float_permute float_flip] (it.matrix(), &[1, 0]) => Float;
    [float_reshape] (it.matrix(), [4, 24].into()) => Float;
    [float_expand] (it.row(), [3, 12].into()) => Float;
    [float_slice] (it.matrix(), &[Slice::from(4..8), Slice::with_step(1, Some(9), -2)]) => Float;
    [float_unfold] (it.matrix(), 1, 4, 3) => Float;
    [float_cast] (it.matrix(), FloatDType::F32) => Float;
    [float_cast] (it.matrix(), FloatDType::F16) => Float;
    [float_into_int] (it.matrix(), I32) => Int;
    [float_into_data] (it.matrix()) => |read| Data(read_sync(read).unwrap());
    [float_to_device] (it.matrix(), &Default::default()) => Float;
    [float_device] (&it.matrix()) => |device| Output::fact(device == Default::default());
    [float_set_require_grad] (it.matrix(), true) => Float;
    [float_is_require_grad] (&it.matrix()) => Output::fact;
}
