//! A device that refuses one allocation, compilation, module or launch gives no number.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use burn::prelude::*;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_offload_core::device::Fault;
use burn_offload_models::{Stack, StackConfig};
use burn_offload_support::testing::alone::is_alone;
use cubecl::cuda::CudaDevice;
use rayon::prelude::*;

use super::{Run, StandIn};
use crate::tests::gpu::{DEVICE, Fused, Unfused};
use crate::tests::{budget, wave};
use crate::{ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat, ops};

const HOPPER: u32 = 90;
const WIDTH: usize = 64;
const OUT_OF_MEMORY: &str = "the GPU is out of memory";
/// Each kind of call, with the cause that its failure must be given.
const CALLS: [(&str, &str); 4] = [
    ("allocation", OUT_OF_MEMORY),
    ("load", OUT_OF_MEMORY),
    ("compile", "the stand-in refuses this kernel"),
    ("launch", "too many resources"),
];

#[test]
fn each_call_in_turn_with_fusion() {
    each_call_in_turn::<Fused>();
}

#[test]
fn each_call_in_turn_without_fusion() {
    each_call_in_turn::<Unfused>();
}

fn each_call_in_turn<B: Backend<Device = CudaDevice>>() {
    if is_alone() {
        return load_and_run::<B>();
    }
    // The first run tunes, so that every later call is one that the result needs.
    let stand_in = StandIn::with_compiler();
    let [_, clean] = [(); 2].map(|()| Run::of(&mut stand_in.command(HOPPER)));
    assert!(clean.text.contains("a number at once"), "{}", clean.text);
    for (call, cause) in CALLS {
        let refusing = |index| {
            let mut command = stand_in.command(HOPPER);
            command.env("STAND_IN_REFUSE", format!("{call} {index}"));
            command
        };
        let commands = Vec::from_iter((0..clean.count(call)).map(refusing));
        let runs: Vec<_> = commands.into_par_iter().map(|mut it| Run::of(&mut it)).collect();
        let mut errors = 0;
        for (index, run) in runs.iter().enumerate().filter(|(_, run)| run.count("refused") > 0) {
            let error = run.text.lines().find(|line| line.starts_with("an error"));
            // Only a weight's own block can be asked for again, under a lower budget.
            let was_retried = run.text.contains("lowering the budget");
            assert!(
                error.map_or(was_retried, |it| it.contains(cause)),
                "{call} {index}: {}",
                run.text
            );
            errors += usize::from(error.is_some());
        }
        assert!(errors >= 4, "{errors} of {} for {call}", runs.len());
    }
}

/// Prints how the first attempt went. After an error, a second one must succeed.
fn load_and_run<B: Backend<Device = CudaDevice>>() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
    set_default_dtypes::<B>(&DEVICE, DType::BF16, IntDType::I32).unwrap();
    let offload = Offload::<B>::new(&DEVICE, budget(48 << 10)).unwrap();
    let attempt = || {
        let options = ModelOptions::new().with_storage(StorageFormat::Fp8E4m3);
        let config = StackConfig { blocks: 1, width: WIDTH, hidden: WIDTH };
        let weights = burn_offload_support::testing::Weights::of(
            &config.init::<burn_flex::Flex>(&Default::default()),
        );
        let folder = tempfile::tempdir().unwrap();
        let loaded = offload
            .with_options(options)
            .load(config.init(&DEVICE), weights.checkpoint_in(folder.path()));
        let model: Stack<_> = loaded.map_err(|error| Fault(error.to_string()))?;
        let x = model.forward(wave([8, WIDTH], 0));
        let output = ops::swiglu(x.clone(), x).exp().mean_dim(1);
        output.try_into_data().map_err(|error| Fault(error.to_string()))
    };
    match Fault::catch(attempt) {
        Ok(_) => println!("a number at once"),
        Err(Fault(error)) => {
            println!("\nan error: {}", error.replace('\n', " "));
            offload.release();
            attempt().unwrap();
        }
    }
}

/// Runs `test` with the stand-in refusing that call, with Fusion and without.
fn refusing(call: &str, fused: fn(), unfused: fn()) {
    if is_alone() {
        return if std::env::var_os("IS_FUSED").is_some() { fused() } else { unfused() };
    }
    let stand_in = StandIn::with_compiler();
    for variable in ["IS_FUSED", "IS_UNFUSED"] {
        stand_in.forget_tuning();
        let run = Run::of(stand_in.command(HOPPER).env("STAND_IN_REFUSE", call).env(variable, "1"));
        assert_eq!(run.count("refused"), 1);
    }
}

/// Its op is the process's first kernel, and has been launched.
fn first_result<B: Backend>() -> Tensor<OffloadBackend<B>, 2> {
    let result = wave::<OffloadBackend<B>, 2>([8, WIDTH], 0).exp();
    // Fusion cannot join a permutation, and so launches what came before.
    result.transpose().transpose()
}

#[track_caller]
fn assert_is_unreadable<B: Backend>(tensor: &Tensor<B, 2>, cause: &str) {
    let error = tensor.clone().try_into_data().expect_err("it was read").to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_failure_outlasts_its_first_read_and_another_offload() {
    fn check<B: Backend>() {
        let result = first_result::<B>();
        assert_is_unreadable(&result, OUT_OF_MEMORY);
        let second = Offload::<B>::new(&Default::default(), OffloadConfig::new()).unwrap();
        assert_is_unreadable(&result, OUT_OF_MEMORY);
        assert!(result.clone().greater_elem(0).try_into_data().is_err());
        let found =
            panic::catch_unwind(AssertUnwindSafe(|| result.clone().greater_elem(0).nonzero()));
        assert!(found.is_err());

        second.release();
        assert_is_unreadable(&result, "compute it again");
        first_result::<B>().into_data();
        // The CPU is another device, although it has the same id.
        first_result::<burn_flex::Flex>().into_data();
    }
    refusing("load 0", check::<Fused>, check::<Unfused>);
}

#[test]
fn a_failure_on_one_thread_is_seen_by_a_read_on_another() {
    fn check<B: Backend>() {
        let result = thread::spawn(first_result::<B>).join().unwrap();
        assert_is_unreadable(&(result + 1.0), "the stand-in refuses this kernel");
    }
    refusing("compile 0", check::<Fused>, check::<Unfused>);
}

#[test]
fn autotune_does_not_hide_the_failure_of_an_op_before_it() {
    fn check<B: Backend>() {
        assert_is_unreadable(&first_result::<B>().sum_dim(1), OUT_OF_MEMORY);
    }
    refusing("load 0", check::<Fused>, check::<Unfused>);
}

#[test]
fn a_panic_hook_of_the_programs_own_hides_nothing() {
    fn check<B: Backend>() {
        let input = wave::<OffloadBackend<B>, 2>([8, WIDTH], 0);
        panic::set_hook(Box::new(|panic| println!("the program's hook has {panic}")));
        // The second allocation is refused. The last op has room, and so gives whatever lay there.
        let lost = input.clone().exp().transpose().transpose();
        assert_is_unreadable(
            &input.slice_assign([0..1, 0..1], lost.slice([0..1, 0..1])),
            OUT_OF_MEMORY,
        );
    }
    refusing("allocation 1", check::<Fused>, check::<Unfused>);
}
