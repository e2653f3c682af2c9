//! Sorts a model's weights into those that are kept on the device and groups that can leave it.

use std::collections::HashMap;
use std::slice;

use super::{Demand, Grouping, Patterns, Unit, WeightInfo, originals, parent};
use crate::Error;
use crate::runtime::Requirements;
use crate::tensor::DType;

/// Small weights are kept if they take at most this part of the budget.
const SMALL_SHARE_DIVISOR: u64 = 4;

pub struct Group {
    pub name: String,
    /// Indices into the list of weights.
    pub members: Vec<usize>,
    pub demand: Demand,
    /// The place among the members of the one that can move in slices or tiles.
    pub divisible: Option<usize>,
}

#[derive(Default)]
pub struct Arrangement {
    /// Indices into the list of weights. Tied entries appear only as their original.
    pub kept: Vec<usize>,
    pub kept_bytes: u64,
    pub groups: Vec<Group>,
}

impl Arrangement {
    /// What the budget must cover once this model has joined `others`.
    pub fn joining(&self, others: &Requirements) -> Requirements {
        others.and(self.kept_bytes, self.demands())
    }

    /// Each group's demand, with its name.
    pub(crate) fn demands(&self) -> impl Iterator<Item = (Demand, &str)> + Clone {
        self.groups.iter().map(|group| (group.demand, &*group.name))
    }
}

/// The two ways to arrange a model: with its small weights kept, and with them streaming.
pub struct Choices {
    keeping: Arrangement,
    streaming: Arrangement,
    are_whole_by_default: bool,
}

impl Choices {
    /// `keep_resident` has patterns for weights that never leave the device. `float` is the type
    /// that quantized weights are expanded to. With `is_copied_out`, every weight needs scratch.
    pub fn new(
        entries: &[&WeightInfo],
        grouping: &Grouping,
        keep_resident: &[String],
        float: DType,
        is_copied_out: bool,
    ) -> Result<Self, Error> {
        let keep = Patterns::new(keep_resident, entries.iter().map(|it| &*it.path))?;
        let mut roles: Vec<_> = entries.iter().copied().map(Role::of).collect();
        for entry in entries {
            let role = &mut roles[entry.original];
            if keep.cover(&entry.path) {
                *role = Role::Kept;
            } else if *role == Role::Table && !entry.is_table {
                // This table is tied to a weight that ops use whole, such as a head.
                *role = Role::Large;
            }
        }
        let blocks = blocks(entries, grouping)?;
        let sorter = Sorter { entries, grouping, float, is_copied_out, roles, blocks };
        let are_whole_by_default = entries.iter().any(|it| it.is_whole_by_default);
        Ok(Self { keeping: sorter.sort(true), streaming: sorter.sort(false), are_whole_by_default })
    }

    /// The least that an unchanged model stays within.
    pub fn smallest_budget(&self, others: &Requirements) -> u64 {
        let needs = |arrangement: &Arrangement| match arrangement.joining(others) {
            joined if self.are_whole_by_default => joined.kept_bytes + joined.untiled.total(),
            joined => joined.smallest_budget(),
        };
        needs(&self.keeping).min(needs(&self.streaming))
    }

