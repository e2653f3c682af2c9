"""Prints the size and perplexity of a model in each storage format, as a Markdown table.

GGUF files of that model get rows too. Other arguments go to `burn-offload generate`.
Build the program first: cargo build --release -p burn-offload-cli
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORMATS = ["native", "lossless", "fp8-e4m3", "fp8-e5m2", "fp8-scaled", "int8", "int4"]
FILES = [it for it in sys.argv[1:] if it.endswith(".gguf")]
OTHERS = [it for it in sys.argv[1:] if it not in FILES]


def run(*flags):
    command = [ROOT / "target/release/burn-offload", "generate", "--json", *flags, *OTHERS]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


print("| Format | Size under bf16 | Share | Perplexity under f32 |\n|---|---|---|---|")
cases = {f"`{it}`": ["--storage", it] for it in FORMATS} | {f"GGUF, {Path(it).stem}": ["--model", it] for it in FILES}
for name, flags in cases.items():
    report = run(*flags, "--dtype", "bf16", "--max-tokens", "0")["report"]
    perplexity = run(*flags, "--dtype", "f32", "--perplexity", ROOT / "benches/perplexity.txt")["perplexity"]
    stored, share = report["stored_bytes"], report["stored_bytes"] / report["model_bytes"]
    print(f"| {name} | {stored / 1e6:.1f} MB | {share:.1%} | {perplexity:.2f} |", flush=True)
