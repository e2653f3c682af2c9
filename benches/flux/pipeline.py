"""Times FLUX.1-dev's shape from a prompt to a picture: against diffusers, and by the card's free memory.

It needs torch, diffusers, transformers, accelerate and nvidia-ml-py, a card of 40 GB or more to
itself, about 80 GB of RAM, and 34 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from harness import ROOT, Command, Row, watch

GIB = 1 << 30
# In GiB: a little more than our activations, the gaps in the pool and the context take at 576 × 1024.
BESIDE_WEIGHTS = 1.8


def checked(command: Command) -> Row:
    start = time.time()
    row = watch(command)
    if "error" in row:
        sys.exit(row["error"])
    print(json.dumps(row), file=sys.stderr, flush=True)
    return row | {"started_at": start}


def first_picture_seconds(row: Row) -> float:
    """From the start of our process."""
    return os.path.getmtime(row["outputs"][0]) - row["started_at"]


def compare(image: Command, flags: Command, folder: Path, budget: str | None) -> None:
    def show(case: str, again: float, first: float, row: Row) -> None:
        sizes = " | ".join(f"{row[key] / GIB:.2f} GiB" for key in ["driver_bytes", "host_bytes"])
        print(f"| {case} | {again:.1f} s | {first:.1f} s | {sizes} |", flush=True)

    flags, noise = [*flags, "--height", "576"], ["--latents", str(folder / "noise.safetensors")]
    print("| Case | Once loaded | From the start | Driver's peak | Host |\n|---|---|---|---|---|")
    row = checked([sys.executable, HERE / "draw_with_diffusers.py", *flags, *noise, "--output", folder / "theirs.png"])
    show("diffusers", row["seconds"], row["finished_first_at"] - row["started_at"], row)
    budget = budget or f"{row['driver_bytes'] / GIB - BESIDE_WEIGHTS:.1f}GiB"
    ours = [*image, *flags, "--budget", budget, "--output", folder / "ours.png"]
    # This one also compiles the kernels.
    checked([*ours, *noise])
    for storage in ["native", "lossless"]:
        row = checked([*ours, "--count", "2", "--storage", storage])
        # The prompt is encoded only once, so that part includes reading the encoders.
        clip, t5, _, _, flux, vae = (stage["seconds"] for stage in row["stages"])
        show(f"burn-offload, {budget}, {storage}", clip + t5 + flux + vae, first_picture_seconds(row), row)

    first, second = (np.asarray(Image.open(folder / name), dtype=float) for name in ["ours.png", "theirs.png"])
    print(f"From the same noise, pixels differ by {abs(first - second).mean():.2f} and spread by {second.std():.0f}.")


def by_free_memory(image: Command, flags: Command, folder: Path, sizes: list[int]) -> None:
    print("| Free | From the start | A step | Driver's peak |\n|---|---|---|---|")
    draw = [*image, *flags, "--height", "1024", "--output", folder / "ours.png"]
    # To compile the kernels.
    checked(draw)
    for size in sizes:
        taken = torch.empty(torch.cuda.mem_get_info()[0] - size * GIB, dtype=torch.uint8, device="cuda")
        row = checked(draw)
        seconds, step, peak = first_picture_seconds(row), np.median(row["step_seconds"]), row["driver_bytes"]
        print(f"| {size} GiB | {seconds:.1f} s | {1e3 * step:.0f} ms | {peak / GIB:.1f} GiB |", flush=True)
        del taken
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=ROOT / "target/flux-pipeline")
    parser.add_argument("--program", type=Path, help="the built program, in place of `cargo build`")
    parser.add_argument("--only", choices=["diffusers", "free"])
    parser.add_argument("--budget", help="for the comparison [default: what keeps our peak below diffusers']")
    parser.add_argument("--free", type=int, nargs="+", default=[4, 8, 12, 16, 24], metavar="GIB")
    args = parser.parse_args()

    if not args.program:
        subprocess.run(["cargo", "build", "--release", "-p", "burn-offload-cli"], cwd=ROOT, check=True)
    if not (args.checkpoint / "noise.safetensors").exists():
        subprocess.run([sys.executable, HERE / "make_pipeline.py", args.checkpoint], check=True)
        # Writing back would otherwise compete with the first case.
        os.sync()
    image = [args.program or ROOT / "target/release/burn-offload", "image", "--backend", "cuda", "--json"]
    flags = ["--model", args.checkpoint, "--prompt", "a red kite", "--width", "1024", "--steps", "30"]
    print(f"On {torch.cuda.get_device_name()}:")
    if args.only != "free":
        compare(image, flags, args.checkpoint, args.budget)
    if args.only != "diffusers":
        by_free_memory(image, flags, args.checkpoint, args.free)


if __name__ == "__main__":
    main()
