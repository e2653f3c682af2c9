//! Takes the core's leases on the calling thread's stream.

use burn_backend::{Backend, StreamId, TensorPrimitive};
use burn_offload_core::device::{Fault, Stream};
use burn_offload_core::runtime::{OpKind, Request, is_rayon_worker, run_on_op_pool};

use crate::device::health::Health;
use crate::runtime::{Lease, Registration};

/// Brings one runtime's weights onto `device`, for an op whose other operands have `input_bytes`.
///
/// # Panics
///
/// If the device fails or is full, since an op has no other way to say so.
pub(super) fn take<B: Backend>(
    device: &B::Device,
    requests: &[Request<TensorPrimitive<B>>],
    input_bytes: u64,
    kind: OpKind,
) -> (Lease<B>, Vec<TensorPrimitive<B>>) {
    let mut lease = acquire::<B>(device, requests, input_bytes, kind);
    let tensors = match lease.is_isolated() {
        true => isolate(|| lease.tensors(requests)),
        false => lease.tensors(requests),
    };
    match tensors {
        Ok(tensors) => (lease, tensors),
        Err(fault) => {
            drop(lease);
            fail::<B>(requests, fault)
        }
    }
}

/// The same for one weight, which a kernel will read as it is stored.
pub(super) fn take_stored<B: Backend>(
    device: &B::Device,
    weight: &Registration<B>,
    input_bytes: u64,
) -> Lease<B> {
    acquire::<B>(device, &[Request { weight, axes: None }], input_bytes, OpKind::Builtin)
}

fn acquire<B: Backend>(
    device: &B::Device,
    requests: &[Request<TensorPrimitive<B>>],
    input_bytes: u64,
    kind: OpKind,
) -> Lease<B> {
    let take =
        |()| Lease::<B>::take(requests, Stream(StreamId::current().value), input_bytes, kind);
    let taken = Health::of::<B>(device).check().and_then(take);
    taken.unwrap_or_else(|fault| fail::<B>(requests, fault))
}

fn fail<B: Backend>(requests: &[Request<TensorPrimitive<B>>], fault: Fault) -> ! {
    let paths: Vec<_> = requests.iter().map(|request| &**request.weight.path()).collect();
    panic!("could not bring `{}` onto the device: {fault}", paths.join("`, `"))
}

/// Runs `work` on the core's thread pool for ops, and on the caller's stream.
pub(super) fn isolate<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    isolate_erased(&mut || result = work.take().map(|work| work()));
    result.expect("the work has run")
}

/// Runs `work` where it can steal no rayon job of the user's.
pub(super) fn without_stealing<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if is_rayon_worker() { isolate(work) } else { work() }
}

/// Not generic, so that hundreds of ops share one copy.
fn isolate_erased(work: &mut (dyn FnMut() + Send)) {
    let stream = StreamId::current();
    run_on_op_pool(&mut || stream.executes(&mut *work));
}
