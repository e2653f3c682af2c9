//! What the engine asks of whoever runs it, and the ids that both sides share.

/// Weights that move together. Ids are dense, and are reused once a group is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelId(pub u64);

/// A compute queue. Each thread has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream(pub u64);

/// One device allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u64);

/// Fences count up from 1 over all streams. One has *passed* when it and all before it have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FenceId(pub u64);

/// Copies count up from 1 and finish in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CopyId(pub u64);

/// Where a group lies on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub block: BlockId,
    pub offset: u64,
}

/// A step to carry out. Each is begun before the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate {
        block: BlockId,
        bytes: u64,
    },
    /// Mark the end of all that `stream` has been given so far.
    Fence {
        stream: Stream,
        fence: FenceId,
    },
    /// Queue a copy, which must not start until `after` has passed.
    Fill {
        copy: CopyId,
        group: GroupId,
        location: Location,
        after: FenceId,
    },
    /// Wait for `after` and `last_copy`, then return the block. The budget relies on this being
    /// finished before the next allocation.
    Free {
        block: BlockId,
        after: FenceId,
        last_copy: CopyId,
    },
}
