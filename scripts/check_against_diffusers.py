"""Checks the `denoise` example against diffusers' whole pipeline, on a tiny random FLUX.

The example's latents go through diffusers' decoder, and must give the pipeline's image. Arguments
go to the example, which must be built in release mode.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
sys.dont_write_bytecode = True
sys.path.append(str(ROOT / "tests/fixtures/flux"))
import make

vae = AutoencoderKL(
    down_block_types=["DownEncoderBlock2D"] * 4,
    up_block_types=["UpDecoderBlock2D"] * 4,
    block_out_channels=[8] * 4,
    norm_num_groups=2,
    scaling_factor=0.4,
    shift_factor=0.2,
).requires_grad_(False)
pipe = make.pipeline(vae)
with tempfile.TemporaryDirectory() as folder:
    pipe.save_pretrained(folder)
    save_file(make.inputs(), f"{folder}/prompt.safetensors")
    flags = {
        "model": folder,
        "embeddings": f"{folder}/prompt.safetensors",
        "output": f"{folder}/latents.safetensors",
        "height": make.HEIGHT,
        "width": make.WIDTH,
        "steps": make.STEPS,
        "dtype": "f32",
    }
    command = [ROOT / "target/release/examples/denoise", *(f"--{key}={it}" for key, it in flags.items())]
    subprocess.run(command + sys.argv[1:], check=True)
    decoded = vae.decode(load_file(flags["output"])["latents"]).sample
difference = (pipe.image_processor.postprocess(decoded, "pt") - make.run(pipe, "pt")).abs().max()
print(f"The images differ by at most {difference:.1e} of full scale.")
sys.exit(not difference < 1 / 255)
