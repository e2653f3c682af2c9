"""Prints the size and perplexity of a model in each storage format, as a Markdown table.

Arguments go to the `generate` example, which must be built in release mode.
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORMATS = ["native", "lossless", "fp8-e4m3", "fp8-e5m2", "fp8-scaled", "int8", "int4"]


def run(storage):
    command = [ROOT / "target/release/examples/generate", "--json", "--storage", storage]
    command += ["--perplexity", ROOT / "benches/perplexity.txt", *sys.argv[1:]]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


print("| Format | Stored | Share of the bf16 size | Perplexity |\n|---|---|---|---|")
for storage in FORMATS:
    result = run(storage)
    stored, in_bf16 = result["report"]["stored_bytes"], 2 * result["parameters"]
    cells = [f"`{storage}`", f"{stored / 1e6:.1f} MB", f"{stored / in_bf16:.1%}", f"{result['perplexity']:.4f}"]
    print("|", " | ".join(cells), "|", flush=True)
