//! Reads and checks the header of a safetensors or burnpack file.
//!
//! Those formats' own crates want the whole file mapped, and do not say which tensor is at fault.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::entries::Entries;
use super::{Element, StoredTensor};
use crate::Error;
use crate::error::NewError;
use crate::storage::file::SourceFile;
use crate::storage::region::Region;
use crate::tensor::{BoolStore, DType};

/// Both formats set about this limit.
const MAX_HEADER: u64 = 100 << 20;
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const LFS_REMEDY: &str = "it is a Git LFS pointer and not the file; run `git lfs pull`";
const BURNPACK_MAGIC: &[u8] = b"NRUB";
const BURNPACK_ALIGNMENT: u64 = 256;

#[derive(Deserialize)]
struct Entry<T> {
    dtype: T,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

struct Header {
    entries: BTreeMap<String, Entry<Result<Element, String>>>,
    metadata: BTreeMap<String, Value>,
    data_start: u64,
}

pub(super) struct Contents {
    pub tensors: Vec<StoredTensor>,
    pub metadata: BTreeMap<String, Value>,
}

pub(super) fn read(path: &Path) -> Result<Contents, Error> {
    let file = SourceFile::open(path).map_err(|error| Error::checkpoint(path, error))?;
    let contents = parse(&file).and_then(|header| header.place_in(&file));
    contents.map_err(|cause| Error::checkpoint(path, cause))
}

/// Reads an index or a config.
pub(in crate::storage) fn read_text(path: &Path) -> Result<String, String> {
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    if !metadata.is_file() || metadata.len() > MAX_HEADER {
        return Err("it is too large for an index or a config, or is not a regular file".into());
    }
    let bytes = std::fs::read(path).map_err(|error| error.to_string())?;
    if bytes.starts_with(LFS_POINTER) {
        return Err(LFS_REMEDY.to_owned());
    }
    crate::text::decode(bytes).ok_or_else(|| "it is not text".to_owned())
}

fn parse(file: &SourceFile) -> Result<Header, String> {
    let start = bytes_at(file, 0, file.len().min(32))?;
    match (start.split_first_chunk(), start.strip_prefix(BURNPACK_MAGIC)) {
        (_, Some(&[1, 0, a, b, c, d, ..])) => {
            burnpack(file, u32::from_le_bytes([a, b, c, d]).into())
        }
        (Some((&len, [b'{' | b' ', ..])), None) => safetensors(file, u64::from_le_bytes(len)),
        _ => Err(diagnose(&start).to_owned()),
    }
}

fn diagnose(start: &[u8]) -> &'static str {
    match start {
        _ if start.starts_with(LFS_POINTER) => LFS_REMEDY,
        _ if start.len() < 10 => "it is empty or truncated; download it again",
        _ if start.starts_with(BURNPACK_MAGIC) => "it is in a version of burnpack other than 1",
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it is a PyTorch pickle, which cannot be read in place; load it through `PytorchStore`"
        }
        _ if start.starts_with(super::gguf::MAGIC) => {
            "it is GGUF, which no index can list; name it"
        }
        _ => "it is neither safetensors nor burnpack nor GGUF",
    }
}

fn bytes_at(file: &SourceFile, offset: u64, len: u64) -> Result<Vec<u8>, String> {
    if len > MAX_HEADER {
        return Err(format!(
            "its header claims {len} bytes, which is impossible; the file is damaged"
        ));
    }
    if offset + len > file.len() {
        return Err(format!("it is truncated inside its header of {len} bytes; download it again"));
    }
    let mut bytes = vec![0; len as usize];
    file.read(offset, &mut bytes).map_err(|error| error.to_string())?;
    Ok(bytes)
}

