//! Whose kernels each device is set to, and which have run on it.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Card;

/// Whose kernels a device runs, which `set_kernels` chooses. Whatever this project's kernels do not
/// cover goes to Burn's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kernels {
    /// On CUDA, this project's under Fusion and Burn's without it. On the CPU, on wgpu, and for few
    /// rows in f32, this project's only where the weight is in a format that rounds. On Burn 0.22,
    /// where only explicit ops have kernels, it is the same as `Own`.
    #[default]
    Auto,
    /// Burn's, for the numbers of the plain backend.
    Burn,
    /// This project's wherever it has one.
    Own,
    /// This project's as an RTX card runs them, even on a Hopper card: with no `wgmma`.
    Ampere,
}

/// What a device's [`Kernels`] mean for an op.
#[derive(Clone, Copy, Default)]
pub struct Setting(Kernels);

impl Setting {
    /// Whether this project's kernel runs. `by_default` is the answer under `Auto`.
    pub fn takes_own(self, by_default: bool) -> bool {
        match self.0 {
            Kernels::Auto => by_default,
            Kernels::Burn => false,
            Kernels::Own | Kernels::Ampere => true,
        }
    }

    /// As much of `card` as the kernels may use.
    pub fn limit(self, card: Card) -> Card {
        if self.0 == Kernels::Ampere { card.as_rtx() } else { card }
    }
}

/// The settings and the counts of launches, by a front end's key for a device.
pub struct Devices<K>(Mutex<Vec<(K, State)>>);

#[derive(Default)]
struct State {
    setting: Setting,
    launches: BTreeMap<&'static str, u64>,
}

impl<K: PartialEq> Devices<K> {
    pub const fn empty() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn set(&self, device: K, kernels: Kernels) {
        self.with_state(device, |state| state.setting = Setting(kernels));
    }

    pub fn setting(&self, device: K) -> Setting {
        self.with_state(device, |state| state.setting)
    }

    pub fn count(&self, device: K, kernel: &'static str) {
        self.with_state(device, |state| *state.launches.entry(kernel).or_default() += 1);
    }

    pub fn launches(&self, device: K) -> BTreeMap<String, u64> {
        let launches = self.with_state(device, |state| state.launches.clone());
        launches.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
    }

    fn with_state<T>(&self, device: K, work: impl FnOnce(&mut State) -> T) -> T {
        let mut devices = self.0.lock();
        let index = devices.iter().position(|it| it.0 == device).unwrap_or_else(|| {
            devices.push((device, State::default()));
            devices.len() - 1
        });
        work(&mut devices[index].1)
    }
}
