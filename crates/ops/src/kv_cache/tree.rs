//! Which cached tokens follow which, and so which keys each can see.

use std::ops::Range;

/// Each token has a slot. If its position is its slot, all earlier slots are its ancestors: it is
/// on the *trunk*. Otherwise it is on a *branch*.
#[derive(Debug, Default)]
pub(super) struct Tree {
    parents: Vec<Option<usize>>,
    pub positions: Vec<usize>,
}

/// The slots that a token sees, with its own.
#[derive(Debug)]
pub(super) struct Sight {
    pub trunk: Range<usize>,
    pub branch: Vec<usize>,
}

impl Tree {
    pub fn len(&self) -> usize {
        self.parents.len()
    }

    pub fn push(&mut self, parent: Option<usize>) {
        assert!(parent.is_none_or(|it| it < self.len()), "a token's parent must come before it");
        self.positions.push(parent.map_or(0, |parent| self.positions[parent] + 1));
        self.parents.push(parent);
    }

    /// Leaves a trunk of `length`, of which the first `trunk` slots are on it already.
    pub fn straighten(&mut self, trunk: usize, length: usize) {
        self.parents.truncate(trunk);
        self.positions.truncate(trunk);
        (trunk..length).for_each(|slot| self.push(slot.checked_sub(1)));
    }

    /// A token sees itself and its ancestors, as far back as the window reaches. Those on a branch
    /// are listed from the token up.
    pub fn sight(&self, slot: Option<usize>, window: Option<usize>) -> Sight {
        let (mut branch, mut next) = (Vec::new(), slot);
        while let Some(slot) = next.filter(|&slot| self.positions[slot] != slot) {
            branch.push(slot);
            next = self.parents[slot];
        }
        let (end, window) = (next.map_or(0, |slot| slot + 1), window.unwrap_or(usize::MAX));
        branch.truncate(window);
        Sight { trunk: end.saturating_sub(window - branch.len())..end, branch }
    }
}

impl Sight {
    pub fn start(&self) -> usize {
        self.branch.last().filter(|_| self.trunk.is_empty()).copied().unwrap_or(self.trunk.start)
    }

    pub fn end(&self) -> usize {
        self.branch.first().map_or(self.trunk.end, |own| own + 1)
    }
}
