//! Tells the kernels of routed experts where each matrix lies in one of the core's banks.

use std::io;
use std::sync::{Arc, Weak};

use burn_offload_core::device::{Fault, Stream, Tensor};
use burn_offload_core::runtime::{self as core, BankLease, Registration};
use burn_offload_core::storage::HostWeight;
use burn_offload_core::tensor::Axes;
use parking_lot::Mutex;

use crate::cuda::MAX_ROUNDS;
use crate::{BankLayout, ExpertsOp, ExpertsStep, Op, WeightLayout};

/// One matrix of every expert: a stack of `[experts, out, in]`, or an `[in, out]` for each. Each
/// weight comes with the order in which the model sees its axes.
pub type Part<'a, T> = Vec<(&'a Registration<T>, &'a Axes)>;

/// The outcome of the last attempt to bank some experts. The first of their weights keeps it.
pub struct BankSlot<T: Tensor>(Mutex<Option<Attempt<T>>>);

impl<T: Tensor> Default for BankSlot<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

struct Attempt<T: Tensor> {
    members: Vec<(Weak<HostWeight>, Axes)>,
    is_interleaved: bool,
    bank: Option<Arc<Bank<T>>>,
}

impl<T: Tensor> BankSlot<T> {
    /// If there are only two `parts`, the first has the gate's outputs and those of `up`. Returns
    /// `None` if these experts cannot be banked.
    pub fn bank(&self, op: &ExpertsOp, parts: &[Part<T>]) -> io::Result<Option<Arc<Bank<T>>>> {
        let (all, mut slot) = (|| parts.iter().flatten(), self.0.lock());
        let is_for_these = |attempt: &Attempt<T>| {
            let members = attempt.members.iter().map(|(weight, axes)| (weight.as_ptr(), axes));
            attempt.is_interleaved == op.is_interleaved
                && members.eq(all().map(|(weight, axes)| (Arc::as_ptr(weight.host()), *axes)))
        };
        slot.take_if(|attempt| !is_for_these(attempt));
        if slot.is_none() {
            let members = all().map(|&(it, axes)| (Arc::downgrade(it.host()), axes.clone()));
            let (members, bank) = (members.collect(), Bank::new(op, parts)?.map(Arc::new));
            *slot = Some(Attempt { members, is_interleaved: op.is_interleaved, bank });
        }
        Ok(slot.as_ref().and_then(|attempt| attempt.bank.clone()))
    }

    /// Gives the bank's memory, if there is one, back to the budget.
    pub fn dissolve(&self) {
        let attempt = self.0.lock().take();
        drop(attempt);
    }
}

pub struct Bank<T: Tensor> {
    core: core::Bank<T>,
    matrices: [(usize, WeightLayout); 3],
}

impl<T: Tensor> Bank<T> {
    fn new(op: &ExpertsOp, parts: &[Part<T>]) -> io::Result<Option<Self>> {
        let layouts: Option<Vec<_>> = parts.iter().map(layout_of_an_expert).collect();
        let Some(layouts) = layouts.filter(|_| op.experts > 1) else { return Ok(None) };
        let weights = Vec::from_iter(parts.iter().map(|it| it.iter().map(|it| it.0).collect()));
        let Some(core) = core::Bank::new(&weights, op.experts)? else { return Ok(None) };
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
        let is_readable = matrices.iter().all(|(_, layout)| layout.is_readable());
        Ok(is_readable.then_some(Self { core, matrices }))
    }

    /// Holds the bank, and describes all of `op` over it. Returns `None` if each expert must be
    /// leased instead.
    pub fn lease(
        &self,
        op: &ExpertsOp,
        stream: Stream,
        input_bytes: u64,
    ) -> Result<Option<(BankLease<'_, T>, Op)>, Fault> {
        let lease = self.core.lease(stream, input_bytes, (op.max_used(), MAX_ROUNDS))?;
        Ok(lease.map(|lease| {
            let layout = BankLayout {
                slots: lease.slots(),
                slots_at: lease.slots_at(),
                slot_bytes: lease.slot_bytes(),
                staging_slots: lease.staging_slots(),
                host_address: lease.host_address().unwrap_or(0),
                matrices: self.matrices,
            };
            (lease, Op::Experts(*op, ExpertsStep::All(Box::new(layout))))
        }))
    }
}

fn layout_of_an_expert<T: Tensor>(part: &Part<T>) -> Option<WeightLayout> {
    let (form, axes) = (part[0].0.host().form(), part[0].1);
    part.iter().all(|it| it.1 == axes).then_some(())?;
    let mut view = form.strided(axes);
    if form.layout.shape.len() == 3 {
        // Each expert must be a slice of the first stored axis.
        axes.order().is_none_or(|order| order[0] == 0).then_some(())?;
        view.slice(0, 0..1, 1);
        view.swap(1, 2);
    }
    WeightLayout::of(form, &view)
}
