//! Runs routed experts over one of the core's banks, which the first of their weights keeps.

use std::sync::{Arc, Weak};

use burn_backend::{Backend, StreamId, TensorPrimitive};
use burn_offload_core::device::Stream;
use burn_offload_core::runtime as core;
use burn_offload_core::tensor::Axes;
use burn_offload_kernels::cuda::MAX_ROUNDS;
use burn_offload_kernels::{BankLayout, ExpertsOp, ExpertsStep, Op, WeightLayout};
use parking_lot::Mutex;

use super::{Aliasing, Lazy, LeasedOperands, OffloadTensor, Operand, Weight, stored};
use crate::device::health::Health;
use crate::kernels;

/// The outcome of the last attempt to bank the experts that begin with a weight.
pub(super) struct BankSlot<B: Backend>(Mutex<Option<Arc<Attempt<B>>>>);

impl<B: Backend> Default for BankSlot<B> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct Attempt<B: Backend> {
    /// Each weight, with the order of its axes.
    members: Vec<(Weak<Weight<B>>, Axes)>,
    is_interleaved: bool,
    bank: Option<Bank<B>>,
}

struct Bank<B: Backend> {
    core: core::Bank<TensorPrimitive<B>>,
    matrices: [(usize, WeightLayout); 3],
}

/// Hands the operands back if these experts have no bank.
pub(super) fn run<B: Backend>(
    op: &ExpertsOp,
    operands: Vec<OffloadTensor<B>>,
    parts: &[Vec<OffloadTensor<B>>],
) -> Result<OffloadTensor<B>, Vec<OffloadTensor<B>>> {
    let whole = |it| stored::offloaded(it).filter(|handle: &&Lazy<B>| handle.views.is_empty());
    let handles: Option<Vec<Vec<_>>> =
        parts.iter().map(|part| part.iter().map(whole).collect()).collect();
    let are_activations = operands.iter().all(|it| it.as_lazy().is_none());
    let Some(handles) = handles.filter(|_| are_activations && op.experts > 1) else {
        return Err(operands);
    };
    let (attempt, Lazy { weight, device, .. }) = (attempt_for(op, &handles), handles[0][0]);
    let Some(Bank { core, matrices }) = &attempt.bank else { return Err(operands) };

    let (stream, input_bytes) = (Stream(StreamId::current().value), operands[0].bytes());
    let leased = Health::of::<B>(device)
        .check()
        .and_then(|()| core.lease(stream, input_bytes, (op.max_used(), MAX_ROUNDS)));
    let Some(lease) = leased.unwrap_or_else(|fault| fail(weight, fault)) else {
        return Err(operands);
    };
    let step = ExpertsStep::All(Box::new(BankLayout {
        slots: lease.slots(),
        slots_at: lease.slots_at(),
        slot_bytes: lease.slot_bytes(),
        staging_slots: lease.staging_slots(),
        host_address: lease.host_address().unwrap_or(0),
        matrices: *matrices,
    }));
    let Some(kernel) = kernels::choose::<B>(device, &Op::Experts(*op, step)) else {
        return Err(operands);
    };
    let mut leased = LeasedOperands::of(operands.iter().map(Operand::Float), Aliasing::Never);
    let floats = operands.into_iter().map(|it| leased.take_value(it)).collect();
    let output = kernels::run::<B>(kernel, floats, None, Some((lease.memory(), None))).remove(0);
    Ok(OffloadTensor::from_value(output))
}

/// Gives the memory of the bank that this weight keeps, if any, back to the budget.
pub(super) fn dissolve<B: Backend>(weight: &OffloadTensor<B>) {
    drop(weight.as_lazy().and_then(|handle| handle.weight.bank.0.lock().take()));
}

fn attempt_for<B: Backend>(op: &ExpertsOp, handles: &[Vec<&Lazy<B>>]) -> Arc<Attempt<B>> {
    let (all, slot) = (|| handles.iter().flatten(), &handles[0][0].weight.bank.0);
    let is_for_these = |attempt: &Arc<Attempt<B>>| {
        let members = attempt.members.iter().map(|(weight, axes)| (weight.as_ptr(), axes));
        attempt.is_interleaved == op.is_interleaved
            && members.eq(all().map(|handle| (Arc::as_ptr(&handle.weight), &handle.axes)))
    };
    let mut slot = slot.lock();
    slot.take_if(|attempt| !is_for_these(attempt));
    let attempt = || {
        let members = all().map(|it| (Arc::downgrade(&it.weight), it.axes.clone())).collect();
        Arc::new(Attempt {
            members,
            is_interleaved: op.is_interleaved,
            bank: Bank::new(op, handles),
        })
    };
    slot.get_or_insert_with(attempt).clone()
}

impl<B: Backend> Bank<B> {
    fn new(op: &ExpertsOp, handles: &[Vec<&Lazy<B>>]) -> Option<Self> {
        let mut layouts = Vec::new();
        for part in handles {
            part.iter().all(|handle| handle.axes == part[0].axes).then_some(())?;
            let mut view = stored::strided(part[0])?;
            if part.len() == 1 {
                // Each expert must be a slice of the first stored axis.
                part[0].axes.order().is_none_or(|order| order[0] == 0).then_some(())?;
                view.slice(0, 0..1, 1);
                view.swap(1, 2);
            }
            layouts.push(WeightLayout::of(part[0].weight.host().form(), &view)?);
        }
        let registrations = handles.iter().map(|part| {
            Vec::from_iter(part.iter().filter_map(|handle| handle.weight.registration()))
        });
        let core = core::Bank::new(&Vec::from_iter(registrations), op.experts);
        let core = core.unwrap_or_else(|error| fail(&handles[0][0].weight, error))?;
        let matrix = |part: usize| {
            let (offset, form) = core.part(part);
            (offset, WeightLayout { codec: form.codec(), ..layouts[part] })
        };
        let matrices = match layouts.len() {
            2 => {
                let ((offset, both), hidden) = (matrix(0), op.hidden);
                let half = |index: usize| match op.is_interleaved {
                    true => both.alternating(index),
                    false => both.narrowed(index * hidden..(index + 1) * hidden),
                };
                [(offset, half(0)), (offset, half(1)), matrix(1)]
            }
            _ => [0, 1, 2].map(matrix),
        };
        matrices.iter().all(|(_, layout)| layout.is_readable()).then_some(Self { core, matrices })
    }
}

fn fail<B: Backend>(weight: &Weight<B>, cause: impl std::fmt::Display) -> ! {
    panic!("could not bring `{}` and its experts onto the device: {cause}", weight.path())
}
