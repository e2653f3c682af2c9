"""Runs a step of Wan 2.1 T2V 14B under burn-offload and under diffusers, on seeded random weights.

It needs torch, diffusers, accelerate and nvidia-ml-py, a card of 48 GB or more to itself, about
80 GB of RAM, and 29 GB of disk. Each case has a process of its own.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import diffusers
import torch
from diffusers import WanTransformer3DModel
from diffusers.hooks import apply_group_offloading
from harness import ROOT, Command, benchmark, run
from safetensors.torch import load_file, save_file

TIMESTEP, WARM_UP_STEPS, TIMED_STEPS = 500.0, 2, 3
MODES = ["resident", "resident, compiled", "offloaded", "offloaded, compiled"]


def velocity(model: WanTransformer3DModel, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    timestep = torch.tensor([TIMESTEP], device="cuda")
    (output,) = model(tensors["latents"][None], timestep, tensors["text"][None], return_dict=False)
    torch.cuda.synchronize()
    return output[0].contiguous()


def make_checkpoint(folder: Path, layers: int) -> None:
    torch.manual_seed(7)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = WanTransformer3DModel(num_layers=layers)
        tensors = {"latents": torch.randn(16, 21, 60, 104), "text": torch.randn(512, 4096)}
    torch.set_default_dtype(torch.float32)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.normal_(std=0.6 * weight.shape[1] ** -0.5)
        elif weight.dim() == 1:
            weight.normal_(mean=float(name.endswith("weight")), std=0.05)
    tensors["velocity"] = velocity(model, tensors)
    model.save_pretrained(folder / "transformer")
    save_file(tensors, folder / "tensors.safetensors")


def time_diffusers(folder: Path, mode: str) -> None:
    start = time.perf_counter()
    tensors = load_file(folder / "tensors.safetensors", device="cuda")
    model = WanTransformer3DModel.from_pretrained(folder / "transformer", torch_dtype=torch.bfloat16)
    if mode.startswith("offloaded"):
        options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
        apply_group_offloading(model, torch.device("cuda"), offload_type="block_level", **options)
    else:
        model.cuda()
    if mode == "offloaded, compiled":
        # The hooks break the graph at every block.
        torch._dynamo.config.cache_size_limit = 10_000
        model.compile()
    elif mode == "resident, compiled":
        model.compile_repeated_blocks()

    ends = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        velocity(model, tensors)
        ends.append(time.perf_counter())
    print("warm", file=sys.stderr, flush=True)
    steps = [ends[index] - ends[index - 1] for index in range(WARM_UP_STEPS, len(ends))]
    row = {"version": diffusers.__version__, "step_ms": 1e3 * statistics.median(steps), "set_up_s": ends[0] - start}
    print(json.dumps({"rows": [row]}))


def compare(args: argparse.Namespace) -> None:
    ours = benchmark(args.bench)
    script: Command = [sys.executable, __file__, "--checkpoint", args.checkpoint.resolve()]
    if not (args.checkpoint / "tensors.safetensors").exists():
        subprocess.run([*script, "--layers", str(args.layers), "--only-make"], check=True)
    commands: dict[str, Command] = {
        "burn-offload": [*ours, "wan", "--json", "--repeats", "3", "--checkpoint", args.checkpoint.resolve()]
    }
    commands |= {f"diffusers, {mode}": [*script, "--only-time", mode] for mode in MODES}
    rows = []
    for name, command in commands.items():
        if re.search(args.cases, name):
            rows.append({"case": name} | run(command))
            print(json.dumps(rows[-1]), flush=True)
    sys.exit(any("error" in row for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, default=ROOT / "target/wan")
    parser.add_argument("--layers", type=int, default=40, help="for a checkpoint that is yet to be made")
    parser.add_argument("--cases", default="", help="a regular expression for those to run")
    parser.add_argument("--bench", type=Path, help="a built `gpu` benchmark, in place of `cargo bench`")
    parser.add_argument("--only-make", action="store_true", help="write the checkpoint and end")
    parser.add_argument("--only-time", choices=MODES, help="time that mode of diffusers in this process")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.only_make:
        make_checkpoint(args.checkpoint, args.layers)
    elif args.only_time:
        time_diffusers(args.checkpoint, args.only_time)
    else:
        compare(args)


if __name__ == "__main__":
    main()
