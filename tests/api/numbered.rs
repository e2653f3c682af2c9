//! A CPU backend with any number of devices, as Burn's own CPU backends have only one. It
//! also keeps a list of the ops that it is given.

use std::cell::RefCell;

use burn::tensor::backend::{DeviceId, DeviceOps, ExecutionError};
use burn::tensor::{DType, Shape, TensorData};
use burn_backend::DTypeUsageSet;
use burn_flex::Flex;
use burn_ir::{BackendIr, OperationIr, TensorId, TensorIr};
use burn_router::{
    BackendRouter, MultiBackendBridge, RouterTensor, Runner, RunnerChannel, RunnerClient,
};
use burn_std::future::DynFut;

pub type Numbered = BackendRouter<Channel>;

/// This card's backend goes by Fusion's name.
pub const FUSING: Card = Card(9);

thread_local! {
    static OPS: RefCell<Vec<OperationIr>> = const { RefCell::new(Vec::new()) };
}

/// This thread's ops since the last call.
pub fn take_ops() -> Vec<OperationIr> {
    OPS.take()
}

type Handle = <Flex as BackendIr>::Handle;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Card(pub u16);

impl burn::tensor::backend::Device for Card {
    fn from_id(id: DeviceId) -> Self {
        Self(id.index_id)
    }

    fn to_id(&self) -> DeviceId {
        DeviceId::new(0, self.0)
    }
}

impl DeviceOps for Card {}

#[derive(Clone)]
pub struct Channel;

impl RunnerChannel for Channel {
    type Device = Card;
    type Bridge = Self;
    type Client = Client;
    type FloatElem = f32;
    type IntElem = i32;
    type BoolElem = bool;

    fn name(card: &Card) -> String {
        if *card == FUSING { "fusion<numbered>" } else { "numbered" }.to_owned()
    }

    fn init_client(card: &Card) -> Client {
        Client { card: *card, runner: Runner::new(Default::default()) }
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &Client) -> Handle {
        client.runner.get_tensor_handle(tensor)
    }

    fn register_tensor(
        client: &Client,
        handle: Handle,
        shape: Shape,
        dtype: DType,
    ) -> RouterTensor<Client> {
        client.runner.register_tensor(handle, shape, dtype, client.clone())
    }
}

impl MultiBackendBridge for Channel {
    type TensorHandle = Handle;
    type Device = Card;

    fn change_backend_float(tensor: Handle, _: Shape, _: &Card) -> Handle {
        tensor
    }

    fn change_backend_int(tensor: Handle, _: Shape, _: &Card) -> Handle {
        tensor
    }

    fn change_backend_bool(tensor: Handle, _: Shape, _: &Card) -> Handle {
        tensor
    }
}

/// Each has tensors of its own, so an op on another card's tensor panics.
#[derive(Clone)]
pub struct Client {
    card: Card,
    runner: Runner<Flex>,
}

impl RunnerClient for Client {
    type Device = Card;

    fn register_op(&self, op: OperationIr) {
        OPS.with_borrow_mut(|ops| ops.push(op.clone()));
        self.runner.register_op(op);
    }

    fn read_tensor_async(&self, tensor: TensorIr) -> DynFut<Result<TensorData, ExecutionError>> {
        self.runner.read_tensor_async(tensor)
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        self.runner.sync()
    }

    fn create_empty_handle(&self) -> TensorId {
        self.runner.create_empty_handle()
    }

    fn register_tensor_data(&self, data: TensorData) -> RouterTensor<Self> {
        let TensorIr { id, shape, dtype, .. } = self.runner.register_tensor_data_desc(data);
        RouterTensor::new(id, shape, dtype, self.clone())
    }

    fn device(&self) -> Card {
        self.card
    }

    fn seed(&self, seed: u64) {
        self.runner.seed(seed);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.runner.dtype_usage(dtype)
    }
}
