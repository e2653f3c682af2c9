//! Runs routed experts over a bank, which the first of their weights keeps.

use burn_backend::{Backend, StreamId};
use burn_offload_core::device::Stream;
use burn_offload_kernels::ExpertsOp;

use super::{Aliasing, Lazy, LeasedOperands, OffloadTensor, Operand, Weight, stored};
use crate::device::health::Health;
use crate::kernels;

/// Hands the operands back if these experts have no bank.
pub(super) fn run<B: Backend>(
    op: &ExpertsOp,
    operands: Vec<OffloadTensor<B>>,
    parts: &[Vec<OffloadTensor<B>>],
) -> Result<OffloadTensor<B>, Vec<OffloadTensor<B>>> {
    let whole = |it| {
        let handle = stored::offloaded::<B>(it).filter(|handle| handle.views.is_empty())?;
        Some((handle.weight.registration()?, &handle.axes))
    };
    let members: Option<Vec<Vec<_>>> =
        parts.iter().map(|part| part.iter().map(whole).collect()).collect();
    let are_activations = operands.iter().all(|it| it.as_lazy().is_none());
    let Some(members) = members.filter(|_| are_activations) else { return Err(operands) };
    let Lazy { weight, device, .. } = parts[0][0].as_lazy().expect("it is offloaded");
    let bank = weight.bank.bank(op, &members).unwrap_or_else(|error| fail(weight, error));
    let Some(bank) = bank else { return Err(operands) };

    let (stream, input_bytes) = (Stream(StreamId::current().value), operands[0].bytes());
    let leased = Health::of::<B>(device).check().and_then(|()| bank.lease(op, stream, input_bytes));
    let Some((lease, op)) = leased.unwrap_or_else(|fault| fail(weight, fault)) else {
        return Err(operands);
    };
    let Some(kernel) = kernels::choose::<B>(device, &op) else { return Err(operands) };
    let mut leased = LeasedOperands::of(operands.iter().map(Operand::Float), Aliasing::Never);
    let floats = operands.into_iter().map(|it| leased.take_value(it)).collect();
    let output = kernels::run::<B>(kernel, floats, None, Some((lease.memory(), None))).remove(0);
    Ok(OffloadTensor::from_value(output))
}

/// Gives the memory of the bank that this weight keeps, if any, back to the budget.
pub(super) fn dissolve<B: Backend>(weight: &OffloadTensor<B>) {
    weight.as_lazy().inspect(|handle| handle.weight.bank.dissolve());
}

fn fail<B: Backend>(weight: &Weight<B>, cause: impl std::fmt::Display) -> ! {
    panic!("could not bring `{}` and its experts onto the device: {cause}", weight.path())
}
