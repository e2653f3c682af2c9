"""Times llama.cpp and burn-offload on the same random GGUF files, with the same VRAM for weights.

Each run reads a prompt of 2048 tokens and then samples. llama.cpp gets the best of the flags that
are listed for a case. It needs the `gguf` package, and PyTorch to measure the link.

`pack_llama_cpp.sh` cuts llama.cpp down to what these files need. Build the program first:
cargo build --release -p burn-offload-cli
"""

import argparse
import json
import os
import random
import re
import statistics
import string
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import random_gguf

PROMPT_TOKENS = 2048
SAMPLING = {"top-k": "40", "top-p": "1", "min-p": "0", "seed": "1"}
COMMON_PEER_FLAGS = "-no-cnv --perf --ignore-eos --temp 1 -fit off -c 4096 -b 2048 -ub 2048"
CPU_CORES = 2
GIB = 1 << 30


@dataclass(frozen=True)
class Case:
    shape: str
    budget_gib: float | None
    peer_flags: tuple[str, ...]
    is_on_cpu: bool = False


CASES = {
    "moe-resident": Case("qwen3-30b-a3b", 20, ("-ngl 99",)),
    "moe": Case("qwen3-30b-a3b", 4.5, ("-ngl 99 -ncmoe 36 -lm none", "-ngl 99 -cmoe --moe-cache-mib 3888 -lm none")),
    "qwen3.5": Case("qwen3.5-35b-a3b", 4.5, ("-ngl 99 -ncmoe 32 -lm none", "-ngl 99 -cmoe --moe-cache-mib 3490 -lm none")),
    "gpt-oss": Case("gpt-oss-20b", 4.5, ("-ngl 99 -ncmoe 16 -lm none", "-ngl 99 -cmoe --moe-cache-mib 3338 -lm none")),
    "8b-resident": Case("llama-8b", 6, ("-ngl 99",)),
    "8b": Case("llama-8b", 2, ("-ngl 15 -lm none",)),
    "1b-cpu": Case("llama-1b", None, ("-dev none -ngl 0",), is_on_cpu=True),
}


@dataclass
class Times:
    token_ms: float
    prompt_ms: float


def prompt(seed: int) -> str:
    """Each letter is a token."""
    return "".join(random.Random(seed).choices(string.ascii_letters, k=PROMPT_TOKENS))


def run(command: list[str], case: Case, text: str = "", folder: str | None = None) -> subprocess.CompletedProcess[str]:
    cores = sorted(os.sched_getaffinity(0))[: CPU_CORES if case.is_on_cpu else None]
    done = subprocess.run(
        command, input=text, capture_output=True, text=True, errors="replace", cwd=folder, check=False,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )  # fmt: skip
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def time_llama_cpp(program: Path, model: Path, case: Case, flags: str, tokens: int) -> Times:
    threads = CPU_CORES if case.is_on_cpu else max(len(os.sched_getaffinity(0)) - 2, 1)
    command = [str(program), "-m", str(model), "-p", prompt(1), "-n", str(tokens), "-t", str(threads), *flags.split()]
    command += COMMON_PEER_FLAGS.split()
    log = run([*command, *(word for name, value in SAMPLING.items() for word in (f"--{name}", value))], case).stderr
    sampling, prompt_ms, decoding = (
        float(re.findall(rf":\s+{name} time =\s*([\d.]+) ms", log)[-1]) for name in ("sampling", "prompt eval", "eval")
    )
    return Times(decoding / (tokens - 1) + sampling / tokens, prompt_ms)


def time_ours(program: Path, model: Path, case: Case, tokens: int) -> tuple[Times, float, int]:
    """Also gives the seconds to the first token with empty kernel caches, and the bytes that a token moves."""
    command = [str(program), "generate", "--json", "--chat", "--model", str(model), "--temperature", "1"]
    command += ["--max-tokens", str(tokens), *(f"--{name}={value}" for name, value in SAMPLING.items())]
    command += ["--backend", "cpu"] if case.is_on_cpu else ["--budget", f"{case.budget_gib}GiB"]
    turns = range(1 if case.is_on_cpu else 3)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cubecl.toml").write_text("".join(f'[{it}]\ncache = {{ file = "{it}" }}\n' for it in ("autotune", "compilation")))
        os.environ["CUDA_CACHE_PATH"] = folder
        start = time.monotonic()
        output = run(command, case, "".join(f"{prompt(turn)}\n" for turn in turns), folder).stdout
        seconds = time.monotonic() - start
    replies = [json.loads(line) for line in output.splitlines()]
    assert all(len(it["prompt_tokens"]) == PROMPT_TOKENS and it["cached_tokens"] < 8 for it in replies)
    # All that is not in a turn counts towards the first token: starting, loading and ending.
    first = seconds - sum(it["prompt_seconds"] + it["reply_seconds"] for it in replies) + replies[0]["prompt_seconds"]
    warm = replies[1:] or replies
    token_ms = statistics.mean(1e3 * it["reply_seconds"] / (len(it["tokens"]) - 1) for it in warm)
    times = Times(token_ms, statistics.mean(1e3 * it["prompt_seconds"] for it in warm))
    return times, first, replies[-1]["report"]["step_streamed_bytes"] or 0


def link_speed() -> float:
    """From pinned memory, in bytes a second."""
    import torch

    source, seconds = torch.ones(GIB, dtype=torch.uint8).pin_memory(), []
    for _ in range(5):
        start = time.monotonic()
        source.cuda()
        seconds.append(time.monotonic() - start)
    return GIB / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its `llama-completion` program")
    parser.add_argument("--program", type=Path, default=Path("target/release/burn-offload"))
    parser.add_argument("--folder", type=Path, default=Path("target/random-gguf"), help="the files take 54 GB")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    paths = {CASES[name].shape: args.folder.resolve() / f"{CASES[name].shape}.gguf" for name in args.cases}
    missing = [shape for shape, path in paths.items() if not path.exists()]
    # In processes of their own, which give their memory back.
    with ProcessPoolExecutor() as pool:
        list(pool.map(random_gguf.write, [paths[it] for it in missing], [random_gguf.SHAPES[it] for it in missing]))
        link = None if all(CASES[name].is_on_cpu for name in args.cases) else pool.submit(link_speed).result()
    if link:
        print(f"The link moves {link / 1e9:.1f} GB/s.\n")

    print("| Case | A token | llama.cpp | Ratio | A prompt | llama.cpp | Ratio | A token's link time | First token |")
    print("|---" * 9 + "|")
    for name in args.cases:
        case, model = CASES[name], paths[CASES[name].shape]
        peers = [time_llama_cpp(args.llama_cpp.resolve(), model, case, flags, args.tokens) for flags in case.peer_flags]
        peer = Times(min(it.token_ms for it in peers), min(it.prompt_ms for it in peers))
        ours, first, moved = time_ours(args.program.resolve(), model, case, args.tokens)
        cells = [name]
        for own, theirs in [(ours.token_ms, peer.token_ms), (ours.prompt_ms, peer.prompt_ms)]:
            cells += [f"{own:.1f} ms", f"{theirs:.1f} ms", f"{own / theirs:.2f}"]
        cells += [f"{1e3 * moved / link:.1f} ms" if link and not case.is_on_cpu else "", f"{first:.1f} s"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