    /// Keeps the small weights on the device, unless the budget is too tight or a matrix would then
    /// need tiles. If neither arrangement fits, picks the one that needs less.
    pub fn pick(self, others: &Requirements) -> Arrangement {
        let Some(budget) = others.budget else { return self.keeping };
        let needs = [&self.keeping, &self.streaming].map(|it| it.joining(others));
        let avoids_tiles = needs.iter().any(|it| it.kept_bytes + it.untiled.total() <= budget);
        let [(keeping_needs, scratch), (streaming_needs, _)] = needs.map(|it| {
            let footprint = if avoids_tiles { it.untiled } else { it.minimum };
            (it.kept_bytes + footprint.total(), footprint.scratch)
        });
        let room = budget.saturating_sub(others.kept_bytes + scratch);
        let small_bytes = self.keeping.kept_bytes - self.streaming.kept_bytes;
        let group_bytes: u64 = self.keeping.groups.iter().map(|it| it.demand.whole.bytes).sum();
        let is_cheap = small_bytes <= room / SMALL_SHARE_DIVISOR
            || self.keeping.kept_bytes + group_bytes <= room;
        let keeps = match (keeping_needs <= budget, streaming_needs <= budget) {
            (true, true) => is_cheap,
            _ => keeping_needs <= streaming_needs,
        };
        if keeps { self.keeping } else { self.streaming }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Kept,
    Small,
    Large,
    Table,
    /// Several matrices in one tensor, of which an op may want only some.
    Stack,
}

impl Role {
    fn of(entry: &WeightInfo) -> Self {
        let Some(form) = &entry.form else { return Self::Kept };
        if entry.is_small() {
            Self::Small
        // Burn dequantizes all of a tensor for a lookup or a slice.
        } else if form.is_quantized() {
            Self::Large
        } else if entry.is_table {
            Self::Table
        } else if entry.shape.len() > 2 && entry.shape[0] > 1 && !entry.is_filter {
            Self::Stack
        } else {
            Self::Large
        }
    }
}

/// What the members of a group have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Alone(&'a str),
    Module(&'a str),
    /// The first of its blocks.
    Blocks(&'a str),
}

struct Sorter<'a> {
    entries: &'a [&'a WeightInfo],
    grouping: &'a Grouping,
    float: DType,
    is_copied_out: bool,
    roles: Vec<Role>,
    /// For each entry, the first block of the run of blocks that it is in.
    blocks: Vec<Option<&'a str>>,
}

impl Sorter<'_> {
    fn sort(&self, keeps_small: bool) -> Arrangement {
        // A bias must be copied with its matrix, since one op needs both.
        let mut first_large = HashMap::new();
        for (_, entry) in originals(self.entries).filter(|it| self.roles[it.0] == Role::Large) {
            first_large.entry(parent(&entry.path)).or_insert(&*entry.path);
        }

        let mut arrangement = Arrangement::default();
        let mut group_of = HashMap::new();
        for (index, entry) in originals(self.entries) {
            let (role, path, module) = (self.roles[index], &*entry.path, parent(&entry.path));
            let is_kept = role == Role::Kept || (role == Role::Small && keeps_small);
            if is_kept {
                arrangement.kept.push(index);
                arrangement.kept_bytes += entry.device_bytes;
                continue;
            }
            let key = match (role, self.blocks[index], self.grouping) {
                (Role::Table | Role::Stack, ..) | (Role::Large, _, Grouping::Auto) => {
                    Key::Alone(path)
                }
                (_, _, Grouping::Auto) => {
                    first_large.get(module).map_or(Key::Module(module), |&path| Key::Alone(path))
                }
                (_, Some(block), _) => Key::Blocks(block),
                (_, None, _) => Key::Module(module),
            };
            let groups = &mut arrangement.groups;
            let group = *group_of.entry(key).or_insert_with(|| {
                let (Key::Alone(name) | Key::Module(name) | Key::Blocks(name)) = key;
                let name = if name.is_empty() { path } else { name }.to_owned();
                let (members, demand) = Default::default();
                groups.push(Group { name, members, demand, divisible: None });
                groups.len() - 1
            });
            groups[group].members.push(index);
        }
        arrangement.groups.iter_mut().for_each(|group| self.measure(group));
        arrangement
    }

    fn measure(&self, Group { members, demand, divisible, .. }: &mut Group) {
        let (mut large, mut vector_scratch) = (Vec::new(), 0);
        for (place, &index) in members.iter().enumerate() {
            let form = self.entries[index].form.as_ref().expect("a weight without a form is kept");
            let scratch = form.op_bytes(self.float, self.is_copied_out);
            demand.whole.bytes += form.device_bytes();
            if self.roles[index] == Role::Small {
                vector_scratch += scratch;
            } else {
                demand.whole.scratch = demand.whole.scratch.max(scratch);
                large.push((place, self.roles[index], form));
            }
        }
        // An op takes one matrix, and perhaps vectors with it.
        demand.whole.scratch += vector_scratch;
        demand.is_whole_by_default = self.entries[members[0]].is_whole_by_default;

        let [(place, role, form)] = large[..] else { return };
        demand.unit = match role {
            Role::Table => Unit::Rows,
            Role::Stack => Unit::slice_of(form, self.float),
            _ if form.layout.shape.len() == 2 && !form.is_quantized() => {
                Unit::tile_of(form, self.float)
            }
            _ => Unit::Whole,
        };
        *divisible = (demand.unit != Unit::Whole).then_some(place);
    }
}

