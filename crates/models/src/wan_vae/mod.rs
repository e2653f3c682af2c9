//! The decoder of diffusers' `AutoencoderKLWan`. Its fields are named as in a checkpoint.
//!
//! Its convolutions look only back in time, and by two frames. So it takes one latent frame at a
//! time, and its memory does not grow with the video's length.

mod blocks;
mod config;

use burn::nn::conv::Conv3d;
use burn::prelude::*;

pub use blocks::History;
pub use config::WanVaeConfig;

use blocks::{Attention, Frame, Norm, Resnet, Upsampler, conv};

#[derive(Module, Debug)]
pub struct WanDecoder<B: Backend> {
    post_quant_conv: Conv3d<B>,
    decoder: Decoder<B>,
}

#[derive(Module, Debug)]
struct Decoder<B: Backend> {
    conv_in: Conv3d<B>,
    mid_block: MidBlock<B>,
    up_blocks: Vec<UpBlock<B>>,
    norm_out: Norm<B>,
    conv_out: Conv3d<B>,
}

#[derive(Module, Debug)]
struct MidBlock<B: Backend> {
    resnets: (Resnet<B>, Resnet<B>),
    attentions: [Attention<B>; 1],
}

#[derive(Module, Debug)]
struct UpBlock<B: Backend> {
    resnets: Vec<Resnet<B>>,
    /// One, or none in the last block.
    upsamplers: Vec<Upsampler<B>>,
}

impl WanVaeConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> WanDecoder<B> {
        let widths = self.widths();
        let (first, last) = (widths[0], widths[widths.len() - 1]);
        let up_block = |index: usize| {
            // An upsampler halves the channels.
            let (from, to) =
                (index.checked_sub(1).map_or(first, |it| widths[it] / 2), widths[index]);
            let layer = |layer| Resnet::new([if layer == 0 { from } else { to }, to], device);
            let doubles_frames = || self.halves_frames[self.halves_frames.len() - 1 - index];
            let upsampler =
                (index + 1 < widths.len()).then(|| Upsampler::new(to, doubles_frames(), device));
            UpBlock {
                resnets: (0..=self.num_res_blocks).map(layer).collect(),
                upsamplers: Vec::from_iter(upsampler),
            }
        };
        WanDecoder {
            post_quant_conv: conv([self.z_dim; 2], [1; 3], device),
            decoder: Decoder {
                conv_in: conv([self.z_dim, first], [3; 3], device),
                mid_block: MidBlock {
                    resnets: (Resnet::new([first; 2], device), Resnet::new([first; 2], device)),
                    attentions: [Attention::new(first, device)],
                },
                up_blocks: (0..widths.len()).map(up_block).collect(),
                norm_out: Norm::new(last, device),
                conv_out: conv([last, self.out_channels], [3; 3], device),
            },
        }
    }
}

impl<B: Backend> WanDecoder<B> {
    /// From a video's next latent frame, as `[channels, rows, columns]`, to its next frames. Those
    /// are `[height, width, 3]`, with values from about -1 to 1.
    pub fn forward(&self, latents: Tensor<B, 3>, history: &mut History<B>) -> Vec<Frame<B>> {
        let Decoder { conv_in, mid_block, up_blocks, norm_out, conv_out } = &self.decoder;
        let is_first = history.is_empty();
        let mut x = history.convolve(&self.post_quant_conv, latents.permute([1, 2, 0]));
        x = history.convolve(conv_in, x);
        x = mid_block.attentions[0].forward(mid_block.resnets.0.forward(x, history));
        let mut frames = vec![mid_block.resnets.1.forward(x, history)];
        for UpBlock { resnets, upsamplers } in up_blocks {
            for resnet in resnets {
                frames = frames.into_iter().map(|x| resnet.forward(x, history)).collect();
            }
            for upsampler in upsamplers {
                frames = upsampler.forward(frames, is_first, history);
            }
        }
        frames.into_iter().map(|x| history.convolve(conv_out, norm_out.activate(x))).collect()
    }
}
