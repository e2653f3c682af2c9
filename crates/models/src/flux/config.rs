//! The fields of a `FluxTransformer2DModel`'s `config.json`.

use serde::Deserialize;

use crate::limits::{check_layers, check_sizes};

/// The default is what diffusers takes for a field that is left out.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct FluxConfig {
    pub patch_size: usize,
    pub in_channels: usize,
    pub out_channels: Option<usize>,
    pub num_layers: usize,
    pub num_single_layers: usize,
    pub attention_head_dim: usize,
    pub num_attention_heads: usize,
    pub joint_attention_dim: usize,
    pub pooled_projection_dim: usize,
    pub guidance_embeds: bool,
    /// The parts of a head that turn with the frame, the row and the column.
    pub axes_dims_rope: [usize; 3],
}

impl Default for FluxConfig {
    fn default() -> Self {
        Self {
            patch_size: 1,
            in_channels: 64,
            out_channels: None,
            num_layers: 19,
            num_single_layers: 38,
            attention_head_dim: 128,
            num_attention_heads: 24,
            joint_attention_dim: 4096,
            pooled_projection_dim: 768,
            guidance_embeds: false,
            axes_dims_rope: [16, 56, 56],
        }
    }
}

impl FluxConfig {
    /// FLUX.1-dev, which has 11.9 billion parameters.
    pub fn dev() -> Self {
        Self { guidance_embeds: true, ..Self::default() }
    }

    pub fn width(&self) -> usize {
        self.num_attention_heads * self.attention_head_dim
    }

    pub fn check(&self) -> Result<(), &'static str> {
        check_layers(&[self.num_layers, self.num_single_layers])?;
        let (rope, heads) =
            (self.axes_dims_rope, [self.num_attention_heads, self.attention_head_dim]);
        check_sizes(&[&rope[..], &heads].concat())?;
        let sizes =
            [self.width(), self.in_channels, self.joint_attention_dim, self.pooled_projection_dim];
        check_sizes(&sizes)?;
        if sizes.contains(&0) {
            Err("a size is zero")
        } else if self.patch_size != 1 || !self.in_channels.is_multiple_of(4) {
            Err("`patch_size` must be 1, and `in_channels` a multiple of 4")
        } else if self.out_channels.is_some_and(|it| it != self.in_channels) {
            Err("`out_channels` differs from `in_channels`, so this model needs an image as input")
        } else if rope.iter().sum::<usize>() != self.attention_head_dim
            || rope.iter().any(|it| it % 2 == 1)
        {
            Err("`axes_dims_rope` must be even numbers that add up to `attention_head_dim`")
        } else {
            Ok(())
        }
    }
}
