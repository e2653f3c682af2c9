//! Lays each expert's matrices out in a slot, in the forms that they are stored in.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::{io, thread};

use crate::storage::codec::{Codec, Lossless};
use crate::storage::{Form, HostWeight};

/// Each matrix starts at a multiple of this.
const ALIGNMENT: usize = 128;
/// Page faults limit one thread to a small part of the speed of memory.
const READERS: usize = 8;

pub(super) struct Contents {
    parts: Vec<Part>,
    slot_bytes: usize,
}

/// One matrix of every expert.
struct Part {
    offset: usize,
    weights: Vec<Arc<HostWeight>>,
}

impl Contents {
    /// Each part is a stack, or a weight for each expert. Returns `None` unless a kernel can read
    /// every expert's matrix in the same way.
    pub fn new(
        parts: impl Iterator<Item = Vec<Arc<HostWeight>>>,
        experts: usize,
    ) -> io::Result<Option<Self>> {
        let mut contents = Self { parts: Vec::new(), slot_bytes: 0 };
        for mut weights in parts {
            if let [stack] = &weights[..] {
                if stack.form().is_quantized() || stack.form().granule(0) > 1 {
                    return Ok(None);
                }
                let slice = |index| Ok(Arc::new(stack.slice(0, index..index + 1)?));
                weights = (0..experts).map(slice).collect::<io::Result<_>>()?;
            }
            let form = weights[0].form();
            if form.is_quantized() || !weights.iter().all(|it| are_alike(form, it.form())) {
                return Ok(None);
            }
            let header = if min_exponent(form).is_some() { ALIGNMENT } else { 0 };
            let bytes = weights.iter().map(|it| it.form().byte_len()).max().unwrap_or(0);
            let offset = contents.slot_bytes + header;
            contents.slot_bytes = (offset + bytes).next_multiple_of(ALIGNMENT);
            contents.parts.push(Part { offset, weights });
        }
        Ok(Some(contents))
    }

    pub fn experts(&self) -> usize {
        self.parts[0].weights.len()
    }

    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    pub fn part(&self, index: usize) -> (usize, &Form) {
        (self.parts[index].offset, self.parts[index].weights[0].form())
    }

    /// Fills whole slots with the experts from `first` on.
    pub fn read(&self, first: usize, slots: &mut [u8]) -> io::Result<()> {
        let share = (slots.len() / self.slot_bytes).div_ceil(READERS);
        let read = |first: usize, slots: &mut [u8]| {
            let mut slots = (first..).zip(slots.chunks_mut(self.slot_bytes));
            slots.try_for_each(|(expert, slot)| self.read_one(expert, slot))
        };
        // Not on rayon's pool, whose threads may all be waiting for this bank.
        thread::scope(|scope| {
            let start = |(first, slots)| {
                thread::Builder::new().spawn_scoped(scope, move || read(first, slots))
            };
            let shares = (first..).step_by(share).zip(slots.chunks_mut(share * self.slot_bytes));
            let threads = Vec::from_iter(shares.map(start));
            threads.into_iter().try_for_each(|it| it?.join().unwrap_or_else(|it| resume_unwind(it)))
        })
    }

    fn read_one(&self, expert: usize, slot: &mut [u8]) -> io::Result<()> {
        self.parts.iter().try_for_each(|Part { offset, weights }| {
            let form = weights[expert].form();
            // This differs between experts, so a kernel finds it in the byte before the matrix.
            if let Some(exponent) = min_exponent(form) {
                slot[offset - 1] = exponent;
            }
            weights[expert].read_into(0, &mut slot[*offset..][..form.byte_len()])
        })
    }
}

fn min_exponent(form: &Form) -> Option<u8> {
    match form.codec()? {
        Codec::Lossless(Lossless { min_exponent, .. }) => Some(min_exponent),
        _ => None,
    }
}

fn are_alike(first: &Form, second: &Form) -> bool {
    let are_lossless = min_exponent(first).and(min_exponent(second)).is_some();
    first.layout == second.layout && (are_lossless || first.codec() == second.codec())
}
