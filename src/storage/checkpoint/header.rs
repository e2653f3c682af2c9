//! Reads and checks the header of a safetensors or burnpack file.
//!
//! Those formats' own crates want the whole file mapped, and do not say which tensor is at fault.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use burn_backend::{BoolStore, DType};
use serde::Deserialize;

use super::{Element, StoredTensor};
use crate::Error;
use crate::storage::file::SourceFile;

/// Both formats set about this limit.
pub(super) const LARGEST_HEADER: u64 = 100 << 20;
pub(super) const LFS_POINTER: &[u8] = b"version https://git-lfs";
pub(super) const LFS_REMEDY: &str = "it is a Git LFS pointer and not the file; run `git lfs pull`";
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
    data_start: u64,
}

pub(super) fn read(path: &Path) -> Result<Vec<StoredTensor>, Error> {
    let file = SourceFile::open(path).map_err(|error| Error::checkpoint(path, error))?;
    let tensors = parse(&file).and_then(|header| header.place_in(&Arc::new(file)));
    tensors.map_err(|cause| Error::checkpoint(path, cause))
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
        _ => "it is neither safetensors nor burnpack",
    }
}

fn bytes_at(file: &SourceFile, offset: u64, len: u64) -> Result<Vec<u8>, String> {
    if len > LARGEST_HEADER {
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
    let mut values: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&bytes_at(file, 8, len)?)
            .map_err(|error| format!("its header is damaged: {error}"))?;
    values.remove("__metadata__");
    let entry = |(name, value)| match serde_json::from_value::<Entry<String>>(value) {
        Ok(entry) => Ok((name, entry.with_dtype(Element::named))),
        Err(error) => Err(format!("its header is damaged at `{name}`: {error}")),
    };
    Ok(Header {
        entries: values.into_iter().map(entry).collect::<Result<_, _>>()?,
        data_start: 8 + len,
    })
}

fn burnpack(file: &SourceFile, len: u64) -> Result<Header, String> {
    const METADATA_START: u64 = 10;
    #[derive(Deserialize)]
    struct Metadata {
        tensors: BTreeMap<String, Entry<DType>>,
    }

    let metadata: Metadata = ciborium::from_reader(&bytes_at(file, METADATA_START, len)?[..])
        .map_err(|error| format!("its header is damaged: {error}"))?;
    let usable = |dtype| match dtype {
        DType::Bool(BoolStore::U32) => Ok(Element::Burn(DType::U32)),
        dtype => Ok(Element::Burn(dtype)),
    };
    let entries =
        metadata.tensors.into_iter().map(|(name, entry)| (name, entry.with_dtype(usable)));
    let data_start = (METADATA_START + len).next_multiple_of(BURNPACK_ALIGNMENT);
    Ok(Header { entries: entries.collect(), data_start })
}

impl<T> Entry<T> {
    fn with_dtype<U>(self, change: impl Fn(T) -> U) -> Entry<U> {
        Entry { dtype: change(self.dtype), shape: self.shape, data_offsets: self.data_offsets }
    }
}

impl Header {
    fn place_in(self, file: &Arc<SourceFile>) -> Result<Vec<StoredTensor>, String> {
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
            Ok(StoredTensor {
                name: name.into(),
                shape,
                element: dtype,
                file: file.clone(),
                offset: self.data_start + start,
                len: end - start,
            })
        };
        let tensors = entries.into_iter().map(place).collect::<Result<_, _>>()?;
        // Bytes that have crept into the file would shift every tensor after them.
        match data_len - taken_to {
            0 => Ok(tensors),
            extra => Err(format!(
                "it has {extra} bytes more than its header accounts for; it is damaged"
            )),
        }
    }
}
