//! The fields of an `AutoencoderKL`'s `config.json` that bear on decoding.

use serde::Deserialize;

use crate::limits::{check_layers, check_sizes};

/// The default is FLUX.1's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct VaeConfig {
    #[serde(rename = "_class_name")]
    pub class_name: String,
    pub latent_channels: usize,
    pub out_channels: usize,
    /// From the finest resolution to the coarsest.
    pub block_out_channels: Vec<usize>,
    pub up_block_types: Vec<String>,
    pub layers_per_block: usize,
    pub norm_num_groups: usize,
    pub act_fn: String,
    /// Files from before this field have the layer.
    #[serde(default = "is_present")]
    pub use_post_quant_conv: bool,
    pub mid_block_add_attention: bool,
    /// The decoder takes latents divided by the one and plus the other.
    pub scaling_factor: f32,
    pub shift_factor: Option<f32>,
}

fn is_present() -> bool {
    true
}

impl Default for VaeConfig {
    fn default() -> Self {
        Self {
            class_name: "AutoencoderKL".to_owned(),
            latent_channels: 16,
            out_channels: 3,
            block_out_channels: vec![128, 256, 512, 512],
            up_block_types: vec!["UpDecoderBlock2D".to_owned(); 4],
            layers_per_block: 2,
            norm_num_groups: 32,
            act_fn: "silu".to_owned(),
            use_post_quant_conv: false,
            mid_block_add_attention: true,
            scaling_factor: 0.3611,
            shift_factor: Some(0.1159),
        }
    }
}

impl VaeConfig {
    /// The side of the square of pixels that one latent becomes.
    pub fn latent_pixels(&self) -> usize {
        self.block_out_channels.iter().skip(1).fold(1, |side, _| side.saturating_mul(2))
    }

    /// A tile size at which a layer's temporaries are small beside its input and output. Below a
    /// million values, launching would take longer than computing.
    pub fn tile_values(&self, pixels: usize) -> usize {
        (pixels * self.block_out_channels[0] / 24).max(1 << 20)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let widths = &self.block_out_channels;
        check_layers(&[self.layers_per_block.saturating_mul(widths.len()), widths.len()])?;
        check_sizes(&[&widths[..], &[self.latent_channels]].concat())?;
        if self.class_name != "AutoencoderKL" {
            Err("`_class_name` must be `AutoencoderKL`")
        } else if widths.is_empty() || widths.contains(&0) || self.scaling_factor == 0.0 {
            Err("a size or `scaling_factor` is zero")
        } else if self.up_block_types != vec!["UpDecoderBlock2D"; widths.len()] {
            Err("`up_block_types` must have an `UpDecoderBlock2D` for each of `block_out_channels`")
        } else if widths.iter().any(|it| !it.is_multiple_of(self.norm_num_groups)) {
            Err("`block_out_channels` must be multiples of `norm_num_groups`")
        } else if !["silu", "swish"].contains(&&*self.act_fn) {
            Err("`act_fn` must be `silu`")
        } else if self.out_channels != 3 {
            Err("`out_channels` must be 3")
        } else {
            Ok(())
        }
    }
}
