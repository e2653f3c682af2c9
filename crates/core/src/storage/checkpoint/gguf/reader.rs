//! Reads the numbers, strings and arrays of a GGUF header, within limits and through one buffer.

use ciborium::Value;

use crate::storage::region::Region;

const MAX_HEADER: u64 = 256 << 20;
const MAX_NAME: u64 = 1 << 10;
/// Some files hold a whole `tokenizer.json` as one string.
const MAX_STRING: u64 = 64 << 20;
/// For one value, with all the arrays that are nested in it.
const MAX_ITEMS: u64 = 1 << 22;
const MAX_NESTING: usize = 8;
const BUFFER: u64 = 64 << 10;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) struct Reader {
    region: Region,
    position: u64,
    buffer: Vec<u8>,
    buffered_from: u64,
}

/// Parses a value that [`Reader::skip_value`] has passed over.
pub(in super::super) fn read_value(region: &Region) -> Result<Value, String> {
    let mut reader = Reader::new(region.clone());
    let kind = reader.u32()?;
    reader.value(kind, 0, &mut { MAX_ITEMS }, true)
}

impl Reader {
    pub fn new(region: Region) -> Self {
        Self { region, position: 0, buffer: Vec::new(), buffered_from: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(self.take(N as u64)?.try_into().expect("that many were taken"))
    }

    pub fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn count(&mut self, most: u64, of: &str) -> Result<u64, String> {
        let count = self.u64()?;
        let beyond = || format!("its header claims {count} {of}, of at most {most}; it is damaged");
        (count <= most).then_some(count).ok_or_else(beyond)
    }

    pub fn name(&mut self) -> Result<String, String> {
        let len = self.count(MAX_NAME, "bytes in a name")?;
        let name = String::from_utf8(self.take(len)?.to_vec());
        name.map_err(|_| "its header is damaged: a name is not UTF-8".to_owned())
    }

    /// Checks a type and its value, and keeps none of it.
    pub fn skip_value(&mut self) -> Result<(), String> {
        let kind = self.u32()?;
        self.value(kind, 0, &mut { MAX_ITEMS }, false).map(drop)
    }

    fn value(
        &mut self,
        kind: u32,
        depth: usize,
        items_left: &mut u64,
        keeps: bool,
    ) -> Result<Value, String> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            STRING => {
                let len = self.count(MAX_STRING, "bytes in a string")?;
                if !keeps {
                    return self.advance(len).map(|_| Value::Null);
                }
                str::from_utf8(self.take(len)?).map_err(|_| "a string is not UTF-8")?.into()
            }
            ARRAY if depth == MAX_NESTING => {
                return Err(format!("its arrays are nested more than {depth} deep; it is damaged"));
            }
            ARRAY => {
                let (kind, count) = (self.u32()?, self.count(*items_left, "items in an array")?);
                *items_left -= count;
                let mut items = Vec::new();
                for _ in 0..count {
                    let item = self.value(kind, depth + 1, items_left, keeps)?;
                    items.extend(keeps.then_some(item));
                }
                Value::Array(items)
            }
            _ => return Err(format!("its header is damaged: no value has the type {kind}")),
        })
    }

    /// Returns where it was.
    fn advance(&mut self, len: u64) -> Result<u64, String> {
        let end = self.position + len;
        if end > self.region.len() {
            return Err("it is truncated inside its header; download it again".to_owned());
        }
        if end > MAX_HEADER {
            return Err(format!("its header is over {MAX_HEADER} bytes long; it is damaged"));
        }
        Ok(std::mem::replace(&mut self.position, end))
    }

    fn take(&mut self, len: u64) -> Result<&[u8], String> {
        let start = self.advance(len)?;
        if self.position > self.buffered_from + self.buffer.len() as u64 {
            self.buffer.resize(len.max(BUFFER).min(self.region.len() - start) as usize, 0);
            self.region.read(start, &mut self.buffer).map_err(|error| error.to_string())?;
            self.buffered_from = start;
        }
        Ok(&self.buffer[(start - self.buffered_from) as usize..][..len as usize])
    }
}
