//! Reads and checks the headers of a GGUF file, or of a set that one was split into.
//!
//! The crates for the format hold all the metadata in memory and trust its counts.

mod reader;
mod types;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::metadata::{Metadata, Value};
use super::{Element, StoredTensor};
use crate::Error;
use crate::error::NewError;
use crate::storage::file::SourceFile;
use crate::storage::region::Region;
use reader::Reader;
pub(super) use reader::read_value;

pub(super) const MAGIC: &[u8] = b"GGUF";
/// The limit for tensors, and for entries of metadata, in each file.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_AXES: u32 = 8;
const DEFAULT_ALIGNMENT: u64 = 32;

pub(super) struct Set {
    pub files: Vec<PathBuf>,
    pub tensors: HashMap<String, StoredTensor>,
    pub metadata: Metadata,
}

/// Returns `None` if `path` is no GGUF file.
pub(super) fn open(path: &Path) -> Result<Option<Set>, Error> {
    let mut start = [0; MAGIC.len()];
    let opened = SourceFile::open(path).and_then(|file| file.read(0, &mut start));
    if opened.is_err() || start != MAGIC {
        return Ok(None);
    }
    let refuse = |cause| Error::checkpoint(path, cause);
    let given = read(path)?;
    let count = given.metadata.get::<u16>("split.count").map_err(refuse)?.unwrap_or(1);
    let (files, parts) = match count {
        0 | 1 => (vec![path.to_owned()], vec![given]),
        _ => {
            let files = names_of_set(path, count).map_err(refuse)?;
            let parts = files.iter().map(|file| read(file)).collect::<Result<_, _>>()?;
            (files, parts)
        }
    };
    let (mut tensors, mut first) = (HashMap::new(), None);
    for (index, Part { tensors: found, metadata }) in parts.into_iter().enumerate() {
        let refuse = |cause| Error::checkpoint(&files[index], cause);
        let number = |key| metadata.get::<usize>(key).map_err(refuse);
        if count > 1
            && [number("split.no")?, number("split.count")?] != [index, files.len()].map(Some)
        {
            return Err(refuse(format!(
                "it is not part {} of {count}; download it again",
                index + 1
            )));
        }
        for tensor in found {
            if let Some(other) = tensors.insert(tensor.name.to_string(), tensor) {
                return Err(refuse(format!("`{}` is in it twice", other.name)));
            }
        }
        first.get_or_insert(metadata);
    }
    let metadata = first.expect("a set has a file");
    match metadata.get::<usize>("split.tensors.count").map_err(refuse)? {
        Some(all) if count > 1 && all != tensors.len() => Err(refuse(format!(
            "its set should have {all} tensors and has {}; take all parts from one download",
            tensors.len()
        ))),
        _ => Ok(Some(Set { files, tensors, metadata })),
    }
}

fn names_of_set(path: &Path, count: u16) -> Result<Vec<PathBuf>, String> {
    let ending = format!("-of-{count:05}.gguf");
    let stem =
        path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending)?.rsplit_once('-'));
    let (stem, _) = stem.ok_or_else(|| {
        format!("it is one of {count} parts, so its name must end like `-00001{ending}`")
    })?;
    let find = |number| {
        let name = format!("{stem}-{number:05}{ending}");
        let file = path.with_file_name(&name);
        file.exists()
            .then_some(file)
            .ok_or(format!("its part `{name}` is missing; download that file"))
    };
    (1..=count).map(find).collect()
}

struct Part {
    tensors: Vec<StoredTensor>,
    metadata: Metadata,
}

/// What a header says of a tensor.
struct Entry {
    name: String,
    shape: Vec<u64>,
    element: Result<Element, String>,
    offset: u64,
}

fn read(path: &Path) -> Result<Part, Error> {
    let file = SourceFile::open(path).map_err(|error| Error::checkpoint(path, error))?;
    parse(&file).map_err(|cause| Error::checkpoint(path, cause))
}

