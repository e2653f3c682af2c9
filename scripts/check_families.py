"""Checks `generate` against transformers 4 or 5 on a small random model of each family, in 1 MiB.

Under transformers 5 it also checks stacked experts and GGUF files, and that llama.cpp, which must
be on the PATH, reads those files the same way. Build the program first:
cargo build --release -p burn-offload-cli
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import llama_gguf
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

IS_VERSION_5 = int(transformers.__version__.split(".")[0]) >= 5
# A token is a character. The last is there because llama.cpp wants a merge.
CHARACTERS = [chr(code) for code in range(35, 98)] + ["aa"]
# It ends a text, but only in GGUF, which must name one.
END = len(CHARACTERS) - 1
PROMPT = [3 + (index * index + 5 * index) % 59 for index in range(40)]
NEW_TOKENS = 12

# The prompt is longer than every window and original length here.
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 16}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 4.0}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | SCALED, "rope_theta": 500.0, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"rope_scaling": {"type": "yarn"} | SCALED, "rope_theta": 100.0}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0], "attention_bias": True},
    ),
    "granite": ("granite", GRANITE | {"mlp_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | EXPERTS | {"num_local_experts": 4}),
}
# GGUF cannot say which layers these settings apply to.
NOT_IN_GGUF = {"qwen2-window", "qwen3-moe-mixed"}


def build(case: str, scale: int = 1) -> PreTrainedModel:
    """Every weight is random, norms and biases too, and exact in bf16."""
    model_type, own = CASES[case]
    sizes = {"hidden_size": 16, "intermediate_size": 24} | own
    sizes |= {key: scale * size for key, size in sizes.items() if key.endswith("_size")}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(CHARACTERS),
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=256,
        eos_token_id=None,
        **json.loads(json.dumps(sizes)),
    )
    model, random = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(7)
    for name, weight in model.named_parameters():
        spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        weight.data = (spread * torch.randn(weight.shape, generator=random) + ("norm" in name)).bfloat16().float()
    return model.eval()


def expected(model: PreTrainedModel) -> dict[str, Any]:
    prompt = torch.tensor([PROMPT])
    tokens = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS)[0, len(PROMPT) :]
    return {"tokens": tokens.tolist(), "loss": model(prompt, labels=prompt).loss.item()}


def text_of(tokens: list[int]) -> str:
    return "".join(CHARACTERS[token] for token in tokens)


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    vocabulary = llama_gguf.Vocabulary(CHARACTERS, [1] * len(CHARACTERS), ["a a"], pre="gpt-2", ends=(END, END))
    llama_gguf.write(model, vocabulary, path)


def saved_forms(case: str, model: PreTrainedModel, folder: Path) -> list[Path]:
    forms: dict[str, dict[str, bool]] = {"saved": {}} | ({"stacked": {"save_original_format": False}} if IS_VERSION_5 else {})
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(CHARACTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    for form, settings in forms.items():
        model.save_pretrained(folder / form, **settings)
        tokenizer.save(str(folder / form / "tokenizer.json"))
    if not IS_VERSION_5 or case in NOT_IN_GGUF:
        return [folder / form for form in forms]
    write_gguf(model, folder / "model.gguf")
    return [folder / form for form in [*forms, "model.gguf"]]


def until_the_end(tokens: list[int], path: Path) -> list[int]:
    return tokens[: tokens.index(END) + 1] if path.suffix == ".gguf" and END in tokens else tokens


def check(case: str, program: str, folder: Path) -> bool:
    model = build(case, scale=16)
    tokens, verdicts = expected(model)["tokens"], {}
    for path in saved_forms(case, model, folder):
        command = [program, "generate", "--json", "--backend", "cpu", "--budget", "1MiB", "--model", str(path)]
        command += ["--raw", "--prompt", text_of(PROMPT), "--max-tokens", str(NEW_TOKENS)]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        verdicts[path.name] = found["tokens"] == until_the_end(tokens, path) and found["report"]["model_bytes"] > 1 << 20
        # llama.cpp has no sliding window for this architecture.
        if path.suffix == ".gguf" and case != "mistral":
            theirs = llama_gguf.complete(path, text_of(PROMPT), NEW_TOKENS)
            verdicts["llama.cpp"] = theirs.startswith(text_of(found["tokens"]).removesuffix(CHARACTERS[END]))
    print(case, verdicts, flush=True)
    return all(verdicts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/burn-offload")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [check(case, args.program, Path(scratch) / case) for case in CASES]
    sys.exit(not all(results))
