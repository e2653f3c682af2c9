//! From a prompt to each text encoder's tokens, as `FluxPipeline` makes them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn_offload_hub::{Files, read_json};
use serde_json::{Value, json};
use tokenizers::{AddedToken, Tokenizer};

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
        padding: folder.token("pad_token", CLIP_END),
        length: length.min(longest),
    };
    folder.encode(definition, frame, prompt)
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

pub(super) fn for_t5(files: &Files, prompt: &str, length: usize) -> Result<Vec<u32>> {
    let folder = Folder::open(files, "tokenizer_2")?;
    let name = "tokenizer_2/tokenizer.json";
    let (_, path) = files.first_of(&[name])?.with_context(|| {
        format!(
            "{}. transformers' `save_pretrained` makes one of a spiece.model",
            files.lacks(name)
        )
    })?;
    let saved: Value = read_json(&path)?;
    // transformers splits like this whatever the file says, and so drops spaces at the ends.
    let definition = json!({
        "model": saved["model"], "normalizer": saved["normalizer"],
        "added_tokens": saved["added_tokens"],
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": [
            { "type": "WhitespaceSplit" },
            { "type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" },
        ] },
    });
    let (end, padding) = (folder.token("eos_token", "</s>"), folder.token("pad_token", "<pad>"));
    folder.encode(definition, Frame { encoder: "T5", start: None, end, padding, length }, prompt)
}

/// What goes round a prompt's own tokens to bring them to `length`.
struct Frame<'a> {
    encoder: &'static str,
    start: Option<&'a str>,
    end: &'a str,
    padding: &'a str,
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

    fn encode(&self, definition: Value, frame: Frame, prompt: &str) -> Result<Vec<u32>> {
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
        let specials = Vec::from_iter(start.into_iter().chain([end, padding]));
        let (start, end, padding) = (start.map(id).transpose()?, id(end)?, id(padding)?);
        let specials = specials.into_iter().map(|it| AddedToken::from(it, true));
        tokenizer.add_special_tokens(&Vec::from_iter(specials));

        let room = length.saturating_sub(1 + start.iter().len());
        ensure!(room > 0, "{length} tokens leave {encoder} no room for a prompt");
        let encoded = tokenizer.encode(prompt, false).map_err(unreadable)?;
        if let Some(&(cut, _)) = encoded.get_offsets().get(room) {
            let lost = prompt.get(cut..).unwrap_or_default().trim();
            tracing::warn!("{encoder} takes {length} tokens, so its prompt is cut before: {lost}");
        }
        let own = encoded.get_ids().iter().copied().take(room);
        let framed = start.into_iter().chain(own).chain([end]);
        Ok(framed.chain(std::iter::repeat(padding)).take(length).collect())
    }
}
