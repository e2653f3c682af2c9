//! Sparse groups, which the data uses or not.

use super::device::MIB;
use super::host::{Command, Host, op, repeated, step};
use crate::engine::{Family, GroupId};

const LAYERS: usize = 4;
const EXPERTS: usize = 16;

/// Each layer has a group of 4 MiB that every step uses, and experts of 2 and 1 MiB.
struct Mixture {
    host: Host,
    groups: Vec<GroupId>,
    dice: u64,
}

impl Mixture {
    fn new(budget: u64) -> Self {
        let family = |size| (size, Some(Family::List(size as usize)));
        let layer = [vec![4], [2, 1].repeat(EXPERTS)].concat();
        let mut host = Host::new(budget);
        let groups = host.add_families(layer.repeat(LAYERS).into_iter().map(family));
        Self { host, groups, dice: 1 }
    }

    /// Each layer takes three experts, and the first ones most often.
    fn decode(&mut self, tokens: usize) {
        let mut program = Vec::new();
        for layer in (0..tokens).flat_map(|_| self.groups.chunks(1 + 2 * EXPERTS)) {
            program.push(op(layer[0], 300));
            for _ in 0..3 {
                self.dice = self.dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                let expert = (self.dice >> 60).min(self.dice >> 56 & 15) as usize;
                program.extend(layer[1 + 2 * expert..][..2].iter().map(|&group| op(group, 300)));
            }
            program.push(Command::Sync);
        }
        self.host.run(program);
    }
}

#[test]
fn experts_are_cached_beside_the_resident_groups_with_no_guess_and_no_allocation() {
    let mut mixture = Mixture::new(140);
    mixture.decode(40);
    let (before, allocations) = (mixture.host.engine.counters(), mixture.host.device.allocations);
    mixture.decode(100);

    let Mixture { host, groups, .. } = &mut mixture;
    for (index, &group) in groups.iter().enumerate() {
        let is_expert = index % (1 + 2 * EXPERTS) > 0;
        assert_eq!(
            (host.engine.groups()[group].is_sparse, host.engine.groups()[group].is_resident()),
            (is_expert, !is_expert)
        );
    }
    let after = host.engine.counters();
    assert_eq!((after.wasted_copies, after.plans), (before.wasted_copies, before.plans));
    let (prefetched, misses) = (after.hits - before.hits, after.misses - before.misses);
    // An expert's second group is on its way with the first.
    assert!(misses > 100 && 2 * prefetched > misses, "{prefetched} and {misses}");
    assert!(10 * (host.device.allocations - allocations) < misses, "{}", host.device.allocations);
    assert!(host.device.allocated >= 138 * MIB && host.over_budget == 0);
    assert_eq!(host.device.audit(), Ok(()));
}

#[test]
fn small_experts_take_fewer_fences_than_misses() {
    let mut mixture = Mixture::new(140);
    mixture.decode(40);
    let (before, fences) = (mixture.host.engine.counters(), mixture.host.fences);
    mixture.decode(100);
    let misses = mixture.host.engine.counters().misses - before.misses;
    let fences = mixture.host.fences - fences;
    assert!(fences < misses, "{fences} for {misses}");
}

#[test]
fn a_block_that_is_taken_over_needs_the_release_fence() {
    let audit = |ignores_release_fence| {
        let mut host = Host::new(2);
        host.device.ignores_release_fence = ignores_release_fence;
        let whole = host.add_model(&[6])[0];
        host.engine.note_sliced(whole);
        let slices = [(); 3].map(|()| host.add_slice(whole, 2));
        host.run(step(&slices, 5000));
        assert_eq!(host.device.allocations, 1);
        host.device.audit()
    };
    assert!(audit(false).is_ok() && audit(true).is_err());
}

#[test]
fn groups_that_every_step_uses_still_stream_if_they_do_not_fit() {
    let mut mixture = Mixture::new(12);
    mixture.decode(40);
    let before = mixture.host.engine.counters();
    mixture.decode(40);
    assert_eq!(mixture.host.engine.counters().wasted_copies, before.wasted_copies);
    assert_eq!((mixture.host.over_budget, mixture.host.device.audit()), (0, Ok(())));
}

#[test]
fn a_forward_and_a_backward_pass_are_planned_although_each_group_has_two_successors() {
    let mut host = Host::new(40);
    let groups = host.add_model(&[4; 30]);
    let there_and_back = Vec::from_iter(groups.iter().chain(groups.iter().rev()).copied());
    host.run(repeated(&step(&there_and_back, 1000), 6));
    let before = host.engine.counters();
    host.run(repeated(&step(&there_and_back, 1000), 6));
    assert!(!host.engine.groups()[groups[0]].is_sparse);
    assert_eq!(host.engine.counters().misses, before.misses);
}
