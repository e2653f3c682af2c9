//! The config of a `UniPCMultistepScheduler`, for flow matching.

use serde::Deserialize;

use super::{Solver, shifted};

/// The default is what diffusers takes for a field that is left out.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct UniPcSchedule {
    pub num_train_timesteps: usize,
    pub flow_shift: f64,
    pub solver_order: usize,
    /// The steps whose results are not corrected.
    pub disable_corrector: Vec<usize>,
    pub solver_type: String,
    pub prediction_type: String,
    pub final_sigmas_type: String,
    pub predict_x0: bool,
    pub lower_order_final: bool,
    pub use_flow_sigmas: bool,
    pub thresholding: bool,
    pub use_dynamic_shifting: bool,
    pub use_karras_sigmas: bool,
    pub use_exponential_sigmas: bool,
    pub use_beta_sigmas: bool,
    pub shift_terminal: Option<f64>,
}

impl Default for UniPcSchedule {
    fn default() -> Self {
        Self {
            num_train_timesteps: 1000,
            flow_shift: 1.0,
            solver_order: 2,
            disable_corrector: Vec::new(),
            solver_type: "bh2".to_owned(),
            prediction_type: "epsilon".to_owned(),
            final_sigmas_type: "zero".to_owned(),
            predict_x0: true,
            lower_order_final: true,
            use_flow_sigmas: false,
            thresholding: false,
            use_dynamic_shifting: false,
            use_karras_sigmas: false,
            use_exponential_sigmas: false,
            use_beta_sigmas: false,
            shift_terminal: None,
        }
    }
}

impl UniPcSchedule {
    pub const CLASS_NAME: &str = "UniPCMultistepScheduler";

    /// Wan 2.1's.
    pub fn for_flow() -> Self {
        let prediction_type = "flow_prediction".to_owned();
        Self { flow_shift: 3.0, prediction_type, use_flow_sigmas: true, ..Self::default() }
    }

    pub fn check(&self) -> Result<(), &'static str> {
        if self.prediction_type != "flow_prediction" || !self.use_flow_sigmas {
            Err("`prediction_type` must be `flow_prediction`, and `use_flow_sigmas` true")
        } else if self.num_train_timesteps != 1000 || self.flow_shift <= 0.0 {
            Err("`num_train_timesteps` must be 1000, and `flow_shift` above zero")
        } else if !(1..=3).contains(&self.solver_order) || self.solver_type != "bh2" {
            Err("`solver_order` must be from 1 to 3, and `solver_type` `bh2`")
        } else if !self.predict_x0 || !self.lower_order_final || self.final_sigmas_type != "zero" {
            Err("`predict_x0` and `lower_order_final` must be true, and `final_sigmas_type` `zero`")
        } else if self.use_karras_sigmas || self.use_exponential_sigmas || self.use_beta_sigmas {
            Err("`use_karras_sigmas`, `use_exponential_sigmas` and `use_beta_sigmas` must be false")
        } else if self.thresholding || self.use_dynamic_shifting || self.shift_terminal.is_some() {
            Err("`thresholding`, `use_dynamic_shifting` and `shift_terminal` must be off")
        } else {
            Ok(())
        }
    }

    pub fn solver(&self, steps: usize) -> Solver {
        // At a level of 1 the signal's logarithm would be infinite.
        let level = |step| match step {
            0 => 1.0 - 1e-6,
            _ => shifted(1.0 + step as f64 * ((1e-3 - 1.0) / steps as f64), self.flow_shift),
        };
        let levels = (0..steps).map(|step| level(step) as f32).chain([0.0]).collect();
        let timesteps = (0..steps).map(|step| (1e3 * level(step)).trunc() as f32).collect();
        Solver::new(levels, timesteps, self.solver_order, self.disable_corrector.clone())
    }
}
