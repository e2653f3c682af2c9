use burn_backend::ops::{TransactionOps, TransactionPrimitive, TransactionPrimitiveData};
use burn_backend::{Backend, ExecutionError};

use crate::OffloadBackend;
use crate::backend::Repr;

impl<B: Backend> TransactionOps<Self> for OffloadBackend<B> {
    fn tr_execute(
        transaction: TransactionPrimitive<Self>,
    ) -> impl Future<Output = Result<TransactionPrimitiveData, ExecutionError>> + Send {
        let (mut on_device, mut on_host) = (Vec::new(), Vec::new());
        for (position, tensor) in transaction.read_floats.into_iter().enumerate() {
            match tensor.0 {
                Repr::Resident(resident) => on_device.push(resident.inner),
                Repr::Lazy(lazy) => on_host.push((position, lazy)),
            }
        }
        let read = B::tr_execute(TransactionPrimitive::new(
            on_device,
            transaction.read_qfloats.into_iter().map(|tensor| tensor.into_inner()).collect(),
            transaction.read_ints,
            transaction.read_bools,
        ));
        async move {
            let mut data = read.await?;
            for (position, lazy) in on_host {
                data.read_floats.insert(position, lazy.to_data()?);
            }
            Ok(data)
        }
    }
}
