"""Runs `generate` on ten prompts with a draft and without, and compares tokens, passes and times.

A time is that of a token after the reply's first, in the fastest of several runs that take turns.
Other flags go to the program.

Build the program first: cargo build --release -p burn-offload-cli
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell me a short story about a fox.",
    "What is 17 times 23? Show your steps.",
    "Write a polite email that asks for a later deadline.",
    "Summarize the plot of Hamlet.",
    "How do I bake bread?",
    "Compare cats and dogs as pets.",
    "Plan three days in Rome.",
    "What is inflation, and what causes it?",
]


@dataclass
class Run:
    tokens: list[int]
    passes: int
    seconds: float

    @property
    def token_ms(self) -> float:
        return 1e3 * self.seconds / (len(self.tokens) - 1)


def run(command: list[str]) -> Run:
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return Run(result["tokens"], result["passes"], result["reply_seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-tokens", help="[default: automatic]")
    parser.add_argument("--budget", default="1GiB")
    parser.add_argument("--max-tokens", default="48")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="take only the first so many")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--program", default="target/release/burn-offload")
    args, others = parser.parse_known_args()

    common = [args.program, "generate", "--json", "--model", args.model, "--budget", args.budget]
    common += ["--max-tokens", args.max_tokens, "--temperature", "0", *others]
    drafting = ["--draft", args.draft, *(["--draft-tokens", args.draft_tokens] if args.draft_tokens else [])]
    # A GPU compiles kernels for each size of tree when it first meets it.
    for guesses in [] if "cpu" in others else [1, 3, 7, 15, 63]:
        run([*common, "--prompt", PROMPTS[0], "--draft", args.draft, "--draft-tokens", str(guesses)])
    pairs = []
    print("| Prompt | Tokens | Passes | With the draft | Without | The same |\n|---|---|---|---|---|---|")
    for prompt in PROMPTS[: args.prompts]:
        rounds = [[run([*common, "--prompt", prompt, *flags]) for flags in [drafting, []]] for _ in range(args.repeats)]
        drafted, plain = (min(runs, key=lambda it: it.token_ms) for runs in zip(*rounds, strict=True))
        pairs.append((drafted, plain))
        times = f"{drafted.token_ms:.2f} ms | {plain.token_ms:.2f} ms"
        print(f"| {prompt} | {len(drafted.tokens)} | {drafted.passes} | {times} | {drafted.tokens == plain.tokens} |", flush=True)
    gain = statistics.mean(len(drafted.tokens) / drafted.passes for drafted, _ in pairs)
    speeds = [plain.token_ms / drafted.token_ms for drafted, plain in pairs]
    print(f"A pass gives {gain:.2f} tokens. With the draft, the speed is {statistics.mean(speeds):.2f} × and at worst {min(speeds):.2f} ×.")
    sys.exit(any(drafted.tokens != plain.tokens for drafted, plain in pairs))


main()
