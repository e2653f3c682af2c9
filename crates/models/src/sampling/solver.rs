//! UniPC (Zhao et al., 2023), which fits a polynomial to the clean latents that the last steps
//! foresaw. Each result is corrected once the model has seen it. Without that, and at the first
//! order, it is Euler's method.

/// It works on the host, as its sums are nothing beside a pass of a model.
pub struct Solver {
    /// Before each step, and then zero.
    levels: Vec<f32>,
    timesteps: Vec<f32>,
    order: usize,
    uncorrected: Vec<usize>,
    /// The clean latents that the last steps foresaw, each with its step, latest first.
    foreseen: Vec<(usize, Vec<f32>)>,
    /// The latents that the last step started from.
    start: Vec<f32>,
}

impl Solver {
    pub(super) fn new(
        levels: Vec<f32>,
        timesteps: Vec<f32>,
        order: usize,
        uncorrected: Vec<usize>,
    ) -> Self {
        Self { levels, timesteps, order, uncorrected, foreseen: Vec::new(), start: Vec::new() }
    }

    /// What the model is told at each step, from 1000 down.
    pub fn timesteps(&self) -> &[f32] {
        &self.timesteps
    }

    /// Takes the next step, from the latents that the last one gave.
    pub fn step(&mut self, latents: Vec<f32>, velocity: &[f32]) -> Vec<f32> {
        let step = self.foreseen.first().map_or(0, |(last, _)| last + 1);
        let clean = latents.iter().zip(velocity).map(|(x, v)| x - self.levels[step] * v);
        let clean = (step, Vec::from_iter(clean));
        self.start = match step.checked_sub(1).filter(|last| !self.uncorrected.contains(last)) {
            Some(last) => self.advance(last, Some(&clean)),
            None => latents,
        };
        self.foreseen.insert(0, clean);
        self.foreseen.truncate(self.order);
        self.advance(step, None)
    }

    /// The latents after `step`. A correction also knows what the step after it foresaw.
    fn advance(&self, step: usize, later: Option<&(usize, Vec<f32>)>) -> Vec<f32> {
        let level = |step: usize| f64::from(self.levels[step]);
        // The logarithm of the ratio of signal to noise is the solver's time.
        let time = |step: usize| (1.0 - level(step)).ln() - level(step).ln();
        let span = time(step + 1) - time(step);
        let order = self.foreseen.len().min(self.timesteps.len() - step);
        let (own, others) = (&self.foreseen[0].1, self.foreseen[1..order].iter().chain(later));
        let places = Vec::from_iter(others.clone().map(|it| (time(it.0) - time(step)) / span));

        let mut clean = own.clone();
        for (((_, other), weight), place) in others.zip(weights(&places, span)).zip(&places) {
            let factor = (weight / place) as f32;
            let differences = other.iter().zip(own).map(|(other, own)| other - own);
            clean.iter_mut().zip(differences).for_each(|(sum, it)| *sum += factor * it);
        }
        let of_start = (level(step + 1) / level(step)) as f32;
        let of_clean = ((level(step + 1) - 1.0) * (-span).exp_m1()) as f32;
        self.start.iter().zip(clean).map(|(x, clean)| of_start * x + of_clean * clean).collect()
    }
}

/// The weights that integrate a polynomial through `places` exactly, over a step of length `span`.
fn weights(places: &[f64], span: f64) -> Vec<f64> {
    if places.len() == 1 {
        return vec![0.5];
    }
    let (mut phi, mut factorial, mut moments) = ((-span).exp_m1(), 1.0, Vec::new());
    phi /= -span;
    for power in 1..=places.len() {
        factorial *= power as f64;
        phi -= factorial.recip();
        moments.push(phi * factorial / (-span).exp_m1());
        phi /= -span;
    }
    // Each weight is the integral of the polynomial that is 1 at its place and 0 at the others.
    let weight = |&own: &f64| {
        let divide_out = |moments: Vec<f64>, other: &f64| {
            Vec::from_iter(moments.windows(2).map(|it| (it[1] - other * it[0]) / (own - other)))
        };
        places.iter().filter(|&&other| other != own).fold(moments.clone(), divide_out)[0]
    };
    places.iter().map(weight).collect()
}
