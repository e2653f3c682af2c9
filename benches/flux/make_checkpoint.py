"""Writes a FLUX.1-dev transformer of seeded random weights, inputs for it, and diffusers' output."""

import argparse
import os
from pathlib import Path

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file

from run_diffusers import HEIGHTS, forward

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--blocks", type=int, nargs=2, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
args = parser.parse_args()

torch.manual_seed(7)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda"):
    model = FluxTransformer2DModel(num_layers=args.blocks[0], num_single_layers=args.blocks[1], guidance_embeds=True).requires_grad_(False)
    tensors = {
        "prompt_embeds": torch.randn(512, 4096),
        "pooled_prompt_embeds": torch.randn(1, 768),
        "latents": torch.randn(max(HEIGHTS) * 4, 64),
    }
torch.set_default_dtype(torch.float32)
# Trained weights are about normal, and that decides how well they pack.
for name, weight in model.named_parameters():
    if weight.dim() == 2:
        weight.normal_(std=0.6 * weight.shape[1] ** -0.5)
    else:
        weight.normal_(mean=float(name.endswith("weight")), std=0.05)
for height in HEIGHTS:
    tensors[f"velocity_{height}"] = forward(model, tensors, height)

model.save_pretrained(args.folder / "transformer")
save_file(tensors, args.folder / "tensors.safetensors")
# Writing back would otherwise compete with the first case.
os.sync()
