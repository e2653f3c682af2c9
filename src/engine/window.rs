//! The allocation that streamed groups take turns in.

use std::ops::Range;

use super::GroupId;

/// A place in the window. It is void once the window changes.
pub(super) struct Vacancy {
    pub offset: u64,
    /// The tenants that must leave it first.
    tenants: Range<usize>,
}

struct Tenant {
    place: Range<u64>,
    group: GroupId,
}

/// A ring that can step over groups which may not leave yet.
pub(super) struct Window {
    pub bytes: u64,
    /// In the order of their places.
    tenants: Vec<Tenant>,
    /// The end of the newest tenant. The oldest lie just beyond it.
    head: u64,
}

impl Window {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, tenants: Vec::new(), head: 0 }
    }

    pub fn tenants(&self) -> impl Iterator<Item = GroupId> + '_ {
        self.tenants.iter().map(|tenant| tenant.group)
    }

    /// The first place after the head, going round, where every tenant may leave.
    pub fn vacancy(&self, bytes: u64, may_leave: impl Fn(GroupId) -> bool) -> Option<Vacancy> {
        self.vacancy_from(self.head, bytes, &may_leave)
            .or_else(|| self.vacancy_from(0, bytes, &may_leave))
    }

    fn vacancy_from(
        &self,
        offset: u64,
        bytes: u64,
        may_leave: impl Fn(GroupId) -> bool,
    ) -> Option<Vacancy> {
        let first = self.tenants.partition_point(|tenant| tenant.place.start < offset);
        let mut vacancy = Vacancy { offset, tenants: first..first };
        for Tenant { place, group } in &self.tenants[first..] {
            if place.start >= vacancy.offset + bytes {
                break;
            }
            vacancy.tenants.end += 1;
            if !may_leave(*group) {
                (vacancy.offset, vacancy.tenants.start) = (place.end, vacancy.tenants.end);
            }
        }
        (vacancy.offset + bytes <= self.bytes).then_some(vacancy)
    }

    /// Returns the groups that are pushed out.
    pub fn insert(
        &mut self,
        vacancy: Vacancy,
        bytes: u64,
        group: GroupId,
    ) -> impl Iterator<Item = GroupId> + '_ {
        self.head = vacancy.offset + bytes;
        let tenant = Tenant { place: vacancy.offset..self.head, group };
        self.tenants.splice(vacancy.tenants, [tenant]).map(|tenant| tenant.group)
    }

    /// A copy in which groups have other ids. Those that get none are left out.
    pub fn renumbered(&self, new_id: impl Fn(GroupId) -> Option<GroupId>) -> Self {
        let tenant =
            |it: &Tenant| Some(Tenant { place: it.place.clone(), group: new_id(it.group)? });
        Self { tenants: self.tenants.iter().filter_map(tenant).collect(), ..*self }
    }

    pub fn remove(&mut self, group: GroupId) {
        self.tenants.retain(|tenant| tenant.group != group);
    }

    /// Makes the next search begin at the start, so that groups pack without a gap.
    pub fn rewind(&mut self) {
        self.head = 0;
    }
}
