"""Times Z-Image-Turbo's or Wan 14B's shape from a prompt to its file, against diffusers' group offloading.

The weights are seeded random numbers. It needs torch, diffusers, transformers, accelerate and
nvidia-ml-py, a card of 48 GB or more to itself, about 100 GB of RAM, and 41 GB of disk. Other flags
go to the program.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.hooks import apply_group_offloading
from harness import ROOT, Command, Row, watch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM, UMT5Config, UMT5EncoderModel

PROMPT = "a red kite in the wind over a quiet harbour"
GIB = 1 << 30


@dataclass
class Family:
    command: str
    noise: tuple[int, ...]
    steps: int
    budget: str
    guidance: float
    # What follows an output's name.
    ending: str


FAMILIES = {
    "z-image": Family("image", (1, 16, 128, 128), 8, "2GiB", 0.0, ".png"),
    "wan": Family("video", (1, 16, 21, 60, 104), 3, "1GiB", 5.0, "/"),
}


def models(family: str) -> dict[str, Any]:
    if family == "wan":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        sizes = {"vocab_size": 256_384, "d_model": 4096, "d_ff": 10_240, "num_heads": 64, "num_layers": 24}
        return {
            "text_encoder": UMT5EncoderModel(UMT5Config(**sizes)),
            "transformer": diffusers.WanTransformer3DModel(),
            "vae": diffusers.AutoencoderKLWan(),
            "scheduler": diffusers.UniPCMultistepScheduler(**flow),
        }
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    shape = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
    return {
        "text_encoder": Qwen3ForCausalLM(Qwen3Config(tie_word_embeddings=True, **sizes)),
        "transformer": diffusers.ZImageTransformer2DModel(),
        "vae": diffusers.AutoencoderKL(scaling_factor=0.3611, shift_factor=0.1159, **blocks, **shape),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    }


def make(family: str, folder: Path) -> None:
    torch.manual_seed(7)
    noise = {"latents": torch.randn(FAMILIES[family].noise)}
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        parts = models(family)
    for model in (it for it in parts.values() if isinstance(it, torch.nn.Module)):
        for name, weight in model.named_parameters():
            if weight.squeeze().dim() > 1:
                weight.normal_(std=0.6 * weight[0].numel() ** -0.5)
            else:
                weight.normal_(mean=float(name.endswith(("weight", "gamma"))), std=0.05)
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "tests/fixtures/diffusion" / family / "tokenizer")
    kind = diffusers.WanPipeline if family == "wan" else diffusers.ZImagePipeline
    kind(tokenizer=tokenizer, **parts).save_pretrained(folder)
    save_file(noise, folder / "noise.safetensors")


def time_diffusers(family: str, folder: Path, level: str) -> None:
    """Makes the file twice, and prints a line of JSON."""
    case, cuda = FAMILIES[family], torch.device("cuda")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.bfloat16)
    pipe.set_progress_bar_config(disable=True)
    streamed = {"use_stream": True, "record_stream": True}
    apply_group_offloading(pipe.text_encoder, cuda, offload_type="leaf_level", **streamed)
    apply_group_offloading(pipe.transformer, cuda, offload_type=level, num_blocks_per_group=1, **streamed)
    pipe.vae.to(cuda)
    marks = []

    def mark(*arguments: Any) -> Any:
        torch.cuda.synchronize()
        marks.append(time.time())
        return arguments[-1]

    settings = {"num_inference_steps": case.steps, "guidance_scale": case.guidance, "callback_on_step_end": mark}
    (folder / "theirs").mkdir(exist_ok=True)
    # As in the program, the prompt is encoded once for both files.
    prompts = pipe.encode_prompt(PROMPT, device=cuda, do_classifier_free_guidance=case.guidance > 0, max_sequence_length=512)
    settings |= dict(zip(["prompt_embeds", "negative_prompt_embeds"], prompts, strict=True))
    ends = []
    for _ in range(2):
        frames = pipe(latents=load_file(folder / "noise.safetensors")["latents"], output_type="pt", **settings)[0]
        mark(None)
        pixels = (frames.reshape(-1, *frames.shape[-3:]).float() * 255).round().byte().permute(0, 2, 3, 1).cpu()
        for number, frame in enumerate(pixels.numpy(), 1):
            Image.fromarray(frame).save(folder / f"theirs/{number:04}.png", compress_level=1)
        ends.append(time.time())
    times = {"step": marks[-2] - marks[-3], "decoding": marks[-1] - marks[-2], "loaded": ends[1] - ends[0]}
    print(json.dumps(times | {"first_at": ends[0]}), flush=True)


def checked(command: Command) -> Row:
    start = time.time()
    row = watch(command)
    if "error" in row:
        sys.exit(row["error"])
    return row | {"started_at": start}


def pixels_of(path: Path) -> np.ndarray:
    return np.array([Image.open(it) for it in (sorted(path.iterdir()) if path.is_dir() else [path])], dtype=np.int16)


def show(case: str, row: Row) -> None:
    times = [row["loaded"], row["first_at"] - row["started_at"], row["step"], row["decoding"]]
    print(f"| {case} | " + " | ".join(f"{it:.2f} s" for it in times) + f" | {row['driver_bytes'] / GIB:.2f} GiB |", flush=True)


def time_ours(command: Command, case: Family, folder: Path) -> Row:
    output = f"{folder}/ours{case.ending}"
    command = [*command, "--prompt", PROMPT, "--steps", str(case.steps), "--guidance", str(case.guidance), "-o", output]
    # This one also compiles the kernels.
    checked([*command, "--latents", folder / "noise.safetensors"])
    row = checked([*command, "--count", "2"])
    print(json.dumps({key: row[key] for key in ["stages", "step_seconds"]}), file=sys.stderr)
    first, second = map(os.path.getmtime, row["outputs"])
    decoding = row["stages"][-1]["seconds"]
    return row | {"loaded": second - first, "first_at": first, "step": row["step_seconds"][-1], "decoding": decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--checkpoint", type=Path, help="[default: under target/]")
    parser.add_argument("--program", type=Path, default=ROOT / "target/release/burn-offload")
    parser.add_argument("--budget", help="[default: the family's]")
    parser.add_argument("--level", choices=["leaf_level", "block_level"], default="block_level", help="diffusers'")
    parser.add_argument("--only", choices=["make", "diffusers", "ours"], help="do that part in this process")
    args, others = parser.parse_known_args()
    case, folder = FAMILIES[args.family], args.checkpoint or ROOT / "target" / args.family
    torch.set_grad_enabled(False)
    if args.only == "make":
        return make(args.family, folder)
    if args.only == "diffusers":
        return time_diffusers(args.family, folder, args.level)

    script: Command = [sys.executable, __file__, args.family, "--checkpoint", folder, "--level", args.level]
    if not (folder / "noise.safetensors").exists():
        subprocess.run([*script, "--only", "make"], check=True)
        # Writing back would otherwise compete with the first case.
        os.sync()
    print("| Case | A second file | The first, from the start | A step | Decoding | Driver's peak |\n|---|---|---|---|---|---|")
    ours: Command = [args.program, case.command, "--backend", "cuda", "--json", "--model", folder, *others]
    budget = args.budget or case.budget
    show(f"burn-offload, {budget}", time_ours([*ours, "--budget", budget], case, folder))
    if args.only != "ours":
        show(f"diffusers, {args.level}", checked([*script, "--only", "diffusers"]))
        first, second = pixels_of(folder / f"ours{case.ending}"), pixels_of(folder / "theirs")
        print(f"From the same noise, pixels differ by {abs(first - second).mean():.2f} and spread by {second.std():.0f}.")


if __name__ == "__main__":
    main()
