//! One layer's keys and values.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;

/// What is stored starts and ends at multiples of this. A GPU backend compiles and tunes its kernels
/// anew for other shapes, so shapes must seldom change.
pub(super) const GRANULE: usize = 128;
/// A layer with a window keeps this many older tokens, so that a sequence can be cut back a little
/// without being read again.
const SLACK: usize = 1024;

#[derive(Debug)]
pub(super) struct Layer<B: Backend> {
    pub window: Option<usize>,
    /// The first slot that it still holds.
    pub first: usize,
    /// Keys and values as `[kv_heads, capacity, head_size]`. Kernels write to them in place, so no
    /// clone may outlive a pass.
    pub stored: Option<[Tensor<B, 3>; 2]>,
    /// In the present pass.
    pub has_attended: bool,
}

impl<B: Backend> Layer<B> {
    pub fn new(window: Option<usize>) -> Self {
        Self { window, first: 0, stored: None, has_attended: false }
    }

    /// The shortest sequence, other than none, that it has the keys to continue.
    pub fn min_length(&self) -> usize {
        self.window.filter(|_| self.first > 0).map_or(0, |window| self.first + window - 1)
    }

    /// Takes the tensors out, with room for the slots `new`. Those tokens have positions from
    /// `first_position` on.
    pub fn take_with_room(
        &mut self,
        new: Range<usize>,
        first_position: usize,
        ([kv_heads, head_size], dtype): ([usize; 2], DType),
        device: &B::Device,
    ) -> [Tensor<B, 3>; 2] {
        assert!(first_position >= self.min_length(), "the window's keys for this token are gone");
        let capacity = self.stored.as_ref().map_or(0, |[keys, _]| {
            let [heads, capacity, size] = keys.dims();
            assert_eq!((heads, size, keys.dtype()), (kv_heads, head_size, dtype), "heads changed");
            capacity
        });
        if let Some(stored) = self.stored.take_if(|_| new.end <= self.first + capacity) {
            return stored;
        }
        let oldest =
            self.window.map_or(0, |it| first_position.saturating_sub(it.saturating_add(SLACK)));
        let first = self.first.max(oldest / GRANULE * GRANULE);
        // Room to spare keeps a sliding layer from moving at every pass.
        let spare = if first > 0 { (new.end - first) / 4 } else { 0 };
        let shape =
            [kv_heads, (new.end - first + spare).next_power_of_two().max(GRANULE), head_size];
        let (kept, mut old) = (new.start - first, self.stored.take().into_iter().flatten());
        let dropped = first - std::mem::replace(&mut self.first, first);
        [(); 2].map(|()| {
            let room = Tensor::zeros(shape, (device, dtype));
            match old.next().filter(|_| kept > 0) {
                Some(old) => {
                    room.slice_assign([0..kv_heads, 0..kept], old.narrow(1, dropped, kept))
                }
                None => room,
            }
        })
    }

    /// Moves the tokens in the slots `from` to those from `to` on.
    pub fn compact(&mut self, from: &Tensor<B, 1, Int>, to: usize) {
        let (from, to) = (from.clone() - self.first as i64, to - self.first);
        let compact = |stored: Tensor<B, 3>| {
            let moved = stored.clone().select(1, from.clone());
            let [kv_heads, count, _] = moved.dims();
            stored.slice_assign([0..kv_heads, to..to + count], moved)
        };
        self.stored = self.stored.take().map(|stored| stored.map(compact));
    }
}
