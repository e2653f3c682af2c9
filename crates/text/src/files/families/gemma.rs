//! Gemma 3 and 4: mostly sliding attention, with norms on both sides of each part of a layer.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Family, Json, check_size};
use crate::architecture::{Activation, Architecture, ExpertLayout, FeedForward, Keys, Mlp};
use crate::config::{DecoderConfig, LayerType, MAX_HEADS, MAX_WIDTH, RopeConfig};
use crate::files::gguf::Metadata;

pub(super) const GEMMA_3: Family = Family {
    model_types: &["gemma3", "gemma3_text"],
    architectures: &["gemma3"],
    from_json: third_from_json,
    from_gguf: third_from_gguf,
};
pub(super) const GEMMA_4: Family = Family {
    model_types: &["gemma4", "gemma4_text"],
    architectures: &["gemma4"],
    from_json: fourth_from_json,
    from_gguf: fourth_from_gguf,
};

const PERIOD: usize = 6;
const SLIDING_BASE: f64 = 1e4;
/// Gemma 3 27B divides its scores by another number than the others, and GGUF does not say so.
const LAYERS_OF_27B: usize = 62;
const OTHER_MEDIA: &str =
    r"^(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.";

/// What both generations have.
struct Settings {
    config: DecoderConfig,
    sliding_rope: RopeConfig,
    logits_cap: Option<f64>,
}

/// What Gemma 4 adds.
struct Fourth {
    /// For each layer.
    heads: Vec<Heads>,
    hidden_sizes: Vec<usize>,
    full_keys_are_values: bool,
    /// So many last layers use the keys and values of the last earlier one of their kind.
    sharing_layers: usize,
    per_layer_width: usize,
}

/// Where a layer's differ from the config's.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

impl Settings {
    fn describe(&self) -> Result<Architecture, String> {
        let config = &self.config;
        let mut model = config.architecture()?;
        if self.logits_cap.is_some_and(|it| it <= 0.0) {
            return Err("`final_logit_softcapping` must be above zero".to_owned());
        }
        (model.embedding_factor, model.logits_cap) = ((model.width as f64).sqrt(), self.logits_cap);
        model.spare_tensors.push(OTHER_MEDIA.to_owned());
        model.rotaries.push(config.rotary(&self.sliding_rope, config.head_size())?);
        for (_, attention) in model.attentions_mut() {
            (attention.has_norms, attention.rotary) = (true, attention.window.is_some().into());
        }
        for layer in &mut model.layers {
            layer.has_output_norms = true;
            layer.feed_forward = with_hidden_size(layer.feed_forward, config.intermediate_size);
        }
        Ok(model)
    }

    fn describe_fourth(mut self, own: Fourth) -> Result<Architecture, String> {
        self.config.attention_multiplier = Some(1.0);
        // The full layers' heads may be larger, and these settings are for them.
        let full_rope = self.config.rope_parameters.clone();
        self.config.rope_parameters.divisors.clear();
        let mut model = self.describe()?;
        let count = model.layers.len();
        if [own.heads.len(), own.hidden_sizes.len()] != [count; 2] || own.sharing_layers >= count {
            return Err("its settings for each layer do not fit `num_hidden_layers`".to_owned());
        }
        let first_sharing = count - own.sharing_layers;
        // For full layers and for sliding ones: the last with keys of its own, and their heads.
        let mut sources = [None; 2];
        for (index, it) in model.attentions_mut() {
            let Heads { head_dim, num_key_value_heads } = own.heads[index];
            it.head_size = check_size("head_dim", head_dim.unwrap_or(it.head_size), MAX_HEADS)?;
            it.kv_heads = num_key_value_heads.unwrap_or(it.kv_heads);
            it.has_value_norm = true;
            let (heads, source) = ([it.kv_heads, it.head_size], &mut sources[it.rotary]);
            let differs = source.is_some_and(|(_, earlier)| earlier != heads);
            if differs || !it.heads.is_multiple_of(it.kv_heads) || it.head_size % 2 == 1 {
                return Err(format!(
                    "layer {index} has heads that fit neither its queries nor its kind"
                ));
            }
            it.keys = match source {
                _ if index < first_sharing => {
                    *source = Some((index, heads));
                    let is_both = own.full_keys_are_values && it.window.is_none();
                    if is_both { Keys::AsValues } else { Keys::Own }
                }
                Some((layer, _)) => Keys::Of(*layer),
                None => return Err(format!("layer {index} has no earlier one to share keys with")),
            };
        }
        for (kind, rope) in [&full_rope, &self.sliding_rope].into_iter().enumerate() {
            if let Some((_, [_, head_size])) = sources[kind] {
                model.rotaries[kind] = self.config.rotary(rope, head_size)?;
            }
        }
        for (layer, hidden) in model.layers.iter_mut().zip(own.hidden_sizes) {
            let hidden = check_size("intermediate_size", hidden, MAX_WIDTH)?;
            (layer.feed_forward, layer.has_scalar) =
                (with_hidden_size(layer.feed_forward, hidden), true);
        }
        if own.per_layer_width > 0 {
            let width = check_size("hidden_size_per_layer_input", own.per_layer_width, MAX_HEADS)?;
            model.per_layer_width = Some(width);
        }
        let spare = |layer| format!(r"^layers\.{layer}\.self_attn\.(k_proj|k_norm|v_proj)\.");
        model.spare_tensors.extend((first_sharing..count).map(spare));
        Ok(model)
    }

