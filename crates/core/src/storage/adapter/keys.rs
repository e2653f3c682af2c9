//! What the name of an adapter's tensor says about it.

use std::sync::LazyLock;

use regex::Regex;

pub(super) const PEFT_PREFIX: &str = "base_model.model.";
/// Each style's prefixes, with the model that they stand for. Those that end in an underscore are
/// kohya's, after which all dots have become underscores.
const PREFIXES: [(&str, &str); 16] = [
    (PEFT_PREFIX, ""),
    ("transformer.", ""),
    ("unet.", ""),
    ("diffusion_model.", ""),
    ("text_encoder.", "text_encoder."),
    ("text_encoder_2.", "text_encoder_2."),
    ("text_encoder_3.", "text_encoder_3."),
    ("text_encoders.clip_l.transformer.", "text_encoder."),
    ("text_encoders.t5xxl.transformer.", "text_encoder_2."),
    ("lycoris_", ""),
    ("lora_unet_", ""),
    ("lora_transformer_", ""),
    ("lora_te_", "text_encoder."),
    ("lora_te1_", "text_encoder."),
    ("lora_te2_", "text_encoder_2."),
    ("lora_te3_", "text_encoder_3."),
];
/// Captures a module's path, and then one ending for each `Role`, in order.
/// PEFT may add the adapter's name.
static ENDINGS: LazyLock<Regex> = LazyLock::new(|| {
    let factor = |letter: &str, word: &str| {
        let (gguf, own) = (letter.to_lowercase(), r"(?:\.[^.]+)?");
        format!(
            r"(lora_{letter}{own}\.weight|(?:lora(?:_|\.|_linear_layer\.))?{word}\.weight|lora_embedding_{letter}{own}|weight\.lora_{gguf})"
        )
    };
    let (down, up) = (factor("A", "down"), factor("B", "up"));
    Regex::new(&format!(r"^(.+?)\.(?:{down}|{up}|(alpha)|(base_layer\.weight))$"))
        .expect("the pattern is valid")
});
/// ComfyUI's endings for a difference from a whole parameter, with that parameter's name.
const DIFFERENCES: [(&str, &str); 3] =
    [(".diff", "weight"), (".diff_b", "bias"), (".diff_m", "modulation")];
/// Parts of names that only other kinds of adapter have, with that kind.
const KINDS: [(&str, &str); 7] = [
    (".lora_magnitude_vector", "DoRA"),
    (".dora_scale", "DoRA"),
    (".hada_", "LoHa"),
    (".lokr_", "LoKr"),
    (".oft_", "OFT"),
    (".ia3_", "IA3"),
    (".lora_mid", "LoCon"),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Down,
    Up,
    Alpha,
    /// A copy of the weight that is adapted, which PEFT saves for tables and heads.
    Base,
}

/// The layer that a tensor belongs to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// As the file has it.
    pub prefix: &'static str,
    model: &'static str,
    pub module: String,
    pub is_flattened: bool,
}

impl Key {
    /// The error is the rest of a sentence that begins with the tensor's name.
    pub fn parse(name: &str) -> Result<(Self, Role), String> {
        if let Some((_, kind)) = KINDS.iter().find(|(mark, _)| name.contains(mark)) {
            return Err(format!("belongs to {kind}, which is not supported"));
        }
        // XLabs and old diffusers have `qkv_lora.down.weight`, where a model has `mlp.down.weight`.
        let is_adapters = |_: &_| {
            name.contains("lora") || !name.ends_with(".weight") || name.contains(".base_layer.")
        };
        let groups = ENDINGS.captures(name).filter(is_adapters);
        let groups = groups.ok_or("is no part of a LoRA layer")?;
        let roles = [Role::Down, Role::Up, Role::Alpha, Role::Base].into_iter();
        let found = roles.zip(groups.iter().skip(2)).find(|(_, ending)| ending.is_some());
        Ok((Self::of_module(&groups[1]), found.expect("one ending matched").0))
    }

    /// If the tensor is a difference, its module and the name of its parameter there.
    pub fn of_difference(name: &str) -> Option<(Self, &'static str)> {
        let parse = |(ending, own)| Some((Self::of_module(name.strip_suffix(ending)?), own));
        DIFFERENCES.into_iter().find_map(parse)
    }

    fn of_module(path: &str) -> Self {
        let (prefix, model) =
            *PREFIXES.iter().find(|it| path.starts_with(it.0)).unwrap_or(&("", ""));
        let (module, is_flattened) = (path[prefix.len()..].to_owned(), prefix.ends_with('_'));
        Self { prefix, model, module, is_flattened }
    }

    /// The key of one of its module's parameters.
    pub fn parameter(&self, name: &str) -> String {
        format!("{}{}.{name}", self.model, self.module)
    }
}
