//! The fields of an `AutoencoderKLWan`'s `config.json` that bear on decoding.

use serde::Deserialize;

use crate::limits::{check_layers, check_sizes};

const MEANS: [f32; 16] = [
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517,
    -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
];
const DEVIATIONS: [f32; 16] = [
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
    1.6382, 1.1253, 2.8251, 1.916,
];

/// The default is Wan 2.1's, which Wan 2.2 A14B has too.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct WanVaeConfig {
    #[serde(rename = "_class_name")]
    pub class_name: String,
    pub base_dim: usize,
    pub decoder_base_dim: Option<usize>,
    pub z_dim: usize,
    /// From the finest resolution to the coarsest.
    pub dim_mult: Vec<usize>,
    pub num_res_blocks: usize,
    /// Whether each halving of the resolution halves the frames too.
    #[serde(rename = "temperal_downsample")]
    pub halves_frames: Vec<bool>,
    /// The decoder takes latents times the second plus the first, for each channel.
    pub latents_mean: Vec<f32>,
    pub latents_std: Vec<f32>,
    pub out_channels: usize,
    pub scale_factor_temporal: usize,
    pub scale_factor_spatial: usize,
    /// Only the decoder of Wan 2.2's 5B model has these.
    pub is_residual: bool,
    pub patch_size: Option<usize>,
}

impl Default for WanVaeConfig {
    fn default() -> Self {
        Self {
            class_name: "AutoencoderKLWan".to_owned(),
            base_dim: 96,
            decoder_base_dim: None,
            z_dim: 16,
            dim_mult: vec![1, 2, 4, 4],
            num_res_blocks: 2,
            halves_frames: vec![false, true, true],
            latents_mean: MEANS.to_vec(),
            latents_std: DEVIATIONS.to_vec(),
            out_channels: 3,
            scale_factor_temporal: 4,
            scale_factor_spatial: 8,
            is_residual: false,
            patch_size: None,
        }
    }
}

impl WanVaeConfig {
    /// The channels at each resolution, from the coarsest.
    pub(super) fn widths(&self) -> Vec<usize> {
        let base = self.decoder_base_dim.unwrap_or(self.base_dim);
        self.dim_mult.iter().rev().map(|it| it.saturating_mul(base)).collect()
    }

    /// The frames that so many latent ones become. The first is never doubled.
    pub fn frames_of(&self, latent_frames: usize) -> usize {
        let halvings = self.halves_frames.iter().rev().take(self.dim_mult.len() - 1);
        halvings.filter(|&&it| it).fold(latent_frames, |frames, _| 2 * frames - 1)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        const MAX_RESOLUTIONS: usize = 8;
        let (widths, scales) =
            (self.widths(), [self.scale_factor_temporal, self.scale_factor_spatial]);
        let sizes = [&widths[..], &scales, &[self.z_dim]].concat();
        check_layers(&[self.num_res_blocks.saturating_mul(widths.len())])?;
        check_sizes(&sizes)?;
        if self.class_name != "AutoencoderKLWan" {
            Err("`_class_name` must be `AutoencoderKLWan`")
        } else if self.is_residual || self.patch_size.is_some() {
            Err("`is_residual` and `patch_size` must be off; Wan 2.2's 5B model is not supported")
        } else if sizes.contains(&0) || !(1..=MAX_RESOLUTIONS).contains(&widths.len()) {
            Err("a size is zero, or `dim_mult` has more than 8 entries")
        } else if self.halves_frames.len() + 1 < widths.len() {
            Err("`temperal_downsample` needs an entry between each two of `dim_mult`")
        } else if [&self.latents_mean, &self.latents_std].iter().any(|it| it.len() != self.z_dim) {
            Err("`latents_mean` and `latents_std` must each have `z_dim` numbers")
        } else if self.out_channels != 3 {
            Err("`out_channels` must be 3")
        } else {
            Ok(())
        }
    }
}
