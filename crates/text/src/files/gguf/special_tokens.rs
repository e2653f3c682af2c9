//! Which of a GGUF file's tokens are special, and which end a reply.
//!
//! Converters often give such tokens the wrong type or leave them out of the metadata, so llama.cpp
//! also knows them by their text.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use burn_offload_core::storage::Checkpoint;

use super::vocabulary::key;

const ENDS: &str = "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> \
    <|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> \
    <|endoftext|> <|end_of_text|> <｜end▁of▁sentence｜> </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[";
/// Each role that the metadata can give a token, with the texts that have it otherwise, and whether
/// it ends a reply. Those in `fim` are for filling in the middle of a text.
const ROLES: [(&str, &str, bool); 8] = [
    ("eot", "", true),
    ("eom", "", true),
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]", true),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>", true),
    ("fim_sep", "<|file_sep|>", true),
    (
        "fim_pre",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        false,
    ),
    (
        "fim_suf",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        false,
    ),
    (
        "fim_mid",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        false,
    ),
];
/// They frame the parts of a reply, and so are always shown.
const SHOWN: [&str; 4] = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Normal,
    /// Whole in a prompt, and left out of a reply's text.
    Control,
    /// Whole in a prompt.
    UserDefined,
    /// Left out of a reply's text.
    Unused,
}

pub struct SpecialTokens {
    /// Of each token.
    pub kinds: Vec<Kind>,
    pub ends: Vec<u32>,
}

impl SpecialTokens {
    /// `ids` has the id of each of `count` tokens, by its text.
    pub fn of(file: &Checkpoint, ids: &HashMap<&str, u32>, count: usize) -> Result<Self> {
        let types =
            file.metadata::<Vec<i32>>(&key("token_type"))?.unwrap_or_else(|| vec![1; count]);
        ensure!(types.len() >= count, "it has {count} tokens and {} types", types.len());
        let kind = |number: &i32| match number {
            2 | 3 => Kind::Control,
            4 => Kind::UserDefined,
            5 => Kind::Unused,
            _ => Kind::Normal,
        };
        let mut tokens =
            Self { kinds: types[..count].iter().map(kind).collect(), ends: Vec::new() };
        let found =
            |texts: &'static str| texts.split_whitespace().filter_map(|it| ids.get(it).copied());
        let has = |texts| found(texts).next().is_some();

        // In these vocabularies `<|end|>` only ends a part of a reply, and `</s>` is a tag of HTML.
        let has_parts = has("<|call|> <|calls|>") && has("<|return|> <|flush|>");
        let part_end = ids.get("<|end|>").copied().filter(|_| has_parts);
        let tag = ids.get("</s>").copied().filter(|_| has("<|tool_response>"));
        for id in found(ENDS).filter(|&id| ![part_end, tag].contains(&Some(id))) {
            tokens.kinds[id as usize] = Kind::Control;
            tokens.ends.push(id);
        }
        for (role, texts, is_end) in ROLES {
            let named = file.metadata::<u32>(&key(&format!("{role}_token_id")))?;
            let known =
                || found(texts).next().inspect(|&id| tokens.kinds[id as usize] = Kind::Control);
            let id = named.filter(|&id| (id as usize) < count).or_else(known);
            tokens.ends.extend(id.filter(|_| is_end));
        }
        for id in SHOWN.iter().filter_map(|text| ids.get(text).copied()).chain(part_end) {
            tokens.kinds[id as usize] = Kind::UserDefined;
        }
        Ok(tokens)
    }
}
