//! Where a weight's bytes are stored, and how they are read there.

mod adapter;
mod changes;
mod checkpoint;
pub mod codec;
mod convert;
mod export;
mod extent;
mod file;
mod form;
mod host;
mod mapping;
mod mxfp4;
mod pages;
mod quota;
mod read_lease;
mod read_mode;
mod region;
mod replace;
mod save_guard;
mod slice;
mod snapshot;
mod store;
mod system;
mod weight;

pub use adapter::{Adapter, Factor, Layer};
pub use checkpoint::{
    Audit, Catalog, Checkpoint, DECLARATION, Element, Keyed, Scales, StoredTensor, Taken, names,
    refusal,
};
pub use export::{Exported, export, refuse_quantized};
pub use form::{Form, Part};
pub use host::{Host, HostAccess, HostAllocator};
pub use mapping::Mapping;
pub use pages::{HostBuffer, Pages, Pinning};
pub use quota::{Quota, Reservation};
pub use replace::replace_file;
pub use save_guard::SaveGuard;
pub use store::WeightStore;
pub use system::{HostMemory, available_memory, pinnable_memory};
pub use weight::{HostWeight, InMemory};
