//! Chooses between the page cache and direct I/O, by timing both.
//!
//! The cache is far faster while it holds a checkpoint, and only a cost once it cannot. So bytes
//! always go through it the first time, and only repeated reads are timed.

use std::time::Duration;

/// Enough reading to judge a mode by. Its start is not timed, as the disk is still busy with
/// what the other mode has read ahead.
const TRIAL_BYTES: u64 = 512 << 20;
const UNTIMED_BYTES: u64 = 128 << 20;
/// The faster mode is then used for this many trials' worth.
const TRIALS_BETWEEN_CONTESTS: u64 = 64;
/// One thread's speed, in bytes a second, that a disk shared by several is unlikely to beat.
const CACHE_SPEED: f64 = 1e9;
/// A cache that misses also pushes out other programs' pages, so it must win clearly.
const CLEAR_WIN: f64 = 1.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Mode {
    #[default]
    Cached,
    Direct,
}

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    TimingCache,
    TimingDirect {
        cache_speed: f64,
    },
    Settled(Mode),
}

#[derive(Default)]
pub(super) struct ModeChooser {
    phase: Phase,
    bytes: u64,
    timed_bytes: u64,
    time: Duration,
}

impl ModeChooser {
    pub fn mode(&self) -> Mode {
        match self.phase {
            Phase::TimingCache => Mode::Cached,
            Phase::TimingDirect { .. } => Mode::Direct,
            Phase::Settled(mode) => mode,
        }
    }

    pub fn record(&mut self, mode: Mode, bytes: u64, time: Duration) {
        if mode != self.mode() {
            return;
        }
        self.bytes += bytes;
        if self.bytes > UNTIMED_BYTES {
            self.timed_bytes += bytes;
            self.time += time;
        }
        let trials =
            if matches!(self.phase, Phase::Settled(_)) { TRIALS_BETWEEN_CONTESTS } else { 1 };
        if self.bytes < trials * TRIAL_BYTES {
            return;
        }
        let speed = self.timed_bytes as f64 / self.time.as_secs_f64();
        let phase = match self.phase {
            Phase::TimingCache if speed < CACHE_SPEED => Phase::TimingDirect { cache_speed: speed },
            Phase::TimingDirect { cache_speed } if CLEAR_WIN * speed > cache_speed => {
                Phase::Settled(Mode::Direct)
            }
            Phase::TimingDirect { .. } => Phase::Settled(Mode::Cached),
            Phase::TimingCache | Phase::Settled(_) => Phase::TimingCache,
        };
        *self = Self { phase, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share_of_direct_reads(cache_speed: f64, direct_speed: f64) -> f64 {
        const PIECE: u64 = 4 << 20;
        let mut chooser = ModeChooser::default();
        let mut read = || {
            let mode = chooser.mode();
            let speed = if mode == Mode::Direct { direct_speed } else { cache_speed };
            chooser.record(mode, PIECE, Duration::from_secs_f64(PIECE as f64 / speed));
            mode
        };
        (0..40_000).filter(|_| read() == Mode::Direct).count() as f64 / 40_000.0
    }

    #[test]
    fn a_warm_cache_is_never_left() {
        assert_eq!(share_of_direct_reads(4e9, 3e8), 0.0);
    }

    #[test]
    fn on_a_cold_disk_the_faster_mode_does_most_of_the_reading() {
        assert!(share_of_direct_reads(2e8, 3e8) > 0.97);
        assert!(share_of_direct_reads(3e8, 2e8) < 0.03);
    }
}
