//! Spends the host budget on RAM copies of weights that are in files.

use burn_backend::Backend;

use super::cargo::Cargo;
use super::{Runtime, State};

impl<B: Backend> Runtime<B> {
    /// Follows the engine's latest plan. A resident group needs no copy, and groups that stream
    /// on every step come before those of models that run once.
    pub(super) fn plan_caches(&self, state: &mut State<B>) {
        let plans = state.engine.counters().plans;
        if std::mem::replace(&mut state.cached_for_plan, plans) == plans {
            return;
        }
        let (mut looping, mut others, mut in_memory) = (Vec::new(), Vec::new(), 0);
        for (&id, record) in &state.groups {
            let cargo = &*record.cargo;
            in_memory += cargo.bytes() - cargo.file_bytes();
            if state.engine.is_resident(id) {
                cargo.set_cached(false);
            } else if state.engine.is_in_cycle(id) {
                looping.push(cargo);
            } else {
                others.push(cargo);
            }
        }
        let room = self.host.ledger.capacity().saturating_sub(in_memory);
        spread(&others, spread(&looping, room));
    }
}

/// Caches up to `room` bytes, evenly through the step so that the disk is never long idle, and
/// returns what is left. Copies that exist stay if they can.
fn spread(cargoes: &[&Cargo], mut room: u64) -> u64 {
    let (cached, mut open): (Vec<_>, Vec<_>) = cargoes.iter().partition(|cargo| cargo.is_cached());
    open.extend(cached.into_iter().filter(|cargo: &&Cargo| !cache_within(cargo, &mut room)));

    let share = room as f64 / open.iter().map(|cargo| cargo.file_bytes() as f64).sum::<f64>();
    let mut earned = 0.0;
    open.retain(|cargo| {
        let bytes = cargo.file_bytes() as f64;
        earned += share * bytes;
        let is_taken = earned >= bytes && cache_within(cargo, &mut room);
        earned -= if is_taken { bytes } else { 0.0 };
        !is_taken
    });
    open.retain(|cargo| !cache_within(cargo, &mut room));
    room
}

fn cache_within(cargo: &Cargo, room: &mut u64) -> bool {
    let left = room.checked_sub(cargo.file_bytes());
    cargo.set_cached(left.is_some());
    *room = left.unwrap_or(*room);
    left.is_some()
}
