"""Checks `generate` on GGUF files of SmolLM2: its token ids against llama.cpp's, and its answer
against that of transformers on the dequantized weights. `llama_gguf.py` makes the files.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from llama_gguf import TEXTS, dequantized, tokenize

ROOT = Path(__file__).resolve().parent.parent


def generate(command: list[str], prompt: str, *flags: str) -> dict[str, list[int]]:
    return json.loads(subprocess.run([*command, "--prompt", prompt, *flags], check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--program", default="target/release/burn-offload")
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()

    texts, all_agree = [*TEXTS, *((ROOT / it).read_text() for it in ["README.md", "src/offload.rs"])], True
    for path in args.files:
        command = [args.program, "generate", "--json", "--backend", "cpu", "--model", str(path)]
        for text in texts:
            found = generate(command, text, "--raw", "--max-tokens", "0")["prompt_tokens"]
            expected = tokenize(path, text)
            all_agree &= found == expected
            print(f"{path.name}, {len(expected)} ids:", "the same" if found == expected else f"{found} for {expected}")
        answer = generate(command, TEXTS[0], "--max-tokens", str(args.max_tokens))
        prompt = torch.tensor([answer["prompt_tokens"]])
        output = dequantized(path).generate(prompt, do_sample=False, max_new_tokens=args.max_tokens)
        found, expected = answer["tokens"], output[0, prompt.shape[1] :].tolist()
        all_agree &= found == expected
        print(f"{path.name}, {len(expected)} tokens:", "the same" if found == expected else f"{found} for {expected}")
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()
