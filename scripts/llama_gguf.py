"""Writes a decoder as GGUF, and runs llama.cpp's tools on it. They must be on the PATH.

conda-forge's llama.cpp has no converter. Run alone, this converts a model with SmolLM2's tokenizer.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast

TEXTS = [
    "Why is the sky blue?",
    " It's 12345.678, ISN'T it?!  We'LL see...\n\n\tDon't.  ",
    "fn main() {\r\n        let xY = a/b;\n\n\n    }     //\n/ok",
    "Größe, naïve café, ÉTÉ; Привет МИР; 你好，世界。 ٣٤٥ ²³ 🪁👩‍🚀 e\u0301\u00a0\u2003x",
    "<|im_start|>user\nHi<|im_end|> <|im_start|><|im_ <s> a</s>b <tool>",
    "a" * 37 + " " * 23 + "b" + " " * 6,
]
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
# Within a layer, for experts as transformers 5 holds them.
STACKS = {"experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"], "experts.down_proj": ["ffn_down_exps"]}
ROUTERS = ("mlp.gate.weight", "router.weight")


@dataclass
class Vocabulary:
    """It is SentencePiece's if it has scores, and otherwise byte-level BPE."""

    tokens: list[str]
    types: list[int]
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    pre: str = "smollm"
    ends: tuple[int, int] = (1, 2)
    template: str | None = None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerFast) -> "Vocabulary":
        tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        added = {id: 3 if token.special else 4 for id, token in tokenizer.added_tokens_decoder.items()}
        merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
        types, ends = [added.get(id, 1) for id in range(len(tokens))], (tokenizer.bos_token_id, tokenizer.eos_token_id)
        return cls(tokens, types, merges, ends=ends, template=tokenizer.chat_template)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("llama" if self.scores else "gpt2")
        writer.add_tokenizer_pre("default" if self.scores else self.pre)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        writer.add_bos_token_id(self.ends[0])
        writer.add_eos_token_id(self.ends[1])
        if self.template:
            writer.add_chat_template(self.template)


def stored(name: str, rows: torch.Tensor, model: PreTrainedModel) -> tuple[str, torch.Tensor]:
    """A weight under llama.cpp's name. Except in a Qwen, the halves of each head's queries and keys are interleaved."""
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    if ("q_proj" in name or "k_proj" in name) and not config.model_type.startswith("qwen"):
        rows = rows.unflatten(0, (-1, 2, model.model.layers[0].self_attn.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith(ROUTERS):
        return f"blk.{name.split('.')[2]}.ffn_gate_inp.weight", rows.detach().float()
    return names.get_name(name, try_suffixes=[".weight", ".bias"]), rows.detach().float()


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_settings(writer: gguf.GGUFWriter, model: PreTrainedModel) -> None:
    config, head = model.config, model.model.layers[0].self_attn.head_dim
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)

    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if hasattr(config, "num_local_experts"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type.startswith("granite"):
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def write(model: PreTrainedModel, vocabulary: Vocabulary, path: Path) -> None:
    """In f32."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(model.config.model_type, model.config.model_type))
    add_settings(writer, model)
    vocabulary.add_to(writer)
    for name, weight in model.named_parameters():
        parts = STACKS.get(name.split(".", 4)[-1], [])
        for part, stack in zip(parts, weight.detach().float().chunk(len(parts), 1) if parts else []):
            writer.add_tensor(f"blk.{name.split('.')[2]}.{part}.weight", stack.contiguous().numpy())
        if not parts:
            name, rows = stored(name, weight, model)
            writer.add_tensor(name, rows.numpy())
    finish(writer)


def quantize(source: Path, target: Path, kind: str) -> None:
    subprocess.run(["llama-quantize", source, target, kind], check=True, capture_output=True)


def tokenize(path: Path, text: str) -> list[int]:
    command = ["llama-tokenize", "--ids", "--no-escape", "--log-disable", "--stdin", "-m", str(path)]
    return json.loads(subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout)


def complete(path: Path, prompt: str, count: int) -> str:
    """Greedily, with keys and values in f32."""
    command = ["llama-completion", "-m", str(path), "-p", prompt, "-n", str(count), "--temp", "0", "-no-cnv"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape", "--no-display-prompt", "-t", "1"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, check=True, capture_output=True, text=True).stdout.strip()


def dequantized(path: Path) -> PreTrainedModel:
    """By transformers' own reader, which knows nothing of `rope_freqs.weight`."""
    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


def convert(model: str, folder: Path, kinds: list[str]) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = Vocabulary.of(AutoTokenizer.from_pretrained(model))
    write(AutoModelForCausalLM.from_pretrained(model), vocabulary, folder / "F32.gguf")
    for kind in kinds:
        quantize(folder / "F32.gguf", folder / f"{kind}.gguf", kind)
    return [folder / f"{kind}.gguf" for kind in kinds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kinds", nargs="+", default=["Q8_0", "Q4_K_M"])
    args = parser.parse_args()
    convert(args.model, args.folder, args.kinds)