fn parse(file: &Arc<SourceFile>) -> Result<Part, String> {
    let mut reader = Reader::new(Region::new(file.clone(), 0, file.len()));
    if reader.array::<4>()? != MAGIC {
        return Err("it is not GGUF; download it again".to_owned());
    }
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => {
            return Err("it is big-endian GGUF; download the little-endian file".to_owned());
        }
        other => return Err(format!("it is in version {other} of GGUF; only 2 and 3 can be read")),
    }
    let tensor_count = reader.count(MAX_ENTRIES, "tensors")?;
    let mut values = BTreeMap::new();
    for _ in 0..reader.count(MAX_ENTRIES, "metadata entries")? {
        let (key, start) = (reader.name()?, reader.position());
        reader.skip_value().map_err(|cause| format!("{cause} (at `{key}`)"))?;
        let value = Value::Gguf(Region::new(file.clone(), start, reader.position() - start));
        if values.insert(key.clone(), value).is_some() {
            return Err(format!("its header is damaged: `{key}` is in it twice"));
        }
    }
    let metadata = Metadata(values);
    let entries = (0..tensor_count).map(|_| entry(&mut reader)).collect::<Result<_, _>>()?;
    let alignment = metadata.get::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, u64::from);
    if !alignment.is_power_of_two() {
        return Err(format!(
            "its header is damaged: its alignment of {alignment} is no power of two"
        ));
    }
    let tensors = place(entries, file, reader.position().next_multiple_of(alignment), alignment)?;
    Ok(Part { tensors, metadata })
}

fn entry(reader: &mut Reader) -> Result<Entry, String> {
    let (name, axes) = (reader.name()?, reader.u32()?);
    if axes > MAX_AXES {
        return Err(format!(
            "its header is damaged: `{name}` has {axes} axes, of at most {MAX_AXES}"
        ));
    }
    let mut shape = (0..axes).map(|_| reader.u64()).collect::<Result<Vec<_>, _>>()?;
    // GGUF lists the innermost axis first.
    shape.reverse();
    Ok(Entry { name, shape, element: types::element(reader.u32()?), offset: reader.u64()? })
}

impl Entry {
    /// Returns `None` if its type is unknown.
    fn byte_len(&self) -> Result<Option<u64>, String> {
        let Self { name, shape, element, .. } = self;
        // Zeros count as ones here, so that the shape's strides cannot overflow either.
        let room = shape.iter().try_fold(8u64, |product, &len| product.checked_mul(len.max(1)));
        if room.is_none_or(|room| isize::try_from(room).is_err()) {
            return Err(format!("its header is damaged: `{name}` cannot have the shape {shape:?}"));
        }
        let (elements, width) = (shape.iter().product::<u64>(), *shape.last().unwrap_or(&1));
        match element {
            Ok(Element::Blocks(kind)) if !width.is_multiple_of(kind.elements.into()) => {
                Err(format!(
                    "its header is damaged: `{name}` has rows of {width}, which are no whole blocks \
                 of {kind:?}"
                ))
            }
            Ok(Element::Blocks(kind)) => Ok(Some(kind.bytes_of(elements as usize) as u64)),
            _ => Ok(element.as_ref().ok().map(|it| elements * it.of_same_size().size() as u64)),
        }
    }
}

/// Tensors follow one another with only padding between, which shows a wrong shape or type.
fn place(
    mut entries: Vec<Entry>,
    file: &Arc<SourceFile>,
    data_start: u64,
    alignment: u64,
) -> Result<Vec<StoredTensor>, String> {
    entries.sort_by_key(|entry| entry.offset);
    let data_len = file.len().saturating_sub(data_start);
    let (mut tensors, mut end) = (Vec::new(), 0u64);
    for (index, entry @ Entry { name, shape, element, offset }) in entries.iter().enumerate() {
        let expected = end.next_multiple_of(alignment);
        if *offset != expected {
            let before = index.checked_sub(1).map_or("the header", |it| &entries[it].name);
            return Err(format!(
                "its header is damaged: `{name}` lies at {offset}, where `{before}` ends at {expected}"
            ));
        }
        let next = entries.get(index + 1).map_or(data_len, |next| next.offset);
        let len = entry.byte_len()?.unwrap_or(next.saturating_sub(*offset));
        end = offset + len;
        if end > data_len {
            let lacking = end - data_len;
            return Err(format!(
                "it is truncated, {lacking} bytes short of the end of `{name}`; download it again"
            ));
        }
        let shape = Vec::from_iter(shape.iter().map(|&len| len as usize)).into();
        let region = Region::new(file.clone(), data_start + offset, len);
        tensors.push(StoredTensor::new(name, shape, element.clone(), region));
    }
    match data_len.saturating_sub(end.next_multiple_of(alignment)) {
        0 => Ok(tensors),
        extra => {
            Err(format!("it has {extra} bytes more than its header accounts for; it is damaged"))
        }
    }
}
