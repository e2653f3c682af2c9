//! The ops that can apply an adapter without merging it.

use burn::module::Param;
use burn::prelude::*;

use crate::shared::adapters::{adapter, assert_close, delta, matrix};
use crate::{Offloaded, SMALL, offload};

#[derive(Module, Debug)]
struct Bare<B: Backend> {
    weight: Param<Tensor<B, 2>>,
}

fn bare_with_adapter() -> [Bare<Offloaded>; 1] {
    let (offload, (adapter, _folder)) = (offload(SMALL), adapter(&[("0", 1, [6, 9])]));
    let mut model =
        offload.apply([Bare { weight: Param::from_tensor(matrix(7, [9, 6])) }]).unwrap();
    offload.add_adapter(&mut model, &adapter, 1.0).unwrap();
    model
}

#[test]
fn products_through_views_apply_it() {
    fn products(weight: Tensor<Offloaded, 2>) -> Tensor<Offloaded, 1> {
        let batch = matrix(4, [6, 6]).reshape([2, 3, 6]);
        let products = [
            batch.clone().matmul(weight.clone().transpose().unsqueeze()).flatten(0, 2),
            weight.clone().unsqueeze::<3>().matmul(batch.swap_dims(1, 2)).flatten(0, 2),
            matrix(5, [2, 4]).matmul(weight.clone().slice(s![3..7, 1..])).flatten(0, 1),
            weight.select(0, Tensor::from_data([8, 2], &Default::default())).flatten(0, 1),
        ];
        Tensor::cat(products.into(), 0)
    }
    let merged = matrix(7, [9, 6]) + delta(1, [6, 9]).transpose();
    assert_close(products(bare_with_adapter()[0].weight.val()), products(merged));
}

#[test]
#[should_panic(expected = "`0.weight` has an adapter")]
fn another_op_names_the_weight() {
    let _ = bare_with_adapter()[0].weight.val().exp();
}
