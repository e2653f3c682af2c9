"""Times a bf16 `linear` in Triton with only the instructions of an RTX card, as a baseline on Hopper."""

import os
import statistics
import time
from collections.abc import Callable
from functools import cache, partial

os.environ["DISABLE_MMA_V3"] = "1"

import torch
import triton
import triton.language as tl

# Tile sizes, stages and warps that fit the 99 KiB of shared memory of an RTX card.
TILES = [(128, 128, 32, 4, 4), (128, 128, 64, 3, 4), (128, 256, 32, 4, 8), (256, 128, 32, 4, 8), (64, 128, 64, 3, 4)]


@triton.jit
def linear(  # type: ignore[no-untyped-def]
    x, weight, out, m, k: tl.constexpr, n: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    row_tile, column_tile = tl.swizzle2d(
        tl.program_id(0) // (n // BN), tl.program_id(0) % (n // BN), tl.cdiv(m, BM), n // BN, 8
    )
    rows, columns, inner = row_tile * BM + tl.arange(0, BM), column_tile * BN + tl.arange(0, BN), tl.arange(0, BK)
    left, right = x + (rows % m)[:, None] * k + inner[None, :], weight + columns[None, :] * k + inner[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, k, BK):
        total = tl.dot(tl.load(left + start), tl.load(right + start), total)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16), rows[:, None] < m)


def seconds(run: Callable[[], object], launches: int) -> float:
    """Back to back, as the `gpu` benchmark times ours. With pauses between launches a card runs faster."""
    start = time.perf_counter()
    for _ in range(launches):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / launches


@cache
def best_teraflops(m: int, k: int, n: int, launches: int, repeats: int) -> float:
    x, weight, out = (torch.randn(*it, dtype=torch.bfloat16, device="cuda") for it in [(m, k), (n, k), (m, n)])
    times = []
    for rows, columns, inner, stages, warps in TILES:
        launch = linear[(triton.cdiv(m, rows) * (n // columns),)]
        arguments, options = (x, weight, out, m, k, n, rows, columns, inner), {"num_stages": stages, "num_warps": warps}
        assert "wgmma" not in launch(*arguments, **options).asm["ptx"]
        torch.testing.assert_close(out[-64:], x[-64:] @ weight.T, atol=2, rtol=0.02)
        run = partial(launch, *arguments, **options)
        times.append(statistics.median([seconds(run, launches) for _ in range(1 + repeats)][1:]))
    return 2e-12 * m * k * n / min(times)
