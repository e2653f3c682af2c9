//! The decoder of diffusers' `AutoencoderKL`, for one image at a time. Its fields are named as in
//! a checkpoint.

pub(crate) mod blocks;
mod config;
mod tiles;

use burn::nn::GroupNorm;
use burn::nn::conv::Conv2d;
use burn::prelude::*;

pub use config::VaeConfig;

use blocks::{Attention, Resnet, Upsampler, activate_and_convolve, conv, convolve, norm};
use tiles::Tiles;

#[derive(Module, Debug)]
pub struct VaeDecoder<B: Backend> {
    post_quant_conv: Option<Conv2d<B>>,
    decoder: Decoder<B>,
}

#[derive(Module, Debug)]
struct Decoder<B: Backend> {
    conv_in: Conv2d<B>,
    mid_block: MidBlock<B>,
    up_blocks: Vec<UpBlock<B>>,
    conv_norm_out: GroupNorm<B>,
    conv_out: Conv2d<B>,
}

#[derive(Module, Debug)]
struct MidBlock<B: Backend> {
    resnets: (Resnet<B>, Resnet<B>),
    /// One or none.
    attentions: Vec<Attention<B>>,
}

#[derive(Module, Debug)]
struct UpBlock<B: Backend> {
    resnets: Vec<Resnet<B>>,
    /// One, or none in the last block.
    upsamplers: Vec<Upsampler<B>>,
}

impl VaeConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> VaeDecoder<B> {
        let widths = Vec::from_iter(self.block_out_channels.iter().copied().rev());
        let (groups, first, last) = (self.norm_num_groups, widths[0], widths[widths.len() - 1]);
        let resnet = |channels| Resnet::new(groups, channels, device);
        let up_block = |index: usize| {
            let (from, to) = (widths[index.saturating_sub(1)], widths[index]);
            let layer = |layer| resnet([if layer == 0 { from } else { to }, to]);
            let upsampler = (index + 1 < widths.len()).then(|| Upsampler::new(to, device));
            UpBlock {
                resnets: (0..=self.layers_per_block).map(layer).collect(),
                upsamplers: Vec::from_iter(upsampler),
            }
        };
        let attention = self.mid_block_add_attention.then(|| Attention::new(groups, first, device));
        VaeDecoder {
            post_quant_conv: (self.use_post_quant_conv)
                .then(|| conv([self.latent_channels; 2], 1, device)),
            decoder: Decoder {
                conv_in: conv([self.latent_channels, first], 3, device),
                mid_block: MidBlock {
                    resnets: (resnet([first; 2]), resnet([first; 2])),
                    attentions: Vec::from_iter(attention),
                },
                up_blocks: (0..widths.len()).map(up_block).collect(),
                conv_norm_out: norm(groups, last, device),
                conv_out: conv([last, self.out_channels], 3, device),
            },
        }
    }
}

impl<B: Backend> VaeDecoder<B> {
    /// From `[1, channels, height, width]` to a picture whose values run from -1 to 1, as tiles of
    /// `[rows, width, 3]` from the top. `tile_values` changes the memory, and not the picture.
    pub fn forward(&self, latents: Tensor<B, 4>, tile_values: usize) -> Vec<Tensor<B, 3>> {
        let Decoder { conv_in, mid_block, up_blocks, conv_norm_out, conv_out } = &self.decoder;
        let mut x = Tiles::of(latents.squeeze_dim::<3>(0).permute([1, 2, 0]), tile_values);
        x = self.post_quant_conv.iter().chain([conv_in]).fold(x, |x, conv| convolve(conv, x));
        x = mid_block.resnets.0.forward(x);
        x = mid_block.attentions.iter().fold(x, |x, it| it.forward(x));
        x = mid_block.resnets.1.forward(x);
        for UpBlock { resnets, upsamplers } in up_blocks {
            x = resnets.iter().fold(x, |x, it| it.forward(x));
            x = upsamplers.iter().fold(x, |x, it| it.forward(x));
        }
        activate_and_convolve(conv_norm_out, conv_out, x).iter().collect()
    }
}