    fn from_json(json: &mut Json, own_defaults: Value) -> Result<Self, String> {
        let sliding_rope = json.sliding_rope(SLIDING_BASE)?;
        let both = json!({
            "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
            "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
            "tie_word_embeddings": true, "attention_bias": false, "layer_types": null,
            "rope_theta": 1e6,
        });
        let mut config = json.common(&[both, own_defaults])?;
        config.slide_all_but_every(json.take_or("sliding_window_pattern", PERIOD)?);
        json.only("hidden_activation", &[json!("gelu_pytorch_tanh")])?;
        json.only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
        json.skip("hidden_act");
        Ok(Self { config, sliding_rope, logits_cap: json.take("final_logit_softcapping")? })
    }

    fn from_gguf(metadata: &mut Metadata) -> Result<Self> {
        let mut config = metadata.common()?;
        config.layer_types = metadata.layer_types(&config)?;
        config.slide_all_but_every(if config.sliding_window.is_some() { PERIOD } else { 1 });
        let rope_theta = metadata.optional("rope.freq_base_swa")?.unwrap_or(SLIDING_BASE as f32);
        let sliding_rope = RopeConfig { rope_theta, ..RopeConfig::default() };
        Ok(Self { config, sliding_rope, logits_cap: metadata.factor("final_logit_softcapping")? })
    }
}

/// A dense layer of this size with a GELU, beside any experts.
fn with_hidden_size(feed_forward: FeedForward, hidden: usize) -> FeedForward {
    let mlp = Mlp { hidden, has_biases: false, activation: Activation::Gelu };
    match feed_forward.experts() {
        Some(mut experts) => {
            experts.each.activation = Activation::Gelu;
            FeedForward::Parallel(experts, mlp)
        }
        None => FeedForward::Dense(mlp),
    }
}