fn blocks<'a>(
    entries: &'a [&'a WeightInfo],
    grouping: &Grouping,
) -> Result<Vec<Option<&'a str>>, Error> {
    let entries = entries.iter();
    let (mut blocks, per_group): (Vec<_>, _) = match grouping {
        Grouping::Auto | Grouping::Leaf => return Ok(vec![None; entries.len()]),
        Grouping::Blocks(count) => (entries.map(|entry| entry.block.as_deref()).collect(), *count),
        Grouping::Matching { pattern, per_group } => {
            let pattern =
                Patterns::new(slice::from_ref(pattern), entries.clone().map(|it| &*it.path))?;
            (entries.map(|entry| pattern.outermost(&entry.path)).collect(), *per_group)
        }
    };
    if per_group == 0 {
        return Err(Error::InvalidGrouping { cause: "a group needs at least one block" });
    }
    if blocks.iter().all(Option::is_none) {
        let cause =
            "the model has no `Vec` or array of modules; name its blocks with `Grouping::Matching`";
        return Err(Error::InvalidGrouping { cause });
    }

    // A run ends when it is full, or where one list of blocks gives way to another.
    let (mut first, mut latest, mut length) = ("", "", 0);
    for block in blocks.iter_mut().flatten() {
        if *block != latest {
            if length % per_group == 0 || parent(block) != parent(first) {
                (first, length) = (*block, 0);
            }
            (latest, length) = (*block, length + 1);
        }
        *block = first;
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Form;
    use crate::tensor::{Layout, Padding, Shape};

    #[test]
    fn a_bias_stays_on_the_device_unless_the_budget_is_tight_and_then_joins_its_matrix() {
        let info = |original, path: &str, shape: Shape| {
            let form = Form::plain(Layout::new(shape.clone(), DType::F32, Padding::None));
            let ((data_bytes, device_bytes), path) = (form.ordinary_bytes(), path.to_owned());
            WeightInfo {
                path,
                shape,
                data_bytes,
                device_bytes,
                form: Some(form),
                is_table: false,
                is_filter: false,
                is_whole_by_default: false,
                has_outputs_last: false,
                module_types: Vec::new(),
                block: None,
                original,
            }
        };
        let weights = [
            info(0, "a.weight", [4, 4].into()),
            info(1, "a.bias", [4].into()),
            info(2, "b.weight", [4, 4].into()),
            info(3, "b.bias", [4].into()),
        ];
        let arranged = |budget| {
            let choices =
                Choices::new(&weights.each_ref(), &Grouping::Auto, &[], DType::F32, false).unwrap();
            let Arrangement { kept, groups, .. } =
                choices.pick(&Requirements { budget, ..Default::default() });
            (kept, Vec::from_iter(groups.into_iter().map(|it| it.members)))
        };
        assert_eq!(arranged(None), (vec![1, 3], vec![vec![0], vec![2]]));
        assert_eq!(arranged(Some(80)), (vec![], vec![vec![0, 1], vec![2, 3]]));
    }
}
