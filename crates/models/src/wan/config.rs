//! The fields of a `WanTransformer3DModel`'s `config.json`.

use serde::Deserialize;

use crate::limits::{check_layers, check_sizes};

/// The default is what diffusers takes for a field that is left out, which is Wan 2.1 T2V 14B.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct WanConfig {
    /// Frames, rows and columns of latents in a token.
    pub patch_size: [usize; 3],
    pub num_attention_heads: usize,
    pub attention_head_dim: usize,
    pub in_channels: usize,
    pub out_channels: Option<usize>,
    pub text_dim: usize,
    pub freq_dim: usize,
    pub ffn_dim: usize,
    pub num_layers: usize,
    pub cross_attn_norm: bool,
    pub eps: f64,
    /// Only the models that start from an image have these.
    pub image_dim: Option<usize>,
    pub added_kv_proj_dim: Option<usize>,
}

impl Default for WanConfig {
    fn default() -> Self {
        Self {
            patch_size: [1, 2, 2],
            num_attention_heads: 40,
            attention_head_dim: 128,
            in_channels: 16,
            out_channels: Some(16),
            text_dim: 4096,
            freq_dim: 256,
            ffn_dim: 13_824,
            num_layers: 40,
            cross_attn_norm: true,
            eps: 1e-6,
            image_dim: None,
            added_kv_proj_dim: None,
        }
    }
}

impl WanConfig {
    pub fn width(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }

    pub fn check(&self) -> Result<(), &'static str> {
        check_layers(&[self.num_layers])?;
        check_sizes(&[self.num_attention_heads, self.attention_head_dim])?;
        check_sizes(&self.patch_size)?;
        let sizes = [self.width(), self.in_channels, self.text_dim, self.freq_dim, self.ffn_dim];
        check_sizes(&sizes)?;
        if sizes.contains(&0) || self.patch_size.contains(&0) || self.eps <= 0.0 {
            Err("its sizes and `eps` must be above zero")
        } else if self.attention_head_dim % 2 == 1 || self.freq_dim % 2 == 1 {
            Err("`attention_head_dim` and `freq_dim` must be even")
        } else if self.image_dim.or(self.added_kv_proj_dim).is_some() {
            Err("it starts from an image, and only the text-to-video models are supported")
        } else {
            Ok(())
        }
    }
}
