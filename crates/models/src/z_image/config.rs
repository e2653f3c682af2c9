//! The fields of a `ZImageTransformer2DModel`'s `config.json`.

use serde::Deserialize;

use crate::limits::{check_layers, check_sizes};

/// The default is what diffusers takes for a field that is left out, which is Z-Image's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct ZImageConfig {
    pub all_patch_size: Vec<usize>,
    pub all_f_patch_size: Vec<usize>,
    pub in_channels: usize,
    pub dim: usize,
    pub n_layers: usize,
    pub n_refiner_layers: usize,
    pub n_heads: usize,
    pub norm_eps: f64,
    pub qk_norm: bool,
    pub cap_feat_dim: usize,
    pub rope_theta: f64,
    pub t_scale: f64,
    /// The parts of a head that turn with the place in the text, the row and the column.
    pub axes_dims: [usize; 3],
    /// Only the models that edit a picture have it.
    pub siglip_feat_dim: Option<usize>,
}

impl Default for ZImageConfig {
    fn default() -> Self {
        Self {
            all_patch_size: vec![2],
            all_f_patch_size: vec![1],
            in_channels: 16,
            dim: 3840,
            n_layers: 30,
            n_refiner_layers: 2,
            n_heads: 30,
            norm_eps: 1e-5,
            qk_norm: true,
            cap_feat_dim: 2560,
            rope_theta: 256.0,
            t_scale: 1000.0,
            axes_dims: [32, 48, 48],
            siglip_feat_dim: None,
        }
    }
}

impl ZImageConfig {
    /// The width of the timestep's embedding.
    pub(super) fn time_width(&self) -> usize {
        self.dim.min(256)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let sizes = [self.dim, self.n_heads, self.in_channels, self.cap_feat_dim];
        check_layers(&[self.n_layers, self.n_refiner_layers])?;
        check_sizes(&[&sizes[..], &self.axes_dims].concat())?;
        if sizes.contains(&0) || self.norm_eps <= 0.0 || self.rope_theta <= 0.0 {
            Err("its sizes, `norm_eps` and `rope_theta` must be above zero")
        } else if self.all_patch_size != [2] || self.all_f_patch_size != [1] {
            Err("`all_patch_size` must be [2], and `all_f_patch_size` [1]")
        } else if self.axes_dims.iter().sum::<usize>() * self.n_heads != self.dim
            || self.axes_dims.iter().any(|it| it % 2 == 1)
        {
            Err("`axes_dims` must be even numbers that add up to `dim` ÷ `n_heads`")
        } else if self.siglip_feat_dim.is_some() {
            Err("it has `siglip_feat_dim`, and only the text-to-image models are supported")
        } else {
            Ok(())
        }
    }
}
