//! Picks resident groups so that the streamed bytes are spread evenly over the step's compute.

use std::cmp::Reverse;

use super::Workload;

const BISECTIONS: usize = 14;

/// Chooses up to `room` bytes of residents, among them every group above `largest_streamed`.
/// `reach` is how many bytes the link can get ahead.
pub(super) fn spread(
    workload: &Workload,
    room: u64,
    largest_streamed: u64,
    reach: f64,
) -> Option<Vec<bool>> {
    let sizes = &workload.sizes;
    let mut fixed: Vec<Option<bool>> =
        sizes.iter().map(|&bytes| (bytes > largest_streamed).then_some(true)).collect();
    let forced = resident_bytes(sizes, fixed.iter().map(|&it| it == Some(true)));
    favour_the_most_used(workload, &mut fixed, room.checked_sub(forced)?);

    // The slower the link is assumed to be, the more groups must stay resident. Search for the
    // slowest link whose resident groups still fit.
    let shares = time_shares(workload);
    let all_bytes = workload.copy_time() * workload.link_speed;
    let (mut too_slow, mut fast_enough) = (0.0, 4.0 * all_bytes);
    let mut resident: Vec<_> = fixed.iter().map(|&it| it == Some(true)).collect();
    for _ in 0..BISECTIONS {
        let bytes_per_step = f64::midpoint(too_slow, fast_enough);
        let attempt = keep_what_is_late(workload, &fixed, &shares, bytes_per_step, reach);
        if resident_bytes(sizes, attempt.iter().copied()) <= room {
            (fast_enough, resident) = (bytes_per_step, attempt);
        } else {
            too_slow = bytes_per_step;
        }
    }
    top_up(sizes, &mut resident, room);
    Some(resident)
}

pub(super) fn resident_bytes(sizes: &[u64], resident: impl Iterator<Item = bool>) -> u64 {
    sizes.iter().zip(resident).filter(|(_, resident)| *resident).map(|(bytes, _)| bytes).sum()
}

/// A group that a step uses twice saves twice the copying if it is resident. So this goes through
/// the groups by their number of uses, most first. It makes all those with one number resident
/// while they fit, leaves the first class that does not fit undecided, and streams the rest.
fn favour_the_most_used(workload: &Workload, fixed: &mut [Option<bool>], mut room: u64) {
    let mut uses = vec![0usize; fixed.len()];
    workload.uses.iter().for_each(|used| uses[used.group] += 1);
    let mut open: Vec<_> = (0..fixed.len()).filter(|&group| fixed[group].is_none()).collect();
    open.sort_by_key(|&group| Reverse(uses[group]));

    let mut classes = open.chunk_by(|&a, &b| uses[a] == uses[b]);
    for class in classes.by_ref() {
        let bytes: u64 = class.iter().map(|&group| workload.sizes[group]).sum();
        let Some(left) = room.checked_sub(bytes) else { break };
        room = left;
        class.iter().for_each(|&group| fixed[group] = Some(true));
    }
    classes.flatten().for_each(|&group| fixed[group] = Some(false));
}

/// Each use's share of the step: by compute, or by size until that has been measured.
fn time_shares(workload: &Workload) -> Vec<f64> {
    let (compute, copy_time) = (workload.compute(), workload.copy_time());
    let share = |used: &super::Use| match compute > 0.0 {
        true => used.compute / compute,
        false => workload.sizes[used.group] as f64 / workload.link_speed / copy_time,
    };
    workload.uses.iter().map(share).collect()
}

/// Simulates a step in which the link can copy `bytes_per_step`, spread over the compute. Each
/// group that would arrive late becomes resident.
fn keep_what_is_late(
    workload: &Workload,
    fixed: &[Option<bool>],
    shares: &[f64],
    bytes_per_step: f64,
    reach: f64,
) -> Vec<bool> {
    let walk = |mut earned: f64| {
        let mut resident = fixed.to_vec();
        for (used, share) in workload.uses.iter().zip(shares) {
            let bytes = workload.sizes[used.group] as f64;
            if !*resident[used.group].get_or_insert(earned < bytes) {
                earned -= bytes;
            }
            earned = (earned + share * bytes_per_step).min(reach);
        }
        (resident, earned)
    };
    // A step starts with the prefetches that the step before it made, so the walk runs twice.
    let lead = if reach.is_finite() { walk(0.0).1 } else { 0.0 };
    walk(lead).0.into_iter().map(|it| it == Some(true)).collect()
}

/// Fills what room is left, largest first.
fn top_up(sizes: &[u64], resident: &mut [bool], room: u64) {
    let mut left = room - resident_bytes(sizes, resident.iter().copied());
    let mut streamed: Vec<_> =
        (0..sizes.len()).filter(|&group| !resident[group] && sizes[group] <= left).collect();
    streamed.sort_by_key(|&group| Reverse(sizes[group]));
    for group in streamed {
        if sizes[group] <= left {
            resident[group] = true;
            left -= sizes[group];
        }
    }
}
