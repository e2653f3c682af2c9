use burn_backend::ops::{TransactionOps, TransactionPrimitive, TransactionPrimitiveData};
use burn_backend::{Backend, ExecutionError};

use crate::OffloadBackend;
use crate::backend::Repr;
use crate::device::health::{self, as_read_error};

impl<B: Backend> TransactionOps<Self> for OffloadBackend<B> {
    fn tr_execute(
        transaction: TransactionPrimitive<Self>,
    ) -> impl Future<Output = Result<TransactionPrimitiveData, ExecutionError>> + Send {
        let (mut on_device, mut on_host, mut usable) = (Vec::new(), Vec::new(), Ok(()));
        for (position, tensor) in transaction.read_floats.into_iter().enumerate() {
            match tensor.without_adapters().0 {
                Repr::Resident(resident) => {
                    usable = usable.and(resident.batch.check());
                    on_device.push(resident.value.into_inner());
                }
                Repr::Lazy(lazy) => on_host.push((position, lazy)),
                Repr::Adapted(_) => unreachable!("a base has no adapters"),
            }
        }
        let quantized: Vec<_> =
            transaction.read_qfloats.into_iter().map(|it| it.into_inner()).collect();
        let mut devices: Vec<_> = on_device.iter().map(B::float_device).collect();
        devices.extend(quantized.iter().map(B::q_device));
        devices.extend(transaction.read_ints.iter().map(B::int_device));
        devices.extend(transaction.read_bools.iter().map(B::bool_device));
        devices.dedup();
        let read = B::tr_execute(TransactionPrimitive::new(
            on_device,
            quantized,
            transaction.read_ints,
            transaction.read_bools,
        ));
        async move {
            usable.map_err(as_read_error)?;
            let mut data = health::checked::<B, _>(devices, read).await?;
            for (position, lazy) in on_host {
                data.read_floats.insert(position, lazy.to_data()?);
            }
            Ok(data)
        }
    }
}
