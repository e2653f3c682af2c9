"""Prints the size and perplexity of a model in each storage format, as a Markdown table.

Arguments go to the `generate` example, which must be built in release mode.
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORMATS = ["native", "lossless", "fp8-e4m3", "fp8-e5m2", "fp8-scaled", "int8", "int4"]


def run(storage, *flags):
    command = [ROOT / "target/release/examples/generate", "--json", "--storage", storage]
    output = subprocess.run([*command, *flags, *sys.argv[1:]], check=True, stdout=subprocess.PIPE)
    return json.loads(output.stdout)


print("| Format | Size under bf16 | Share | Perplexity under f32 |\n|---|---|---|---|")
for storage in FORMATS:
    report = run(storage, "--dtype", "bf16", "--max-tokens", "0")["report"]
    perplexity = run(storage, "--perplexity", ROOT / "benches/perplexity.txt")["perplexity"]
    stored, share = report["stored_bytes"], report["stored_bytes"] / report["model_bytes"]
    print(f"| `{storage}` | {stored / 1e6:.1f} MB | {share:.1%} | {perplexity:.2f} |", flush=True)
