//! What a front end tells the runtime about a model.

use std::sync::Arc;

use crate::grouping::Demand;
use crate::storage::HostWeight;
use crate::tensor::DType;

pub struct GroupContents {
    pub name: String,
    /// Each with its path.
    pub weights: Vec<(String, Arc<HostWeight>)>,
    pub demand: Demand,
    /// The place among the weights of the one that can move in slices or tiles.
    pub divisible: Option<usize>,
}

pub struct ModelContents {
    pub name: String,
    pub groups: Vec<GroupContents>,
    /// The size of the weights that never leave the device, without padding and with it.
    pub kept_data_bytes: u64,
    pub kept_bytes: u64,
    /// The type that its quantized weights are expanded to.
    pub float: DType,
    pub has_native_storage: bool,
    pub unused_tensors: Vec<String>,
}
