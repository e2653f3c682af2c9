//! Spends the host budget on RAM copies of weights that are in files.

use super::HostGroup;

/// Caches up to `room` bytes, evenly through the step so that the disk is never long idle, and
/// returns what is left. Copies that exist stay if they can.
pub(super) fn spread(groups: &[&HostGroup], mut room: u64) -> u64 {
    let (cached, mut open): (Vec<_>, Vec<_>) = groups.iter().partition(|group| group.is_cached());
    open.extend(cached.into_iter().filter(|group: &&HostGroup| !cache_within(group, &mut room)));

    let share = room as f64 / open.iter().map(|group| group.file_bytes() as f64).sum::<f64>();
    let mut earned = 0.0;
    open.retain(|group| {
        let bytes = group.file_bytes() as f64;
        earned += share * bytes;
        let is_taken = earned >= bytes && cache_within(group, &mut room);
        earned -= if is_taken { bytes } else { 0.0 };
        !is_taken
    });
    open.retain(|group| !cache_within(group, &mut room));
    room
}

fn cache_within(group: &HostGroup, room: &mut u64) -> bool {
    let left = room.checked_sub(group.file_bytes());
    group.set_cached(left.is_some());
    *room = left.unwrap_or(*room);
    left.is_some()
}
