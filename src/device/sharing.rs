//! Fences for the portable transport, which needs them once a second thread has its tensors.
//!
//! CubeCL on wgpu reuses a dropped tensor's memory while another stream's ops have yet to read it,
//! and Fusion can lose a tensor that one thread drops while another's queue names it.

use burn_backend::{Backend, StreamId};
use burn_offload_core::device::Fault;
use derive_new::new;
use parking_lot::Mutex;

use super::health::{self, Health};

#[derive(Clone, Copy, Default)]
enum Users {
    #[default]
    None,
    One(StreamId),
    Several,
}

#[derive(new)]
pub(super) struct Sharing<B: Backend> {
    device: B::Device,
    #[new(default)]
    users: Mutex<Users>,
}

impl<B: Backend> Sharing<B> {
    /// Call it before making or dropping a tensor. Returns whether there are several users.
    pub fn note_caller(&self) -> Result<bool, Fault> {
        let (mut users, caller) = (self.users.lock(), StreamId::current());
        match *users {
            Users::None => *users = Users::One(caller),
            Users::One(first) if first != caller => {
                *users = Users::Several;
                // The first thread's fences did not wait while it was the only one, so wait for its
                // ops now.
                self.wait_for(first)?;
            }
            _ => {}
        }
        Ok(matches!(*users, Users::Several))
    }

    pub fn fence(&self, stream: StreamId) -> Result<(), Fault> {
        if self.note_caller()? { self.wait_for(stream) } else { Ok(()) }
    }

    fn wait_for(&self, stream: StreamId) -> Result<(), Fault> {
        stream.executes(|| health::sync_quietly::<B>(&self.device))?;
        // A sync that has failed has not waited.
        Health::of::<B>(&self.device).check()
    }
}
