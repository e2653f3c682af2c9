//! Builds the tokenizer that llama.cpp would from a GGUF file's metadata.

use anyhow::{Context, Result, bail, ensure};
use burn_offload::Checkpoint;
use burn_offload_text::{SentencePiece, Vocabulary};
use serde_json::{Map, Value, json};

use super::required;

const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
/// Converters often leave the token that ends a turn out of the metadata.
const ENDS_OF_A_TURN: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
];

const CONTRACTIONS: &str = "'s|'t|'re|'ve|'m|'ll|'d";
/// What may come before a word, and what is neither a word nor a number nor a space.
const OPENER: &str = r"[^\r\n\p{L}\p{N}]?";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// How byte-level BPE cuts a text into words.
struct PreTokenizer {
    /// Each cuts up what the last one left.
    patterns: Vec<String>,
    /// Whether a word that is a token skips the merges. These also start with BOS by default.
    takes_whole_words: bool,
}

impl PreTokenizer {
    fn named(name: &str) -> Result<Self> {
        let gpt2 = format!(r"{CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+|{SYMBOLS}|\s+(?!\S)");
        let gpt4 = |digits| {
            format!(
                r"(?i:{CONTRACTIONS})|{OPENER}\p{{L}}+|\p{{N}}{{1,{digits}}}|{SYMBOLS}[\r\n]*|{SPACES}"
            )
        };
        let (upper, lower) = (r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]");
        let cased = format!("{OPENER}{upper}*{lower}+|{OPENER}{upper}+{lower}*");
        let (patterns, takes_whole_words) = match name {
            "gpt-2" => (vec![gpt2], false),
            "smollm" | "starcoder" | "refact" => (vec![r"\p{N}".to_owned(), gpt2], false),
            "llama3" | "llama-v3" | "llama-bpe" => (vec![gpt4(3)], true),
            "qwen2" => (vec![gpt4(1)], false),
            "tekken" => (vec![format!(r"{cased}|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}")], true),
            _ => bail!("its pre-tokenizer `{name}` is not known here; use the model's safetensors"),
        };
        Ok(Self { patterns, takes_whole_words })
    }

    fn definition(&self, vocab: Map<String, Value>, merges: Vec<String>) -> Value {
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
        });
        let split = |pattern| {
            json!({
                "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false,
            })
        };
        let steps = Vec::from_iter(self.patterns.iter().map(split).chain([bytes.clone()]));
        json!({
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
            "decoder": bytes,
            "model": {
                "type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": self.takes_whole_words,
            },
        })
    }
}

pub fn vocabulary(file: &Checkpoint) -> Result<Vocabulary> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let flag = |name| file.metadata::<bool>(&key(name));
    let kind: String = required(file, &key("model"))?;
    let tokens: Vec<String> = required(file, &key("tokens"))?;
    let types: Vec<i32> = required(file, &key("token_type"))?;
    ensure!(
        types.len() == tokens.len(),
        "it has {} tokens and {} types",
        tokens.len(),
        types.len()
    );
    let vocab = tokens.iter().cloned().zip((0..tokens.len()).map(Value::from)).collect();

    let (mut definition, pieces, usually_adds_bos) = match &*kind {
        "gpt2" => {
            let pre = PreTokenizer::named(&required::<String>(file, &key("pre"))?)?;
            (pre.definition(vocab, required(file, &key("merges"))?), None, pre.takes_whole_words)
        }
        "llama" => {
            let adds_space = flag("add_space_prefix")?.unwrap_or(true);
            let pieces = SentencePiece::new(&tokens, required(file, &key("scores"))?, adds_space)?;
            (pieces.definition(vocab), Some(pieces), true)
        }
        _ => bail!("its tokenizer is `{kind}`, and only `gpt2` and `llama` are supported"),
    };
    let whole =
        (0..tokens.len()).filter(|&id| matches!(types[id], UNKNOWN | CONTROL | USER_DEFINED));
    let added = |id: usize| {
        json!({
            "id": id, "content": tokens[id], "special": types[id] != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    definition["added_tokens"] = whole.map(added).collect();
    let tokenizer = definition.to_string().parse().map_err(anyhow::Error::from_boxed);
    let tokenizer: tokenizers::Tokenizer = tokenizer.context("its vocabulary cannot be used")?;

    let id_of = |name: &str, of_sentence_piece: Option<u32>| {
        let key = key(&format!("{name}_token_id"));
        let id = file.metadata::<u32>(&key)?.or(of_sentence_piece.filter(|_| pieces.is_some()));
        ensure!(id.is_none_or(|id| (id as usize) < tokens.len()), "`{key}` is beyond its tokens");
        Ok(id)
    };
    let (bos, eos) = (id_of("bos", Some(1))?, id_of("eos", Some(2))?);
    let named = [
        ("bos", bos),
        ("eos", eos),
        ("unk", id_of("unknown", Some(0))?),
        ("pad", id_of("padding", None)?),
    ];
    let with_text =
        |(name, id): (_, Option<u32>)| Some((format!("{name}_token"), json!(tokens[id? as usize])));
    let ends = ENDS_OF_A_TURN.map(|text| tokenizer.token_to_id(text));
    let ends = [eos, id_of("eot", None)?, id_of("eom", None)?].into_iter().chain(ends);
    let adds =
        [flag("add_bos_token")?.unwrap_or(usually_adds_bos), flag("add_eos_token")? == Some(true)];
    Ok(Vocabulary {
        special_tokens: named.into_iter().filter_map(with_text).collect(),
        stop_tokens: ends.flatten().collect(),
        frame: [bos.filter(|_| adds[0]), eos.filter(|_| adds[1])],
        settings: json!({ "chat_template": file.metadata::<String>("tokenizer.chat_template")? }),
        tokenizer,
        pieces,
    })
}
