//! Amounts of memory, as people write them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Error;

const BINARY_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
/// Below this, a number without a unit is more likely a forgotten `GiB` or `MiB` than bytes.
const MIN_BARE_NUMBER: u64 = 1 << 20;
const MILLION: u64 = 1_000_000;

/// An amount of memory: a number of bytes, or a share of the device's or the host's memory.
///
/// | Written | Means |
/// |---|---|
/// | `4GiB`, `1.5 gib`, `4g`, `512M` | powers of 1024 |
/// | `4 GB`, `512mb` | powers of 1000 |
/// | `4096B`, or a bare number from 1048576 up | bytes |
/// | `50%` | half of the card, or for a host budget half of RAM |
///
/// ```
/// # use burn_offload_core::{Error, MemorySize};
/// assert_eq!("1.5GiB".parse::<MemorySize>()?, MemorySize::bytes(3 << 29));
/// assert!("4".parse::<MemorySize>().is_err());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemorySize(Amount);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Amount {
    Bytes(u64),
    Millionths(u64),
}

impl MemorySize {
    /// An exact number of bytes.
    pub const fn bytes(bytes: u64) -> Self {
        Self(Amount::Bytes(bytes))
    }

    /// The number of bytes, unless this is a percentage.
    pub const fn as_bytes(self) -> Option<u64> {
        match self.0 {
            Amount::Bytes(bytes) => Some(bytes),
            Amount::Millionths(_) => None,
        }
    }

    /// Rounds up by at most 1%, to a size that is short to write.
    pub(crate) fn at_least(bytes: u64) -> Self {
        let unit = 1024u64.pow((bytes / 100).max(1).ilog(1024));
        Self::bytes(bytes.next_multiple_of(unit))
    }

    /// Returns `None` for a percentage of an unknown total.
    pub(crate) fn resolve(self, total: Option<u64>) -> Option<u64> {
        match self.0 {
            Amount::Bytes(bytes) => Some(bytes),
            Amount::Millionths(share) => {
                Some((u128::from(total?) * u128::from(share) / u128::from(MILLION)) as u64)
            }
        }
    }
}

fn parse(text: &str) -> Result<Amount, &'static str> {
    let text = text.trim();
    let number_end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = (&text[..number_end], text[number_end..].trim_start());
    if unit.starts_with(',') {
        return Err("a comma could mark decimals or thousands; write `1.5GiB` or `1500MiB`");
    }
    if text.starts_with('-') {
        return Err("it is negative");
    }
    let times = |factor: u64| scale(number, factor);
    let lowercase = unit.to_ascii_lowercase();
    let mut letters = lowercase.chars();
    let power = letters.next().and_then(|prefix| "kmgt".find(prefix)).map(|at| at as u32 + 1);
    match (power, letters.as_str()) {
        _ if unit == "%" => match times(MILLION / 100)? {
            share @ ..=MILLION => Ok(Amount::Millionths(share)),
            _ => Err("a share cannot exceed 100%"),
        },
        _ if unit.is_empty() => match times(1)? {
            bytes @ MIN_BARE_NUMBER.. => Ok(Amount::Bytes(bytes)),
            _ => Err("it has no unit; add one, as in `4GiB`, `512MiB`, `4096B` or `50%`"),
        },
        _ if ["b", "byte", "bytes"].contains(&&*lowercase) => times(1).map(Amount::Bytes),
        (Some(_), "b") if unit.ends_with('b') && unit != lowercase => {
            Err("a capital and a small `b` mean bits; write `GB`, `GiB`, `MB` or `MiB` for bytes")
        }
        (Some(power), "b") => times(1000u64.pow(power)).map(Amount::Bytes),
        (Some(power), "" | "i" | "ib") => times(1024u64.pow(power)).map(Amount::Bytes),
        _ => Err("write a number and a unit, as in `4GiB`, `4 GB`, `512MiB` or `50%`"),
    }
}

/// Multiplies a decimal number exactly, and rounds down.
fn scale(number: &str, factor: u64) -> Result<u64, &'static str> {
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    if decimals.contains('.') || whole.len() + decimals.len() == 0 {
        return Err("it must begin with a number, as in `4GiB` or `1.5GiB`");
    }
    let scaled = || {
        let digits: u128 = format!("{whole}{decimals}").parse().ok()?;
        let divisor = 10u128.checked_pow(decimals.len().try_into().ok()?)?;
        u64::try_from(digits.checked_mul(factor.into())? / divisor).ok()
    };
    scaled().ok_or("the number is too large")
}

impl FromStr for MemorySize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map(Self).map_err(|cause| Error::InvalidSize { text: text.to_owned(), cause })
    }
}

/// Exact, so that it parses back to the same size.
impl fmt::Display for MemorySize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Amount::Bytes(bytes) => {
                let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
                write!(f, "{}{}", bytes >> (10 * power), BINARY_UNITS[power as usize])
            }
            Amount::Millionths(share) => write!(f, "{}%", share as f64 / (MILLION / 100) as f64),
        }
    }
}

impl Serialize for MemorySize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for MemorySize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Binary formats cannot say what comes next, and only ever hold the string.
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(SizeVisitor),
            false => deserializer.deserialize_str(SizeVisitor),
        }
    }
}

struct SizeVisitor;

impl de::Visitor<'_> for SizeVisitor {
    type Value = MemorySize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a size such as "4GiB" or "50%""#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<MemorySize, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<MemorySize, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<MemorySize, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<MemorySize, E> {
        self.visit_str(&number.to_string())
    }
}

/// Shows a byte count rounded for reading.
pub struct Rounded(pub u64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024).min(4);
        let value = self.0 as f64 / 1024u64.pow(power) as f64;
        let decimals = if power == 0 {
            0
        } else if value < 10.0 {
            2
        } else {
            1
        };
        f.pad(&format!("{value:.decimals$} {}", BINARY_UNITS[power as usize]))
    }
}

/// A round size that is no less than `bytes`.
pub fn size_of_at_least(bytes: u64) -> MemorySize {
    MemorySize::at_least(bytes)
}