fn third_from_json(json: &mut Json) -> Result<Architecture, String> {
    let defaults =
        json!({ "vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096 });
    let mut settings = Settings::from_json(json, defaults)?;
    let divisor = check_size(
        "query_pre_attn_scalar",
        json.take_or("query_pre_attn_scalar", 256)?,
        MAX_WIDTH,
    )?;
    settings.config.attention_multiplier = Some((divisor as f64).sqrt().recip());
    let mut model = settings.describe()?;
    model.norms.adds_one = true;
    Ok(model)
}

fn third_from_gguf(metadata: &mut Metadata) -> Result<Architecture> {
    let mut settings = Settings::from_gguf(metadata)?;
    let config = &mut settings.config;
    let divisor = config.hidden_size / config.num_attention_heads.max(1);
    let is_27b = config.num_hidden_layers == LAYERS_OF_27B;
    config.attention_multiplier = is_27b.then(|| (divisor as f64).sqrt().recip());
    settings.describe().map_err(anyhow::Error::msg)
}

fn fourth_from_json(json: &mut Json) -> Result<Architecture, String> {
    let defaults = json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
        "moe_intermediate_size": null,
        "rope_parameters": { "rope_type": "proportional", "partial_rotary_factor": 0.25 },
    });
    let mut settings = Settings::from_json(json, defaults)?;
    let config = &mut settings.config;
    let experts = [json.take_or("num_experts", 0)?, json.take_or("top_k_experts", 0)?];
    if json.take_or("enable_moe_block", false)? {
        [config.num_local_experts, config.num_experts_per_tok] = experts;
    }
    config.moe_intermediate_size =
        config.moe_intermediate_size.or(json.take("expert_intermediate_size")?);
    config.expert_layout = ExpertLayout::Fused;
    let types = config.layer_types.get_or_insert_default();
    types.last_mut().into_iter().for_each(|last| *last = LayerType::FullAttention);

    let full_keys_are_values = json.take_or("attention_k_eq_v", false)?;
    let full = Heads {
        head_dim: Some(json.take_or("global_head_dim", 512)?),
        num_key_value_heads: json
            .take("num_global_key_value_heads")?
            .filter(|_| full_keys_are_values),
    };
    let listed: Option<BTreeMap<String, Heads>> = json.take("per_layer_config")?;
    let heads_of = |(index, kind): (usize, &LayerType)| match &listed {
        Some(listed) => listed.iter().find(|(key, _)| key.parse() == Ok(index)).map(|it| *it.1),
        None => (*kind == LayerType::FullAttention).then_some(full),
    };
    let sharing_layers = json.take_or("num_kv_shared_layers", 0)?;
    let doubled_layers = sharing_layers * usize::from(json.take_or("use_double_wide_mlp", false)?);
    let hidden = |from_end| config.intermediate_size << usize::from(from_end < doubled_layers);
    let own = Fourth {
        heads: types.iter().enumerate().map(|it| heads_of(it).unwrap_or_default()).collect(),
        hidden_sizes: (0..types.len()).rev().map(hidden).collect(),
        full_keys_are_values,
        sharing_layers,
        per_layer_width: json.take_or("hidden_size_per_layer_input", 256)?,
    };
    let rows = json.take_or("vocab_size_per_layer_input", 262_144)?;
    if own.per_layer_width > 0 && rows != config.vocab_size {
        return Err("`vocab_size_per_layer_input` must be `vocab_size`".to_owned());
    }
    settings.describe_fourth(own)
}

fn fourth_from_gguf(metadata: &mut Metadata) -> Result<Architecture> {
    let mut settings = Settings::from_gguf(metadata)?;
    let config = &mut settings.config;
    let (types, full_size) = (config.layer_types.clone().unwrap_or_default(), config.head_dim);
    config.head_dim = Some(metadata.required("attention.key_length_swa")?);
    for key in ["attention.value_length_swa", "rope.dimension_count_swa"] {
        metadata.must_be_head_size(key, config.head_size())?;
    }
    let is_full = |layer: usize| types[layer] == LayerType::FullAttention;
    let kv_heads = metadata.for_each_layer("attention.head_count_kv", types.len())?;
    let heads_of = |layer| Heads {
        head_dim: full_size.filter(|_| is_full(layer)),
        num_key_value_heads: kv_heads.get(layer).copied(),
    };
    let first_full = (0..types.len()).find(|&layer| is_full(layer)).unwrap_or(0);
    let has = |name: &str| metadata.has(&format!("blk.{first_full}.{name}.weight"));
    let full_keys_are_values = !has("attn_v") && !has("attn_qkv");
    let own = Fourth {
        heads: (0..types.len()).map(heads_of).collect(),
        hidden_sizes: metadata.for_each_layer("feed_forward_length", types.len())?,
        full_keys_are_values,
        sharing_layers: metadata.optional("attention.shared_kv_layers")?.unwrap_or(0),
        per_layer_width: metadata.optional("embedding_length_per_layer_input")?.unwrap_or(0),
    };
    settings.describe_fourth(own).map_err(anyhow::Error::msg)
}
