//! How much of a group one op needs on the device, and which matrices must run in tiles.

use crate::storage::Form;
use crate::tensor::DType;

/// For the smallest budget, a tile has this many rows or columns, or fewer if that would be more
/// than `SMALL_TILE` bytes.
const MIN_TILE_LINES: usize = 64;
/// Below this size, a tile's launch and fence cost more than its copy.
const SMALL_TILE: u64 = 1 << 20;
const MAX_TILE: u64 = 256 << 20;
/// Small tiles leave the planner most of the budget to keep others resident in.
const TILES_IN_A_BUDGET: u64 = 8;
/// One in use and two on their way.
const TILES_IN_A_WINDOW: u64 = 3;

/// A matrix that expands to more than this gets no scratch memory until an op expands it. With
/// kernels that read it as it is stored, none may ever do so.
pub const MAX_EXPANSION: u64 = 256 << 20;

/// Stored bytes on the device, and the memory that they are expanded into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub bytes: u64,
    pub scratch: u64,
}

impl Footprint {
    /// `float` is the type that a quantized weight is expanded to.
    pub fn of(form: &Form, float: DType) -> Self {
        Self { bytes: form.device_bytes(), scratch: form.scratch_bytes(float) }
    }

    pub fn total(self) -> u64 {
        self.bytes + self.scratch
    }

    /// A footprint that is enough for either of the two. Stored bytes and scratch memory are
    /// reserved separately, so each is the larger of its kind.
    pub fn or(self, other: Self) -> Self {
        Self { bytes: self.bytes.max(other.bytes), scratch: self.scratch.max(other.scratch) }
    }
}

/// The smallest part of a group that can move by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    #[default]
    Whole,
    /// Rows of a lookup table, which take none of the budget.
    Rows,
    /// A matrix moves whole if it fits, and otherwise in tiles.
    Tile(Footprint),
    /// One index of a stack's first axis, such as one expert.
    Slice(Footprint),
}

impl Unit {
    /// A matmul may want either axis of the matrix in tiles. One that is no larger than a tile
    /// stays whole.
    pub(super) fn tile_of(form: &Form, float: DType) -> Self {
        let shape = &form.layout.shape;
        let lines = |axis: usize, count: usize| {
            let len = count.next_multiple_of(form.granule(axis)).min(shape[axis]);
            Footprint::of(&form.narrowed(axis, len), float)
        };
        let longer = usize::from(shape[1] > shape[0]);
        let count = (SMALL_TILE / lines(longer, 1).total()) as usize;
        let tile = lines(longer, count.clamp(1, MIN_TILE_LINES)).or(lines(1 - longer, 1));
        if tile == Footprint::of(form, float) { Self::Whole } else { Self::Tile(tile) }
    }

    pub(super) fn slice_of(form: &Form, float: DType) -> Self {
        Self::Slice(Footprint::of(&form.narrowed(0, form.granule(0)), float))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub whole: Footprint,
    pub unit: Unit,
    /// Whether an unchanged model takes it whole, as only explicit ops can ask for less.
    pub is_whole_by_default: bool,
}

impl Demand {
    #[cfg(test)]
    pub fn whole(bytes: u64) -> Self {
        Self { whole: Footprint { bytes, scratch: 0 }, ..Self::default() }
    }

    /// What the smallest budget must hold.
    pub fn minimum(self) -> Footprint {
        match self.unit {
            Unit::Whole => self.whole,
            Unit::Rows => Footprint::default(),
            Unit::Tile(part) | Unit::Slice(part) => part,
        }
    }

    /// What the budget must hold if no matrix is to run in tiles, and no explicit op is used.
    pub fn untiled(self) -> Footprint {
        if self.is_whole_by_default || matches!(self.unit, Unit::Tile(_)) {
            self.whole
        } else {
            self.minimum()
        }
    }
}

/// Which groups are too large for the memory that they have. Tiles can round differently, so as
/// few matrices as possible get them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fit {
    room: u64,
    /// The memory for tiles, and for a table that serves as a matmul's operand. It equals `room`
    /// wherever that is known.
    tile_room: u64,
    /// The memory for the largest op that is expected.
    pub footprint: Footprint,
    /// The scratch memory that is set aside from the start.
    pub scratch: u64,
    smallest_tiled: u64,
}

impl Fit {
    /// `room` is the budget less the kept weights, where that is known.
    pub fn of(room: Option<u64>, demands: impl Iterator<Item = Demand>) -> Self {
        let (mut matrices, known_room) = (Vec::new(), room);
        let (room, footprint) = (room.unwrap_or(u64::MAX), Footprint::default());
        let mut fit =
            Self { room, tile_room: room, footprint, scratch: 0, smallest_tiled: u64::MAX };
        for demand in demands {
            fit.footprint = fit.footprint.or(demand.minimum());
            matrices.extend(matches!(demand.unit, Unit::Tile(_)).then_some(demand.whole));
        }
        fit.scratch = fit.footprint.scratch;
        matrices.sort_by_key(|whole| whole.total());
        for whole in matrices {
            if !fit.holds(whole) {
                return Self { smallest_tiled: whole.total(), ..fit };
            }
            fit.footprint = fit.footprint.or(whole);
            if whole.scratch <= MAX_EXPANSION {
                fit.scratch = fit.scratch.max(whole.scratch);
            }
        }
        // The automatic budget is then a window for the largest group, which leaves tables out.
        let window = TILES_IN_A_WINDOW * fit.footprint.bytes.max(SMALL_TILE);
        Self { tile_room: known_room.unwrap_or(window + fit.footprint.scratch), ..fit }
    }

    pub fn is_oversized(&self, demand: Demand) -> bool {
        match demand.unit {
            Unit::Whole => false,
            Unit::Tile(_) => demand.whole.total() >= self.smallest_tiled,
            Unit::Rows => self.footprint.or(demand.whole).total() > self.tile_room,
            Unit::Slice(_) => !self.holds(demand.whole),
        }
    }

    /// The length on `axis` of an oversized matrix's tiles. It only ever doubles or halves, so that
    /// a budget which moves a little leaves the tiles as they are.
    pub fn tile_length(&self, form: &Form, axis: usize, float: DType) -> usize {
        let suits = |&len: &usize| {
            let tile = Footprint::of(&form.narrowed(axis, len), float);
            let window = Footprint { bytes: TILES_IN_A_WINDOW * tile.bytes, ..tile };
            len < form.layout.shape[axis]
                && tile.total() <= (self.tile_room / TILES_IN_A_BUDGET).clamp(SMALL_TILE, MAX_TILE)
                && self.footprint.or(window).total() <= self.tile_room
        };
        let lengths = std::iter::successors(Some(form.granule(axis)), |len| Some(2 * len));
        lengths.take_while(suits).last().unwrap_or(form.granule(axis))
    }

    fn holds(&self, footprint: Footprint) -> bool {
        self.footprint.or(footprint).total() <= self.room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_that_fits_alone_is_tiled_if_anothers_scratch_leaves_it_no_room() {
        let unit = Unit::Tile(Footprint { bytes: 1, scratch: 2 });
        let matrix = |bytes, scratch| Demand {
            whole: Footprint { bytes, scratch },
            unit,
            ..Demand::default()
        };
        let demands = [matrix(30, 60), matrix(100, 0)];
        let tiled = |room| {
            let fit = Fit::of(Some(room), demands.into_iter());
            assert!(fit.footprint.total() <= room);
            demands.map(|it| fit.is_oversized(it))
        };
        assert_eq!([160, 159, 89].map(tiled), [[false, false], [false, true], [true, true]]);
    }
}
