"""Checks that `generate` gives the same tokens as transformers in f32, offloaded or not.

Build the program first: cargo build --release -p burn-offload-cli
"""

import argparse
import json
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", help="hub ids or folders")
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--raw", action="store_true")
parser.add_argument("--max-tokens", type=int, default=48)
parser.add_argument("--budget", default="200MiB", help="for the offloaded run")
parser.add_argument("--backend", default="cpu")
parser.add_argument("--program", default="target/release/burn-offload")
args = parser.parse_args()


def expected_tokens(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    turn = [{"role": "user", "content": args.prompt}]
    if args.raw:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=args.max_tokens)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


all_agree = True
for name in args.models:
    expected = expected_tokens(name)
    for flags in (["--budget", args.budget], ["--no-offload"]):
        command = [args.program, "generate", "--json", "--model", name, "--prompt", args.prompt, *flags]
        command += ["--max-tokens", str(args.max_tokens), "--backend", args.backend, "--dtype", "f32"]
        command += ["--temperature", "0"]
        command += ["--raw"] if args.raw else []
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        agrees = found["tokens"] == expected
        all_agree &= agrees
        verdict = f"the same {len(expected)} tokens" if agrees else f"{found['tokens']} for {expected}"
        print(f"{name}, transport {found['report']['transport']}: {verdict}")
sys.exit(not all_agree)
