"""Compares this crate's kernels with PyTorch's, for speed and for error.

It needs torch, triton, safetensors and nvidia-ml-py. It fails if an error is over twice PyTorch's.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import Command, Row, benchmark
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

Case = dict[str, torch.Tensor]
ROUNDS, REPEATS = 3, 3


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def make_cases() -> dict[str, Case]:
    torch.manual_seed(0)
    cases = {}
    for dtype in [torch.bfloat16, torch.float16]:
        new, prefix = partial(normal, dtype=dtype), str(dtype).removeprefix("torch.")
        for rows, depth, columns in [(1, 4096, 4096), (77, 1001, 333), (512, 3072, 3072), (300, 12288, 1024)]:
            case = {"input": new(rows, depth), "weight": new(columns, depth), "bias": new(columns)}
            cases[f"{prefix}-linear-{rows}x{depth}x{columns}"] = case
        for channels, filters, height, width in [(16, 512, 9, 13), (100, 3, 31, 40), (256, 128, 34, 64)]:
            weight = new(filters, channels, 3, 3)
            case = {"input": new(2, channels, height, width), "weight": weight, "bias": new(filters)}
            cases[f"{prefix}-conv-{channels}x{filters}"] = case
        for width in [136, 3072]:
            case = {"input": 3 * new(77, width) + 1, "weight": new(width), "bias": new(width)}
            cases[f"{prefix}-layer_norm-{width}"] = case
        kinds = ["plain", "causal", "mask", "bias"]
        for head, (queries, keys), kind in itertools.product([64, 128], [(1, 333), (777, 2047)], kinds):
            case = {"query": 2 * new(2, 3, queries, head), "key": new(2, 3, keys, head), "value": new(2, 3, keys, head)}
            if kind == "mask":
                case["mask"] = torch.rand(2, 3, queries, keys, device="cuda") < 0.5
            if kind == "bias":
                case["bias"] = new(2, 3, queries, keys)
            cases[f"{prefix}-attention-{kind}-{head}-{queries}x{keys}"] = case
    return cases


def torch_output(name: str, case: Case) -> torch.Tensor:
    if "conv" in name:
        return F.conv2d(case["input"], case["weight"], case["bias"], padding=1)
    if "layer_norm" in name:
        return F.layer_norm(case["input"], case["weight"].shape, case["weight"], case["bias"])
    if "linear" in name:
        return F.linear(case["input"], case["weight"], case["bias"])
    queries, keys = case["query"].shape[2], case["key"].shape[2]
    # PyTorch's masks are true for what is seen, and Burn's causal one is aligned with the last key.
    mask = ~case["mask"] if "mask" in case else case.get("bias")
    if "causal" in name:
        mask = torch.ones(queries, keys, dtype=torch.bool, device="cuda").tril(keys - queries)
    return F.scaled_dot_product_attention(case["query"], case["key"], case["value"], mask)


def error_ratios(folder: Path, cases: dict[str, Case]) -> dict[str, float]:
    """Our largest error over PyTorch's, both against f64."""
    ratios = {}
    for name, case in cases.items():
        exact = torch_output(name, {key: it.double() if it.is_floating_point() else it for key, it in case.items()})
        theirs = torch_output(name, case)
        for path in folder.glob(f"{name}.*"):
            ours = torch.frombuffer(bytearray(path.read_bytes()), dtype=theirs.dtype).view(exact.shape).cuda()
            ratios[path.name] = ((ours - exact).abs().max() / (theirs - exact).abs().max()).nan_to_num(torch.inf).item()
    assert len(ratios) == len(cases) + sum("attention" in name or "linear" in name for name in cases), "some outputs are missing"
    return ratios


def torch_ms(row: Row) -> float:
    run: Callable[[], torch.Tensor]
    if row["op"].startswith("linear"):
        rows, depth, columns = row["shape"]
        run = partial(F.linear, normal(rows, depth), normal(columns, depth), normal(columns))
    elif row["op"] == "conv2d":
        channels, height, width = row["shape"]
        image = normal(1, height, width, channels).permute(0, 3, 1, 2)
        run = partial(F.conv2d, image, normal(channels, channels, 3, 3), normal(channels), padding=1)
    else:
        run = partial(F.scaled_dot_product_attention, *(normal(1, *row["shape"], 128) for _ in range(3)))

    def once() -> float:
        start = time.perf_counter()
        for _ in range(row["launches"]):
            run()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / row["launches"]

    def median() -> float:
        return statistics.median([once() for _ in range(1 + REPEATS)][1:])

    if row["op"] != "attention_ampere":
        return median()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return median()


def compare_speeds(command: Command) -> None:
    rounds = []
    # The card slows as it warms, so the two take turns.
    for _ in range(ROUNDS):
        output = subprocess.run([*command, "--repeats", str(REPEATS)], stdout=subprocess.PIPE, check=True).stdout
        rounds.append([row | {"torch_ms": torch_ms(row)} for row in json.loads(output)["rows"]])
    print(f"On {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, in TFLOP/s:")
    for rows in zip(*rounds):
        ours = statistics.median(row["teraflops"] for row in rows)
        theirs = statistics.median(row["teraflops"] * row["ms"] / row["torch_ms"] for row in rows)
        print(f"{rows[0]['op']} {rows[0]['shape']}: {ours:.0f} against {theirs:.0f}, {ours / theirs:.2f} ×")


def compare_with_triton(command: Command) -> None:
    """Both use only the instructions and the shared memory of an RTX card."""
    from triton_mma import best_teraflops

    flags = ["--kernels", "ampere", "--repeats", str(REPEATS)]
    rows = json.loads(subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=True).stdout)["rows"]
    for row in (it for it in rows if it["op"].startswith("linear")):
        ours, theirs = row["teraflops"], best_teraflops(*row["shape"], row["launches"], REPEATS)
        print(f"{row['op']} {row['shape']} as on an RTX card: {ours:.0f} against Triton's {theirs:.0f}, {ours / theirs:.2f} ×")


def compare_errors(command: Command) -> None:
    cases = make_cases()
    with tempfile.TemporaryDirectory() as folder:
        tensors = {f"{name}.{key}": it for name, case in cases.items() for key, it in case.items()}
        save_file(tensors, Path(folder, "inputs.safetensors"))
        subprocess.run([*command, "--cases", folder], stdout=subprocess.DEVNULL, check=True)
        ratios = error_ratios(Path(folder), cases)
    print(f"Of {len(ratios)} errors as multiples of PyTorch's, the median is {statistics.median(ratios.values()):.2f}")
    for name in sorted(ratios, key=ratios.__getitem__)[-5:]:
        print(f"{ratios[name]:.2f} in {name}")
    sys.exit(max(ratios.values()) > 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, help="a built `gpu` benchmark, in place of `cargo bench`")
    parser.add_argument("--only", choices=["speed", "triton", "error"])
    args = parser.parse_args()
    command = [*benchmark(args.bench), "kernels", "--json"]
    for name, compare in [("speed", compare_speeds), ("triton", compare_with_triton), ("error", compare_errors)]:
        if args.only in [None, name]:
            compare(command)


if __name__ == "__main__":
    main()
