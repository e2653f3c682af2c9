"""Draws a picture twice with all four models offloaded at leaf level, and prints a line of JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from diffusers import FluxPipeline
from diffusers.hooks import apply_group_offloading
from safetensors.torch import load_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ["--model", "--latents", "--output"]:
        parser.add_argument(flag, type=Path, required=True)
    for flag in ["--height", "--width", "--steps"]:
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--prompt", required=True)
    args = parser.parse_args()

    pipe = FluxPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    for model in [pipe.text_encoder, pipe.text_encoder_2, pipe.transformer, pipe.vae]:
        apply_group_offloading(
            model, torch.device("cuda"), offload_type="leaf_level", use_stream=True, record_stream=True
        )
    settings = {"height": args.height, "width": args.width, "num_inference_steps": args.steps}
    for _ in range(2):
        start = time.perf_counter()
        (picture,) = pipe(args.prompt, latents=load_file(args.latents)["latents"], **settings).images
        seconds = time.perf_counter() - start
        picture.save(args.output)
    print(json.dumps({"seconds": seconds, "finished_first_at": time.time() - seconds}), flush=True)


if __name__ == "__main__":
    main()
