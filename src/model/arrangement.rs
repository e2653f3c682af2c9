//! Sorts a model's weights into those that are kept on the device and groups that can leave it.

use std::collections::HashMap;
use std::slice;

use burn_backend::{Backend, get_device_settings};

use super::inventory::{Entry, Inventory};
use super::options::{Patterns, parent};
use crate::runtime::Commitments;
use crate::{Error, Grouping, ModelOptions};

/// Small weights are kept if they take at most this part of the budget.
const SMALL_SHARE_DIVISOR: u64 = 4;

pub(super) struct Group {
    pub name: String,
    /// Indices into the inventory.
    pub members: Vec<usize>,
    pub bytes: u64,
    pub is_table: bool,
    /// What its largest weight expands to, and what all its vectors do.
    expansions: (u64, u64),
}

impl Group {
    /// An op takes one matrix, and perhaps vectors with it. Of a table it takes only rows.
    pub fn scratch_bytes(&self) -> u64 {
        if self.is_table { 0 } else { self.expansions.0 + self.expansions.1 }
    }
}

#[derive(Default)]
pub(super) struct Arrangement {
    /// Indices into the inventory. Tied entries appear only as their original.
    pub kept: Vec<usize>,
    pub kept_bytes: u64,
    pub groups: Vec<Group>,
}

impl Arrangement {
    /// What the budget must cover once this model has joined `others`.
    pub fn joining(&self, others: &Commitments) -> Commitments {
        let needed_whole = self.groups.iter().filter(|group| !group.is_table);
        // Of equals the first is named, as the one a reader would look for.
        let largest = needed_whole.rev().max_by_key(|group| group.bytes);
        let largest = largest.map(|group| (group.bytes, group.name.clone()));
        others.and(self.kept_bytes, self.scratch_bytes(), largest.unwrap_or_default())
    }

    fn scratch_bytes(&self) -> u64 {
        self.groups.iter().map(Group::scratch_bytes).max().unwrap_or(0)
    }
}

/// The two ways to arrange a model: with its small weights kept, and with them travelling.
pub(super) struct Choices {
    keeping: Arrangement,
    travelling: Arrangement,
}

impl Choices {
    pub fn new<B: Backend>(
        inventory: &Inventory<B>,
        options: &ModelOptions,
    ) -> Result<Self, Error> {
        let entries = &inventory.0;
        let keep = Patterns::new(&options.keep_resident, inventory.paths())?;
        let mut roles: Vec<_> = entries.iter().map(Role::of).collect();
        for entry in entries {
            let role = &mut roles[entry.original];
            if keep.cover(&entry.path) {
                *role = Role::Kept;
            } else if *role == Role::Table && !entry.is_table {
                // It is tied to something that will want all of it.
                *role = Role::Large;
            }
        }
        let sorter =
            Sorter { inventory, roles, blocks: blocks(inventory, &options.grouping)?, options };
        Ok(Self { keeping: sorter.sort(true), travelling: sorter.sort(false) })
    }

    pub fn smallest_budget(&self, others: &Commitments) -> u64 {
        let needs = |arrangement: &Arrangement| arrangement.joining(others).smallest_budget();
        needs(&self.keeping).min(needs(&self.travelling))
    }

    /// Keeps the small weights unless the budget is too tight. If neither way fits, picks the one
    /// that comes closest.
    pub fn pick(self, others: &Commitments) -> Arrangement {
        let Some(budget) = others.budget else { return self.keeping };
        let room = budget.saturating_sub(
            others.kept_bytes + others.scratch_bytes.max(self.keeping.scratch_bytes()),
        );
        let small_bytes = self.keeping.kept_bytes - self.travelling.kept_bytes;
        let group_bytes: u64 = self.keeping.groups.iter().map(|group| group.bytes).sum();
        let is_cheap = small_bytes <= room / SMALL_SHARE_DIVISOR
            || self.keeping.kept_bytes + group_bytes <= room;
        let keeping_needs = self.keeping.joining(others).smallest_budget();
        let travelling_needs = self.travelling.joining(others).smallest_budget();
        let keeps = match (keeping_needs <= budget, travelling_needs <= budget) {
            (true, true) => is_cheap,
            _ => keeping_needs <= travelling_needs,
        };
        if keeps { self.keeping } else { self.travelling }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Kept,
    Small,
    Large,
    Table,
}

impl Role {
    fn of<B: Backend>(entry: &Entry<B>) -> Self {
        let Some(form) = &entry.form else { return Self::Kept };
        if entry.is_small() {
            Self::Small
        // Burn dequantizes all of a table for a lookup.
        } else if entry.is_table && !form.is_quantized() {
            Self::Table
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

struct Sorter<'a, B: Backend> {
    inventory: &'a Inventory<B>,
    options: &'a ModelOptions,
    roles: Vec<Role>,
    /// For each entry, the first block of the run of blocks that it is in.
    blocks: Vec<Option<&'a str>>,
}

impl<B: Backend> Sorter<'_, B> {
    fn sort(&self, keeps_small: bool) -> Arrangement {
        // A bias must travel with its matrix, since one op needs both.
        let mut first_large = HashMap::new();
        for (_, entry) in self.inventory.originals().filter(|it| self.roles[it.0] == Role::Large) {
            first_large.entry(parent(&entry.path)).or_insert(&*entry.path);
        }

        let mut arrangement = Arrangement::default();
        let mut group_of = HashMap::new();
        for (index, entry) in self.inventory.originals() {
            let (role, path, module) = (self.roles[index], &*entry.path, parent(&entry.path));
            let is_kept = role == Role::Kept || (role == Role::Small && keeps_small);
            let Some(form) = entry.form.as_ref().filter(|_| !is_kept) else {
                arrangement.kept.push(index);
                arrangement.kept_bytes += entry.device_bytes;
                continue;
            };
            let key = match (role, self.blocks[index], &self.options.grouping) {
                (Role::Table, ..) | (Role::Large, _, Grouping::Auto) => Key::Alone(path),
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
                groups.push(Group {
                    name,
                    members: Vec::new(),
                    bytes: 0,
                    is_table: role == Role::Table,
                    expansions: (0, 0),
                });
                groups.len() - 1
            });
            let Group { members, bytes, expansions: (largest, vectors), .. } = &mut groups[group];
            members.push(index);
            *bytes += form.device_bytes();
            let scratch =
                form.scratch_bytes(get_device_settings::<B>(&entry.device).float_dtype.into());
            match role {
                Role::Small => *vectors += scratch,
                _ => *largest = scratch.max(*largest),
            }
        }
        arrangement
    }
}

fn blocks<'a, B: Backend>(
    inventory: &'a Inventory<B>,
    grouping: &Grouping,
) -> Result<Vec<Option<&'a str>>, Error> {
    let entries = inventory.0.iter();
    let (mut blocks, per_group): (Vec<_>, _) = match grouping {
        Grouping::Auto | Grouping::Leaf => return Ok(vec![None; entries.len()]),
        Grouping::Blocks(count) => (entries.map(|entry| entry.block.as_deref()).collect(), *count),
        Grouping::Matching { pattern, per_group } => {
            let pattern = Patterns::new(slice::from_ref(pattern), inventory.paths())?;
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
