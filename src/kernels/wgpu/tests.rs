//! The kernel against sums in f64.

use burn_offload_core::tensor::DType;
use burn_offload_expansion::MAX_ROWS;
use burn_offload_expansion::v10::matvec;
use cubecl::prelude::*;

use crate::tests::stored::{FORMATS, StoredMatrix};

#[test]
#[ignore = "needs a wgpu adapter"]
fn the_product_is_right_in_every_format_and_direction() {
    let client = crate::tests::wgpu::client();
    // The first two formats are dense and lossless, which round nothing and are left to Burn.
    for seed in (0..4 * FORMATS).filter(|seed| seed % FORMATS >= 2) {
        let (format, runs_along_inputs) = (seed % FORMATS, (seed / FORMATS).is_multiple_of(2));
        let width =
            [77usize, 544][seed / FORMATS / 2].next_multiple_of(StoredMatrix::granule(format));
        let (height, rows) = ([300, 9][seed / FORMATS / 2], [1, 2, MAX_ROWS][seed % 3]);
        let shape = if runs_along_inputs { [width, height] } else { [height, width] };
        let matrix = StoredMatrix::new(
            seed as u64,
            (format, DType::F32),
            shape,
            runs_along_inputs,
            seed % 2,
        );

        let input = Vec::from_iter((0..rows * shape[0]).map(|it| (0.7 * (it + seed) as f32).sin()));
        let weight = (&matrix.form, &matrix.layout, client.create_from_slice(&matrix.bytes));
        let output = client.create_from_slice(f32::as_bytes(&vec![f32::NAN; rows * shape[1]]));
        matvec(
            &client,
            weight,
            rows,
            client.create_from_slice(f32::as_bytes(&input)),
            output.clone(),
        );
        client.flush().unwrap();
        matrix.assert_product(&input, f32::from_bytes(&client.read_one(output).unwrap()), seed);
    }
}
