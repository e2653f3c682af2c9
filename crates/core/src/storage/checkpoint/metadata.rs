//! The free-form entries of a checkpoint's headers.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::gguf;
use crate::storage::region::Region;

#[derive(Clone)]
pub(super) struct Metadata(pub BTreeMap<String, Value>);

#[derive(Clone)]
pub(super) enum Value {
    Json(serde_json::Value),
    /// Left in the file until it is asked for, as a vocabulary is large.
    Gguf(Region),
}

impl Metadata {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let read = |value: &Value| match value {
            Value::Json(json) => T::deserialize(json).map_err(|error| error.to_string()),
            Value::Gguf(region) => {
                let value = gguf::read_value(region)?.deserialized();
                value.map_err(|ciborium::value::Error::Custom(cause)| cause)
            }
        };
        let value = self.0.get(key).map(read).transpose();
        value.map_err(|cause| format!("its metadata `{key}` cannot be read: {cause}"))
    }
}
