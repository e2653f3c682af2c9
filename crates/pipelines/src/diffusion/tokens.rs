//! From a prompt to each text encoder's tokens, as diffusers' pipelines make them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn_offload_hub::{Files, read_json};
use burn_offload_text::{Message, Vocabulary, chat};
use serde_json::{Value, json};
use tokenizers::{AddedToken, NormalizedString, Tokenizer};

use super::source::subfolder;

/// What CLIP's vocabulary was made over: contractions, words, single digits, and punctuation.
const CLIP_WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
const CLIP_START: &str = "<|startoftext|>";
const CLIP_END: &str = "<|endoftext|>";

/// `longest` is the number of positions that the model has.
pub(super) fn for_clip(files: &Files, prompt: &str, longest: usize) -> Result<Vec<u32>> {
    let folder = Folder::open(files, "tokenizer")?;
    let model = match files.first_of(&["tokenizer/vocab.json", "tokenizer/tokenizer.json"])? {
        Some(("tokenizer/tokenizer.json", path)) => read_json::<Value>(&path)?["model"].take(),
        _ => {
            let vocab: Value = read_json(&files.path("tokenizer/vocab.json")?)?;
            let merges = merges_for(&vocab, &files.path("tokenizer/merges.txt")?)?;
            json!({
                "type": "BPE", "vocab": vocab, "merges": merges,
                "end_of_word_suffix": "</w>", "unk_token": folder.token("unk_token", CLIP_END),
            })
        }
    };
    let definition = json!({
        "model": model,
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "NFC" }, { "type": "Lowercase" }] },
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
            { "type": "Split", "pattern": { "Regex": CLIP_WORDS }, "behavior": "Removed", "invert": true },
            { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false },
        ] },
    });
    // It is 1e30 if the tokenizer was saved without one.
    let length = folder.settings["model_max_length"].as_u64().map_or(longest, |it| it as usize);
    let frame = Frame {
        encoder: "CLIP",
        start: Some(folder.token("bos_token", CLIP_START)),
        end: folder.token("eos_token", CLIP_END),
        padding: Some(folder.token("pad_token", CLIP_END)),
        length: length.min(longest),
    };
    Ok(folder.encode(definition, frame, &[prompt])?.remove(0))
}

fn merges_for(vocab: &Value, path: &Path) -> Result<Vec<String>> {
    /// Each byte within a word and at its end, and the start and end tokens.
    const UNMERGED: usize = 2 * 256 + 2;
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("could not read {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let merges = lines.filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges = Vec::from_iter(merges.map(str::to_owned));
    if vocab.as_object().is_some_and(|it| it.len() > merges.len() + UNMERGED) {
        tracing::warn!(
            "{} has too few lines for its vocabulary, so the prompt may be misread. Fetch \
             it again",
            path.display()
        );
    }
    Ok(merges)
}

/// Padded to `length`.
pub(super) fn for_t5(files: &Files, prompt: &str, length: usize) -> Result<Vec<u32>> {
    let folder = Folder::open(files, "tokenizer_2")?;
    let (end, padding) = (folder.token("eos_token", "</s>"), folder.token("pad_token", "<pad>"));
    let frame = Frame { encoder: "T5", start: None, end, padding: Some(padding), length };
    Ok(folder.encode(t5_definition(files, folder.name)?, frame, &[prompt])?.remove(0))
}

/// Without padding.
pub(super) fn for_umt5(files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>> {
    let (folder, prompts) =
        (Folder::open(files, "tokenizer")?, prompts.iter().map(|it| tidied(it)));
    let end = folder.token("eos_token", "</s>");
    let frame = Frame { encoder: "UMT5", start: None, end, padding: None, length };
    folder.encode(t5_definition(files, folder.name)?, frame, &Vec::from_iter(prompts))
}

/// As Wan's prompts were in training: without HTML's escapes, ligatures, curly quotes, or the wide
/// forms of Latin letters and punctuation.
fn tidied(prompt: &str) -> String {
    let plain = |character| match character {
        '\u{2018}'..='\u{201b}' | '\u{2bc}' => "'".to_owned(),
        '\u{201c}'..='\u{201f}' => '"'.to_string(),
        '\u{fb00}'..='\u{fb06}' | '\u{ff01}'..='\u{ffef}' => {
            NormalizedString::from(String::from(character)).nfkc().get().to_owned()
        }
        _ => character.to_string(),
    };
    let unescaped = html_escape::decode_html_entities(prompt);
    let unescaped = html_escape::decode_html_entities(&unescaped);
    NormalizedString::from(String::from_iter(unescaped.chars().map(plain))).nfc().get().to_owned()
}

/// Each prompt as a user's message, up to where the model would begin to think.
pub(super) fn for_qwen(files: &Files, prompts: &[&str], length: usize) -> Result<Vec<Vec<u32>>> {
    let others = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
    let files = subfolder(files, "tokenizer", "tokenizer.json", &others)?;
    let mut vocabulary = Vocabulary::open(&files)?;
    vocabulary.special_tokens.insert(chat::THINKING_SWITCH.to_owned(), true.into());
    let template = chat::template(&files, &vocabulary.settings)?;
    let template = template.context("`tokenizer` has no chat template; fetch it again")?;
    let encode = |&prompt: &&str| {
        let text = chat::render(&template, &[Message::user(prompt)], &vocabulary.special_tokens);
        let mut tokens = vocabulary.encode_raw(&text.context("the chat template failed")?)?.tokens;
        ensure!(!tokens.is_empty(), "the chat template gives no tokens for an empty prompt");
        if tokens.len() > length {
            let lost = vocabulary.decode(&tokens.split_off(length))?;
            tracing::warn!(
                "Qwen takes {length} tokens, so its prompt is cut before: {}",
                lost.trim()
            );
        }
        Ok(tokens)
    };
    prompts.iter().map(encode).collect()
}

pub(super) fn check_known(encoder: &str, tokens: &[u32], known: usize) -> Result<()> {
    ensure!(
        tokens.iter().all(|&token| (token as usize) < known),
        "{encoder}'s tokenizer gives tokens beyond its model's {known}; use the model's own"
    );
    Ok(())
}

fn t5_definition(files: &Files, folder: &str) -> Result<Value> {
    let name = &*format!("{folder}/tokenizer.json");
    let (_, path) = files.first_of(&[name])?.with_context(|| {
        format!(
            "{}. transformers' `save_pretrained` makes one of a spiece.model",
            files.lacks(name)
        )
    })?;
    let saved: Value = read_json(&path)?;
    // transformers splits like this whatever the file says, and so drops spaces at the ends.
    Ok(json!({
        "model": saved["model"], "normalizer": saved["normalizer"],
        "added_tokens": saved["added_tokens"],
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
            { "type": "WhitespaceSplit" },
            { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" },
        ] },
    }))
}

/// What goes round a prompt's own tokens to make at most `length`.
struct Frame<'a> {
    encoder: &'static str,
    start: Option<&'a str>,
    end: &'a str,
    padding: Option<&'a str>,
    length: usize,
}

