//! Routed experts over a bank whose slots begin as poison.

use burn_offload_core::storage::codec::Codec;
use burn_offload_kernels::{Activation, BankLayout, ExpertsOp, ExpertsStep};

use super::*;
use crate::convert::ToCore;
use crate::tests::explicit::assert_rows_close;
use crate::tests::explicit::experts::mixture;
use crate::tests::stored::{FORMATS, StoredMatrix};

const TABLE_BYTES: usize = 1024;

/// Lays the experts out as the core does, and gives each matrix's offset in a slot.
fn slots_of(experts: &[[StoredMatrix; 3]]) -> (Vec<u8>, [usize; 3], usize) {
    let longest = experts.iter().flatten().map(|it| it.bytes.len()).max().unwrap();
    let part = 128 + longest.next_multiple_of(128);
    let mut bytes = vec![POISON; 3 * part * experts.len()];
    for (matrix, place) in experts.iter().flatten().zip(bytes.chunks_mut(part)) {
        if let Some(Codec::Lossless(lossless)) = matrix.layout.codec {
            place[127] = lossless.min_exponent;
        }
        place[128..][..matrix.bytes.len()].copy_from_slice(&matrix.bytes);
    }
    (bytes, [0, 1, 2].map(|it| it * part + 128), 3 * part)
}

fn check(seeds: impl Iterator<Item = u64>) {
    for seed in seeds {
        let (random, format) = (&mut Random(seed), seed as usize % FORMATS);
        let (dtype, runs_along_inputs) = (random.pick(&FLOATS), random.below(3) > 0);
        let granule = StoredMatrix::granule(format).max(random.pick(&[1, 16]));
        let [width, hidden] = [(); 2].map(|()| (20 + random.below(150)).next_multiple_of(granule));
        let (count, per_token) = (random.pick(&[5, 9, 37]), 1 + random.below(3));
        let matrix = |index: usize, shape| {
            StoredMatrix::new(
                seed << 8 | index as u64,
                (format, dtype.to_core()),
                shape,
                runs_along_inputs,
                0,
            )
        };
        let shape = |part| if part == 2 { [hidden, width] } else { [width, hidden] };
        let experts =
            Vec::from_iter((0..count).map(|it| [0, 1, 2].map(|at| matrix(3 * it + at, shape(at)))));
        let (on_host, offsets, slot_bytes) = slots_of(&experts);
        // Any address that kernels can read will do for the host.
        let host = upload(&on_host, &[1], &[1], 0, DType::U8);
        let host_address = host.client.get_resource(host.handle.clone()).unwrap().resource().ptr;

        // Scores in sixteenths often tie. The first expert is so popular that it needs two tiles.
        let passes = [1, 1, 300, 3, 1, 11, 1].map(|tokens| {
            let x = Operand::random(random, &[tokens, width], dtype, |it| it.value() / 4.0);
            let (mut at, strides) = (0, [count + random.below(9), 1]);
            let scores = Operand::laid_out(&[tokens, count], &strides, GUARD, dtype, || {
                at += 1;
                (random.below(32) + if at % count == 1 { 20 } else { 0 }) as f64 / 16.0
            });
            (x, scores)
        });
        let op = |pass: usize| {
            let (dtype, tokens) = (dtype.to_core(), passes[pass].0.values.len() / width);
            ExpertsOp {
                dtype,
                tokens,
                width,
                hidden,
                experts: count,
                per_token,
                is_normalized: !pass.is_multiple_of(3),
                activation: Activation::Silu,
                is_interleaved: false,
                has_biases: false,
                has_scales: false,
            }
        };
        let outputs = [(count, 0), (per_token, 1), (count / 2, count), (0, 0)].map(
            |(slots, staging_slots)| {
                let poison = vec![POISON; slots * slot_bytes + GUARD];
                let slots_bytes =
                    if slots == count { [&on_host[..], &[POISON; GUARD]].concat() } else { poison };
                let memory =
                    upload(&[vec![0; TABLE_BYTES], slots_bytes].concat(), &[1], &[1], 0, DType::U8);
                let matrices = [0, 1, 2].map(|it| (offsets[it], experts[0][it].layout));
                let bank = BankLayout {
                    slots,
                    slots_at: TABLE_BYTES,
                    slot_bytes,
                    staging_slots,
                    host_address,
                    matrices,
                };
                let outputs =
                    Vec::from_iter(passes.iter().enumerate().map(|(pass, (x, scores))| {
                        let op = Op::Experts(op(pass), ExpertsStep::All(Box::new(bank.clone())));
                        let operands =
                            [&x.tensor, &memory, &scores.tensor].map(|it| from_burn(it.clone()));
                        run_all(&kernel_for(this_card().as_rtx(), op), operands.into()).remove(0)
                    }));
                let after = memory.client.read_one(memory.handle.clone()).unwrap();
                assert!(after.ends_with(&[POISON; GUARD]), "seed {seed} wrote beyond its slots");
                outputs
            },
        );

        let product = |expert: usize, part: usize, row: &[f64]| {
            experts[expert][part].times(row).into_iter().map(|(sum, _)| sum).collect()
        };
        for (pass, (x, scores)) in passes.iter().enumerate() {
            let rows = x.values.chunks(width).zip(scores.values.chunks(count));
            for ((x, scores), found) in rows.zip(outputs[0][pass].chunks(width)).step_by(23) {
                let expected = mixture(
                    x,
                    scores,
                    (per_token, op(pass).is_normalized),
                    Activation::Silu,
                    product,
                );
                assert_rows_close(
                    found,
                    &[expected],
                    dtype,
                    &format!("seed {seed}, {:?}", op(pass)),
                );
            }
        }
        assert!(outputs.iter().all(|it| *it == outputs[0]), "the cache changes seed {seed}");
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn any_cache_gives_the_right_numbers_for_dense_and_cast_experts() {
    check((0..12).chain(FORMATS as u64..FORMATS as u64 + 12).take(cases(24) as usize));
}

#[test]
#[ignore = "needs a CUDA card"]
fn any_cache_gives_the_right_numbers_for_blocks() {
    check((12..FORMATS as u64).take(cases(FORMATS as u64 - 12) as usize));
}
