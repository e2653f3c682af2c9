//! Rotary embeddings that turn a head's first half against its second, and their scaled forms.

use std::f64::consts::TAU;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct RopeConfig {
    pub rope_type: String,
    pub rope_theta: f32,
    pub factor: Option<f64>,
    pub original_max_position_embeddings: Option<usize>,
    pub partial_rotary_factor: f64,
    /// For `llama3`.
    pub low_freq_factor: Option<f64>,
    pub high_freq_factor: Option<f64>,
    /// For `yarn`. A zero stands for the usual value.
    pub attention_factor: Option<f64>,
    pub mscale: f64,
    pub mscale_all_dim: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    pub truncate: bool,
    /// What each pair's frequency is divided by, if anything. It comes from a GGUF file's tensor.
    #[serde(skip)]
    pub divisors: Vec<f32>,
    /// Multiplies the cosines and sines under any scaling. Only GGUF has it.
    #[serde(skip)]
    pub amplitude: f64,
}

impl Default for RopeConfig {
    fn default() -> Self {
        Self {
            rope_type: "default".to_owned(),
            rope_theta: 10_000.0,
            factor: None,
            original_max_position_embeddings: None,
            partial_rotary_factor: 1.0,
            low_freq_factor: None,
            high_freq_factor: None,
            attention_factor: None,
            mscale: 0.0,
            mscale_all_dim: 0.0,
            beta_fast: 0.0,
            beta_slow: 0.0,
            truncate: true,
            divisors: Vec::new(),
            amplitude: 1.0,
        }
    }
}

impl RopeConfig {
    /// People switch YaRN on without raising `max_position_embeddings`.
    pub(super) fn stretched_context(&self) -> usize {
        let original = self.original_max_position_embeddings.filter(|_| self.rope_type == "yarn");
        (original.unwrap_or(0) as f64 * self.factor.unwrap_or(0.0)) as usize
    }

    fn required(&self, value: Option<f64>, name: &str) -> Result<f64, String> {
        value.ok_or_else(|| format!("the rotary scaling `{}` needs `{name}`", self.rope_type))
    }
}

#[derive(Clone, Debug)]
pub struct Rotary {
    /// For each pair, in radians a position.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub amplitude: f32,
}

impl Rotary {
    pub(super) fn new(rope: &RopeConfig, size: usize, positions: usize) -> Result<Self, String> {
        let is_proportional = rope.rope_type == "proportional";
        if rope.partial_rotary_factor != 1.0 && !is_proportional {
            return Err("only a `partial_rotary_factor` of 1 is supported".to_owned());
        }
        let original = rope.original_max_position_embeddings.unwrap_or(positions) as f64;
        let plain = |pair: usize| rope.rope_theta.powf((2 * pair) as f32 / size as f32).recip();
        let factor = match &*rope.rope_type {
            // Dynamic scaling begins only beyond the context that is allowed here.
            "default" | "dynamic" => Ok(1.0),
            "yarn" => Ok(rope.factor.unwrap_or(positions as f64 / original)),
            "proportional" => Ok(rope.factor.unwrap_or(1.0)),
            _ => rope.required(rope.factor, "factor"),
        };
        let mut amplitude = rope.amplitude;
        // The share of a pair's frequency that is divided by the factor.
        let slowed: Box<dyn Fn(usize) -> f64> = match &*rope.rope_type {
            "default" | "dynamic" => Box::new(|_| 0.0),
            "linear" | "proportional" => Box::new(|_| 1.0),
            "llama3" => {
                let low = rope.required(rope.low_freq_factor, "low_freq_factor")?;
                let high = rope.required(rope.high_freq_factor, "high_freq_factor")?;
                Box::new(move |pair| {
                    (high - original * f64::from(plain(pair)) / TAU) / (high - low)
                })
            }
            "yarn" => {
                amplitude *= rope.attention_factor.unwrap_or(yarn_amplitude(rope, factor.clone()?));
                let [first, last] = yarn_ramp(rope, original, size);
                Box::new(move |pair| (pair as f64 - first) / (last - first))
            }
            other => {
                return Err(format!(
                    "`rope_type` is `{other}`, and only default, dynamic, linear, llama3, \
                     proportional and yarn are supported"
                ));
            }
        };
        let factor = factor?;
        let frequency = |pair| {
            let slowed = slowed(pair).clamp(0.0, 1.0);
            (f64::from(plain(pair)) * (1.0 - slowed + slowed / factor)) as f32
                / rope.divisors.get(pair).unwrap_or(&1.0)
        };
        let mut frequencies = Vec::from_iter((0..size / 2).map(frequency));
        let is_sound = [0, size / 2].contains(&rope.divisors.len())
            && frequencies.iter().all(|it| it.is_finite() && *it > 0.0);
        let turning = (rope.partial_rotary_factor * size as f64 / 2.0) as usize;
        frequencies.iter_mut().skip(turning).for_each(|it| *it = 0.0);
        is_sound.then_some(Self { frequencies, amplitude: amplitude as f32 }).ok_or_else(|| {
            "the rotary settings must give each pair of a head a frequency above zero".to_owned()
        })
    }
}

fn yarn_amplitude(rope: &RopeConfig, factor: f64) -> f64 {
    let scaled = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
    match rope.mscale != 0.0 && rope.mscale_all_dim != 0.0 {
        true => scaled(rope.mscale) / scaled(rope.mscale_all_dim),
        false => scaled(1.0),
    }
}

/// The pairs that make `beta_fast` and `beta_slow` turns over the original context.
fn yarn_ramp(rope: &RopeConfig, original: f64, size: usize) -> [f64; 2] {
    let pair_making =
        |turns: f64| size as f64 / 2.0 * (original / (turns * TAU)).log(rope.rope_theta.into());
    let betas = [(rope.beta_fast, 32.0), (rope.beta_slow, 1.0)];
    let [first, last] =
        betas.map(|(beta, default)| pair_making(if beta == 0.0 { default } else { beta }));
    let [first, last] = if rope.truncate { [first.floor(), last.ceil()] } else { [first, last] };
    let [first, last] = [first.max(0.0), last.min(size as f64 - 1.0)];
    [first, if last == first { last + 1e-3 } else { last }]
}
