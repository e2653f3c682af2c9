//! The noise levels of flow matching by Euler's method.

use serde::Deserialize;

use super::{Solver, shifted};

const CLASS_NAME: &str = "FlowMatchEulerDiscreteScheduler";

/// A `FlowMatchEulerDiscreteScheduler`'s config. The default is FLUX.1-dev's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Schedule {
    #[serde(rename = "_class_name")]
    pub class_name: String,
    pub num_train_timesteps: usize,
    /// Whether the shift grows with the image. Otherwise it is `shift`, as in a file that is
    /// silent.
    #[serde(default)]
    pub use_dynamic_shifting: bool,
    pub shift: f64,
    pub base_shift: f64,
    pub max_shift: f64,
    pub base_image_seq_len: f64,
    pub max_image_seq_len: f64,
    pub time_shift_type: TimeShift,
    /// The level that the last step starts from.
    pub shift_terminal: Option<f64>,
    pub invert_sigmas: bool,
    pub stochastic_sampling: bool,
    pub use_karras_sigmas: bool,
    pub use_exponential_sigmas: bool,
    pub use_beta_sigmas: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeShift {
    Exponential,
    Linear,
}

impl Default for Schedule {
    fn default() -> Self {
        Self {
            class_name: CLASS_NAME.to_owned(),
            num_train_timesteps: 1000,
            use_dynamic_shifting: true,
            shift: 1.0,
            base_shift: 0.5,
            max_shift: 1.15,
            base_image_seq_len: 256.0,
            max_image_seq_len: 4096.0,
            time_shift_type: TimeShift::Exponential,
            shift_terminal: None,
            invert_sigmas: false,
            stochastic_sampling: false,
            use_karras_sigmas: false,
            use_exponential_sigmas: false,
            use_beta_sigmas: false,
        }
    }
}

impl Schedule {
    pub fn check(&self) -> Result<(), &'static str> {
        if self.class_name != CLASS_NAME {
            Err("`_class_name` must be `FlowMatchEulerDiscreteScheduler`")
        } else if self.num_train_timesteps != 1000 {
            Err("`num_train_timesteps` must be 1000")
        } else if self.invert_sigmas || self.stochastic_sampling {
            Err("`invert_sigmas` and `stochastic_sampling` must be false")
        } else if self.use_karras_sigmas || self.use_exponential_sigmas || self.use_beta_sigmas {
            Err("`use_karras_sigmas`, `use_exponential_sigmas` and `use_beta_sigmas` must be false")
        } else {
            Ok(())
        }
    }

    /// The noise level before and after each step, from 1 down to 0.
    pub fn levels(&self, steps: usize, image_tokens: usize) -> Vec<[f32; 2]> {
        let along = (image_tokens as f64 - self.base_image_seq_len)
            / (self.max_image_seq_len - self.base_image_seq_len);
        let dynamic = self.base_shift + along * (self.max_shift - self.base_shift);
        let shift = match (self.use_dynamic_shifting, self.time_shift_type) {
            (true, TimeShift::Exponential) => dynamic.exp(),
            (true, TimeShift::Linear) => dynamic,
            (false, _) => self.shift,
        };
        let levels = self.spaced(steps, shift, 1.0 / steps as f64);
        levels.windows(2).map(|pair| [pair[0], pair[1]]).collect()
    }

    /// For a pipeline that leaves the levels to its scheduler, as Wan's does.
    pub fn solver(&self, steps: usize) -> Solver {
        let spacing = (1.0 - shifted(1e-3, self.shift)) / (steps - 1).max(1) as f64;
        let levels = self.spaced(steps, self.shift, spacing);
        let timesteps = levels[..steps].iter().map(|level| 1e3 * level).collect();
        Solver::new(levels, timesteps, 1, (0..steps).collect())
    }

    /// The level before each step, and then zero. `spacing` is theirs before the shift.
    fn spaced(&self, steps: usize, shift: f64, spacing: f64) -> Vec<f32> {
        let shifted = |step: usize| shifted(1.0 - step as f64 * spacing, shift);
        let level = |step: usize| match self.shift_terminal {
            Some(last) if last != 0.0 && (1..steps).contains(&step) => {
                (1.0 - (1.0 - shifted(step)) * (1.0 - last) / (1.0 - shifted(steps - 1))) as f32
            }
            _ => shifted(step) as f32,
        };
        (0..steps).map(level).chain([0.0]).collect()
    }
}
