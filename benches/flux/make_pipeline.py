"""Writes a pipeline of FLUX.1-dev's shape with seeded random weights, and starting noise for it."""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from safetensors.torch import save_file
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

# Prompts are padded to a fixed length, so these small vocabularies change no work.
TOKENIZERS = Path(__file__).resolve().parents[2] / "tests/fixtures/pipeline/model"
IMAGE_TOKENS = 576 // 16 * (1024 // 16)


def randomise(model: torch.nn.Module) -> None:
    """Trained weights are about normal, and that decides how well they pack."""
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.6 * weight[0].numel() ** -0.5)
        else:
            weight.normal_(mean=float(name.endswith("weight")), std=0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    torch.manual_seed(7)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        clip = CLIPTextModel(
            CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2)
        )
        t5 = T5EncoderModel(
            T5Config(d_model=4096, d_ff=10240, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu")
        )
        flux = FluxTransformer2DModel(guidance_embeds=True)
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        )
    for model in [clip, t5, flux, vae]:
        randomise(model)
    words, t5_words = (AutoTokenizer.from_pretrained(TOKENIZERS / it) for it in ["tokenizer", "tokenizer_2"])
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    FluxPipeline(scheduler, vae, clip, words, t5, t5_words, flux).save_pretrained(folder)
    save_file({"latents": torch.randn(1, IMAGE_TOKENS, 64)}, folder / "noise.safetensors")


if __name__ == "__main__":
    main()
