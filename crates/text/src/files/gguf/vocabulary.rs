//! Builds the tokenizer that llama.cpp would from a GGUF file's metadata.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use burn_offload_core::storage::Checkpoint;
use serde_json::{Value, json};

use super::special_tokens::{Kind, SpecialTokens};
use super::{generation, required};
use crate::files::{PreTokenizer, SentencePiece, Vocabulary};

pub(super) fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

pub fn vocabulary(file: &Checkpoint) -> Result<Vocabulary> {
    let flag = |name| file.metadata::<bool>(&key(name));
    let model: String = required(file, &key("model"))?;
    let tokens: Vec<String> = required(file, &key("tokens"))?;
    let vocab = tokens.iter().cloned().zip((0..tokens.len()).map(Value::from)).collect();

    let (mut definition, pieces, usually_adds_bos) = match &*model {
        "gpt2" => {
            let pre = pre_tokenizer(file)?;
            (pre.definition(vocab, required(file, &key("merges"))?), None, pre.adds_bos)
        }
        "llama" => {
            let scores = file.metadata(&key("scores"))?.unwrap_or_else(|| vec![0.0; tokens.len()]);
            let pieces =
                SentencePiece::new(&tokens, scores, flag("add_space_prefix")?.unwrap_or(true))?;
            (pieces.definition(vocab), Some(pieces), true)
        }
        "gemma4" => (
            SentencePiece::with_merges(vocab, &required::<Vec<_>>(file, &key("merges"))?)?,
            None,
            true,
        ),
        _ => {
            bail!("its tokenizer is `{model}`, and only `gpt2`, `llama` and `gemma4` are supported")
        }
    };

    let id_of = |name: &str, of_sentence_piece: Option<u32>| {
        let id = file.metadata::<u32>(&key(&format!("{name}_token_id")))?;
        anyhow::Ok(id.or(of_sentence_piece.filter(|_| pieces.is_some())))
    };
    let (bos, eos) = (id_of("bos", Some(1))?, id_of("eos", Some(2))?);
    for (name, id) in [("bos", bos), ("eos", eos)] {
        let is_known = id.is_none_or(|id| (id as usize) < tokens.len());
        ensure!(is_known, "`{}_token_id` is beyond its tokens", key(name));
    }
    let ids: HashMap<_, _> = tokens.iter().map(String::as_str).zip(0..).collect();
    let SpecialTokens { kinds, mut ends } = SpecialTokens::of(file, &ids, tokens.len())?;
    ends.extend(eos);

    // llama.cpp drops the spaces after Phi-3's special tokens.
    let name = file.metadata::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let added = |((id, text), kind): ((usize, &String), &Kind)| {
        let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&&**text);
        matches!(kind, Kind::Control | Kind::UserDefined).then(|| {
            json!({
                "id": id, "content": text, "special": *kind == Kind::Control,
                "single_word": false, "lstrip": false, "rstrip": rstrip, "normalized": false,
            })
        })
    };
    definition["added_tokens"] = tokens.iter().enumerate().zip(&kinds).filter_map(added).collect();
    let tokenizer = definition.to_string().parse().map_err(anyhow::Error::from_boxed);
    let tokenizer: tokenizers::Tokenizer = tokenizer.context("its vocabulary cannot be used")?;

    let named = [
        ("bos", bos),
        ("eos", eos),
        ("unk", id_of("unknown", Some(0))?),
        ("pad", id_of("padding", None)?),
    ];
    let with_text = |(name, id): (_, Option<u32>)| {
        Some((format!("{name}_token"), json!(tokens.get(id? as usize)?)))
    };
    // Early files of Gemma 4 wrongly say that it has no first token.
    let adds = [
        flag("add_bos_token")?.unwrap_or(usually_adds_bos) || model == "gemma4",
        flag("add_eos_token")? == Some(true),
    ];
    Ok(Vocabulary {
        special_tokens: named.into_iter().filter_map(with_text).collect(),
        stop_tokens: ends,
        textless_tokens: (0..)
            .zip(&kinds)
            .filter(|it| *it.1 == Kind::Unused)
            .map(|it| it.0)
            .collect(),
        generation: generation::config(file)?,
        frame: [bos.filter(|_| adds[0]), eos.filter(|_| adds[1])],
        settings: json!({ "chat_template": file.metadata::<String>("tokenizer.chat_template")? }),
        tokenizer,
        pieces,
    })
}

fn pre_tokenizer(file: &Checkpoint) -> Result<PreTokenizer> {
    let name = file.metadata::<String>(&key("pre"))?.filter(|it| !it.is_empty());
    let name = name.unwrap_or_else(|| {
        tracing::warn!(
            "the file names no pre-tokenizer, so a prompt may be misread; convert it anew"
        );
        "default".to_owned()
    });
    PreTokenizer::named(&name).with_context(|| {
        format!("its pre-tokenizer `{name}` is not supported; use the model's safetensors")
    })
}
