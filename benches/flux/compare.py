"""Runs FLUX.1-dev's shape under burn-offload and under diffusers, and prints a table and JSON.

It needs torch, diffusers, accelerate and nvidia-ml-py, a card of 32 GB or more to itself, about
64 GB of RAM, and 48 GB of disk. Each case has a process of its own.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pynvml

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from harness import benchmark, run  # noqa: E402

OURS = {
    "4GiB": "--budget 4GiB",
    "1.3GiB": "--budget 1.3GiB",
    "1.3GiB, lossless": "--budget 1.3GiB --storage lossless",
    "400MiB": "--budget 400MiB",
    "4GiB, fp8": "--budget 4GiB --storage fp8_e4m3",
    "1.3GiB, from disk": "--budget 1.3GiB --host-budget 1GiB",
    "8GiB card, 10GiB host": "--card 8GiB --host-budget 10GiB",
    "4GiB, 1024 pixels": "--budget 4GiB --height 1024",
    "8GiB, 1024 pixels": "--budget 8GiB --height 1024",
    "4GiB, 1024 pixels, unfused": "--budget 4GiB --height 1024 --unfused",
}
THEIRS = {
    "resident": "",
    "leaf, record_stream": "--level leaf --record-stream",
    "leaf": "--level leaf",
    "block, record_stream": "--level block --record-stream",
    "block": "--level block",
    "leaf, record_stream, fp8": "--level leaf --record-stream --fp8",
    "leaf, record_stream, from disk": "--level leaf --record-stream --disk",
}
# In place of all those, with `--gguf`. diffusers goes first, and leaves its output for ours to check.
THEIRS_IN_GGUF = {"resident": "--gguf", "leaf, record_stream": "--gguf --level leaf --record-stream"}
OURS_IN_GGUF = {"2GiB": "--budget 2GiB --gguf Q4_K.gguf --lora lora.safetensors"}


def add_their_floors(rows):
    """They have no budget, so all that they held counts as one."""
    link = [row["link_gb_per_s"] for row in rows if "link_gb_per_s" in row]
    theirs = [row for row in rows if "allocated_bytes" in row]
    resident = next((row["step_ms"] for row in theirs if row["case"].endswith("resident")), None)
    for row in theirs if link and resident else []:
        copying = (row["stored_bytes"] - row["allocated_bytes"]) / max(link) / 1e6
        row |= {"resident_ms": resident, "ratio_to_floor": row["step_ms"] / max(resident, copying)}


def print_table(rows):
    def size(count):
        return f"{count / 2**30:.2f} GiB"

    columns = {
        "Case": ("case", str),
        "Step": ("step_ms", "{:.0f} ms".format),
        "With a LoRA": ("step_with_lora_ms", lambda it: f"{it:.0f} ms" if it else ""),
        "÷ floor": ("ratio_to_floor", "{:.2f}".format),
        "Resident": ("resident_ms", "{:.0f} ms".format),
        "Weights": ("weight_bytes", size),
        "Allocated": ("allocated_bytes", size),
        "Driver's peak": ("driver_bytes", size),
        "Host": ("host_bytes", size),
        "Set-up": ("set_up_s", "{:.1f} s".format),
    }
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        print("|", " | ".join(show(row[key]) if key in row else "" for key, show in columns.values()), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="[default: target/flux, or target/flux-gguf]")
    parser.add_argument("--gguf", action="store_true", help="the cases for a file in Q4_K, and a LoRA")
    parser.add_argument("--cases", default="", help="a regular expression for those to run")
    parser.add_argument("--repeats", default="3")
    parser.add_argument("--traces", type=Path, help="a folder for the timelines of our cases")
    parser.add_argument("--bench", type=Path, help="a built `gpu` benchmark, in place of `cargo bench`")
    args = parser.parse_args()

    maker, ours, theirs = "make_checkpoint.py", OURS, THEIRS
    if args.gguf:
        maker, ours, theirs = "make_variants.py", OURS_IN_GGUF, THEIRS_IN_GGUF
    bench = list(benchmark(args.bench))
    args.checkpoint = args.checkpoint or HERE.parents[1] / ("target/flux-gguf" if args.gguf else "target/flux")
    if not (args.checkpoint / "tensors.safetensors").exists():
        subprocess.run([sys.executable, HERE / maker, args.checkpoint], check=True)
    bench += ["flux", "--json", "--repeats", args.repeats, "--checkpoint", args.checkpoint.resolve()]
    script = [sys.executable, HERE / "run_diffusers.py", args.checkpoint]
    commands = {f"burn-offload, {name}": bench + flags.split() for name, flags in ours.items()}
    for name, command in commands.items() if args.traces else []:
        command += ["--trace", args.traces.resolve() / (re.sub(r"[^\w.]+", "-", name) + ".json")]
    commands = {f"diffusers, {name}": script + flags.split() for name, flags in theirs.items()} | commands

    pynvml.nvmlInit()
    card, rows = pynvml.nvmlDeviceGetHandleByIndex(0), []
    for name, command in commands.items():
        if re.search(args.cases, name):
            start = time.monotonic()
            rows.append({"case": name} | run(command))
            print(f"[{time.monotonic() - start:.0f} s]", json.dumps(rows[-1]), file=sys.stderr, flush=True)
    add_their_floors(rows)
    print_table(rows)
    print(json.dumps({"benchmark": "flux", "card": pynvml.nvmlDeviceGetName(card), "rows": rows}))
    sys.exit(any("error" in row for row in rows))


main()
