//! ComfyUI's note on how a layer is quantized, which is a tensor beside its weight or an entry in
//! the file's header.

use std::collections::HashMap;

use serde_json::Value;

use super::quantization::{Quantization, ROTATION, is_set};
use super::{Element, StoredTensor};
use crate::storage::codec::hadamard::GROUPS;
use crate::tensor::DType;

/// The name of the tensor.
pub(super) const NOTE: &str = "comfy_quant";
const MAX_NOTE_BYTES: u64 = 1 << 16;
const FORMATS: [&str; 3] = ["float8_e4m3fn", "float8_e5m2", "int8_tensorwise"];
const DEFAULT_GROUP: usize = 256;

/// Returns `None` if it is not JSON.
pub(super) fn read_note(tensor: &StoredTensor) -> Option<Value> {
    (tensor.region.len() <= MAX_NOTE_BYTES).then_some(())?;
    serde_json::from_slice(&tensor.bytes().ok()?).ok()
}

/// Marks the int8 matrices whose notes say that they are rotated. `tensors` are by their names.
pub(super) fn mark_rotated(tensors: &mut HashMap<String, StoredTensor>, header: &Quantization) {
    let rotation_of = |(name, tensor): (&String, &StoredTensor)| {
        let is_int8 = tensor.element == Ok(Element::Plain(DType::I8)) && tensor.shape.len() == 2;
        let module = name.strip_suffix(".weight").filter(|_| is_int8)?;
        let beside = tensors.get(&format!("{module}.{NOTE}")).and_then(read_note);
        let group = beside.iter().chain(header.note_on(module)).find_map(group_of)?;
        Some((name.clone(), group))
    };
    for (name, group) in Vec::from_iter(tensors.iter().filter_map(rotation_of)) {
        tensors.entry(name).and_modify(|it| it.rotation = Some(group));
    }
}

/// What is wrong with a note, if anything is. `rotation` is the one that is undone for its weight.
pub(super) fn objection(note: &Value, rotation: Option<usize>) -> Option<String> {
    let is_known = |format: &Value| format.as_str().is_some_and(|it| FORMATS.contains(&it));
    if !note.is_object() {
        return (!is_known(note)).then(|| format!("says {note}"));
    }
    settings(note).filter(|(_, value)| is_set(value)).find_map(|(key, value)| match key {
        "format" if is_known(value) => None,
        "convrot" if rotation.is_some() && rotation == group_of(note) => None,
        // The second matters only with `convrot` itself.
        "full_precision_matrix_mult" | "convrot_groupsize" => None,
        _ if ROTATION.is_match(key) => Some(format!(
            "says that the weight is rotated (`{key}`), and only ConvRot in int8 with groups of \
             16, 64, 256 or 1024 can be undone"
        )),
        _ => Some(format!("has {value} as `{key}`")),
    })
}

fn group_of(note: &Value) -> Option<usize> {
    let setting = |name| settings(note).find(|(key, _)| *key == name).map(|it| it.1);
    setting("convrot").filter(|it| is_set(it))?;
    let is_meant = |&group: &usize| match setting("convrot_groupsize") {
        Some(size) => *size == group,
        None => group == DEFAULT_GROUP,
    };
    GROUPS.into_iter().find(is_meant)
}

/// Some writers put them under `params`.
fn settings(note: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let entries = [note, &note["params"]].into_iter().filter_map(Value::as_object).flatten();
    entries.map(|(key, value)| (&**key, value)).filter(|it| it.0 != "params" || !it.1.is_object())
}
