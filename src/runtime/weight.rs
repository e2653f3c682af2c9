//! A weight that rests on the host.

use std::io;
use std::sync::{Arc, OnceLock};

use burn_backend::{Backend, TensorPrimitive};
use parking_lot::Mutex;

use super::Runtime;
use super::models::GroupClaim;
use super::rayon_pool::without_stealing;
use crate::storage::{Axes, Form, HostWeight};
use crate::transport::{arrange, upload};

/// A weight's place in a runtime.
pub(crate) struct Home<B: Backend> {
    pub(super) group: Arc<GroupClaim<B>>,
    /// From the start of the group.
    pub(super) offset: u64,
    pub(super) form: Form,
    pub(super) scratch_bytes: u64,
    pub path: Arc<str>,
}

impl<B: Backend> Home<B> {
    pub(super) fn runtime(&self) -> &Runtime<B> {
        &self.group.model.runtime
    }

    pub fn shares_runtime_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.runtime(), other.runtime())
    }

    /// Whether the weight's device memory is reused under any tensor that still points to it.
    pub fn is_overwritten_in_place(&self) -> bool {
        self.runtime().transport.copies_in_place()
    }

    /// Whether fetching `bytes` of rows on the host beats bringing the weight's group in.
    pub fn prefers_lookup(&self, bytes: u64) -> bool {
        // On the device, a packed table would be expanded whole for each lookup.
        if self.form.codec().is_some() {
            return true;
        }
        let runtime = self.runtime();
        let mut state = runtime.state.lock();
        let group_bytes = state.groups[&self.group.id].spec.bytes;
        let is_cheaper = runtime.transport.lookup_cost(bytes) < group_bytes;
        !state.engine.is_on_device_or_resident(self.group.id)
            && (is_cheaper || group_bytes > state.engine.budget())
    }

    pub fn count_lookup(&self, bytes: u64) {
        let totals = &mut self.runtime().state.lock().totals;
        totals.lookups += 1;
        totals.streamed_bytes += bytes;
    }

    /// Counts a short-lived copy of the weight outside the budget.
    pub fn count_temporary_copy(&self) {
        self.runtime().state.lock().totals.temporary_copies += 1;
    }
}

pub(crate) struct Weight<B: Backend> {
    host: Arc<HostWeight>,
    device: B::Device,
    home: OnceLock<Home<B>>,
    /// A tensor that is loaded but joins no model, such as a plain field, becomes an ordinary
    /// resident one when it is first used.
    homeless_copy: Mutex<Option<TensorPrimitive<B>>>,
}

impl<B: Backend> Weight<B> {
    pub fn new(host: HostWeight, device: &B::Device) -> Self {
        let (host, device) = (Arc::new(host), device.clone());
        Self { host, device, home: OnceLock::new(), homeless_copy: Mutex::new(None) }
    }

    pub fn host(&self) -> &Arc<HostWeight> {
        &self.host
    }

    pub fn device(&self) -> &B::Device {
        &self.device
    }

    pub fn home(&self) -> Option<&Home<B>> {
        self.home.get()
    }

    /// The first home wins. Clones of a model share weights, and each can use the other's.
    pub(super) fn settle(&self, home: Home<B>) {
        let _ = self.home.set(home);
        *self.homeless_copy.lock() = None;
    }

    pub fn path(&self) -> &str {
        self.home().map_or("a loaded tensor", |home| &*home.path)
    }

    /// An ordinary tensor with the weight's values, as stored.
    pub fn upload(&self, device: &B::Device) -> io::Result<TensorPrimitive<B>> {
        Ok(upload(self.host.to_data()?, device))
    }

    /// For an op that the runtime cannot serve: the weight has no home, or has been moved.
    pub fn upload_for_op(&self, device: &B::Device, axes: &Axes) -> TensorPrimitive<B> {
        let upload = || {
            // Unpacking uses rayon, and a stolen op on this weight would wait for its lock.
            let uploaded = without_stealing(|| self.upload(device));
            uploaded.unwrap_or_else(|error| {
                panic!("could not bring `{}` onto the device: {error}", self.path())
            })
        };
        let stored = match self.home() {
            None if *device == self.device => {
                self.homeless_copy.lock().get_or_insert_with(upload).clone()
            }
            home => {
                home.inspect(|home| home.count_temporary_copy());
                upload()
            }
        };
        arrange::<B>(stored, axes)
    }
}