fn safetensors(file: &SourceFile, len: u64) -> Result<Header, String> {
    let Entries::<Value>(values) = serde_json::from_slice(&bytes_at(file, 8, len)?)
        .map_err(|error| format!("its header is damaged: {error}"))?;
    let mut values = BTreeMap::from_iter(values);
    let metadata = match values.remove("__metadata__") {
        Some(Value::Object(entries)) => entries.into_iter().collect(),
        _ => BTreeMap::new(),
    };
    let entry = |(name, value)| match serde_json::from_value::<Entry<String>>(value) {
        Ok(entry) => Ok((name, entry.with_dtype(Element::named))),
        Err(error) => Err(format!("its header is damaged at `{name}`: {error}")),
    };
    Ok(Header {
        entries: values.into_iter().map(entry).collect::<Result<_, _>>()?,
        metadata,
        data_start: 8 + len,
    })
}

fn burnpack(file: &SourceFile, len: u64) -> Result<Header, String> {
    const METADATA_START: u64 = 10;
    #[derive(Deserialize)]
    struct Metadata {
        tensors: Entries<Entry<DType>>,
    }

    let metadata: Metadata = ciborium::from_reader(&bytes_at(file, METADATA_START, len)?[..])
        .map_err(|error| format!("its header is damaged: {error}"))?;
    let usable = |dtype| match dtype {
        DType::Bool(BoolStore::U32) => Ok(Element::Plain(DType::U32)),
        dtype => Ok(Element::Plain(dtype)),
    };
    let entries =
        metadata.tensors.0.into_iter().map(|(name, entry)| (name, entry.with_dtype(usable)));
    let data_start = (METADATA_START + len).next_multiple_of(BURNPACK_ALIGNMENT);
    Ok(Header { entries: entries.collect(), metadata: BTreeMap::new(), data_start })
}

impl<T> Entry<T> {
    fn with_dtype<U>(self, change: impl Fn(T) -> U) -> Entry<U> {
        Entry { dtype: change(self.dtype), shape: self.shape, data_offsets: self.data_offsets }
    }
}

impl Header {
    fn place_in(self, file: &Arc<SourceFile>) -> Result<Contents, String> {
        let mut entries: Vec<_> = self.entries.into_iter().collect();
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let data_len = file.len().saturating_sub(self.data_start);
        let mut taken_to = 0;
        let place = |(name, Entry { dtype, shape, data_offsets: (start, end) }): (
            String,
            Entry<Result<Element, _>>,
        )| {
            let claim = || format!("`{name}` of shape {shape:?} cannot lie at {start}..{end}");
            // Zeros count as ones here, so that the shape's strides cannot overflow either.
            let room = shape.iter().try_fold(8u64, |product, &len| product.checked_mul(len.max(1)));
            if start > end || room.is_none_or(|room| isize::try_from(room).is_err()) {
                return Err(format!("its header is damaged: {}", claim()));
            }
            // A quantized tensor's size is checked when it is used.
            let unit =
                dtype.iter().map(|it| it.of_same_size()).find(|it| !matches!(it, DType::QFloat(_)));
            let size = unit.map(|unit| shape.iter().product::<u64>() * unit.size() as u64);
            if size.is_some_and(|size| size != end - start) || (start < taken_to && start < end) {
                return Err(format!("its header is damaged: {}", claim()));
            }
            if end > data_len {
                let lacking = end - data_len;
                return Err(format!(
                    "it is truncated, {lacking} bytes short of the end of `{name}`; download it again"
                ));
            }
            taken_to = taken_to.max(end);
            let shape = shape.iter().map(|&len| len as usize).collect::<Vec<_>>().into();
            let region = Region::new(file.clone(), self.data_start + start, end - start);
            Ok(StoredTensor::new(&name, shape, dtype, region))
        };
        let tensors = entries.into_iter().map(place).collect::<Result<_, _>>()?;
        // Bytes that have crept into the file would shift every tensor after them.
        match data_len - taken_to {
            0 => Ok(Contents { tensors, metadata: self.metadata }),
            extra => Err(format!(
                "it has {extra} bytes more than its header accounts for; it is damaged"
            )),
        }
    }
}