/// A tokenizer's folder.
struct Folder {
    name: &'static str,
    /// `tokenizer_config.json`.
    settings: Value,
}

impl Folder {
    fn open(files: &Files, name: &'static str) -> Result<Self> {
        let settings = read_json(&files.path(&format!("{name}/tokenizer_config.json"))?)?;
        Ok(Self { name, settings })
    }

    /// Each is saved as its text, or as an object with that as its `content`.
    fn token<'a>(&'a self, role: &str, default: &'a str) -> &'a str {
        let token = &self.settings[role];
        token.as_str().or(token["content"].as_str()).unwrap_or(default)
    }

    fn encode(
        &self,
        definition: Value,
        frame: Frame,
        prompts: &[impl AsRef<str>],
    ) -> Result<Vec<Vec<u32>>> {
        let Frame { encoder, start, end, padding, length } = frame;
        let unreadable = |cause| anyhow!("could not read the files in `{}`: {cause}", self.name);
        let mut tokenizer: Tokenizer = definition.to_string().parse().map_err(unreadable)?;
        let added: Option<BTreeMap<u32, AddedToken>> =
            serde_json::from_value(self.settings["added_tokens_decoder"].clone())
                .map_err(|cause| unreadable(cause.into()))?;
        tokenizer.add_tokens(&Vec::from_iter(added.unwrap_or_default().into_values()));
        let id = |token| {
            tokenizer
                .token_to_id(token)
                .with_context(|| format!("`{}` has no `{token}`", self.name))
        };
        let specials = Vec::from_iter(start.into_iter().chain([end]).chain(padding));
        let (start, end, padding) =
            (start.map(id).transpose()?, id(end)?, padding.map(id).transpose()?);
        let specials = specials.into_iter().map(|it| AddedToken::from(it, true));
        tokenizer.add_special_tokens(&Vec::from_iter(specials));

        let room = length.saturating_sub(1 + start.iter().len());
        ensure!(room > 0, "{length} tokens leave {encoder} no room for a prompt");
        let encode = |prompt: &str| {
            let encoded = tokenizer.encode(prompt, false).map_err(unreadable)?;
            if let Some(&(cut, _)) = encoded.get_offsets().get(room) {
                let lost = prompt.get(cut..).unwrap_or_default().trim();
                tracing::warn!(
                    "{encoder} takes {length} tokens, so its prompt is cut before: {lost}"
                );
            }
            let own = encoded.get_ids().iter().copied().take(room);
            let framed = start.into_iter().chain(own).chain([end]);
            Ok(framed.chain(padding.into_iter().cycle()).take(length).collect())
        };
        prompts.iter().map(|it| encode(it.as_ref())).collect()
    }
}
