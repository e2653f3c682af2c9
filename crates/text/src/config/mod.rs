//! A decoder's sizes and settings, under the names that `config.json` has for them.

mod rope;

use serde::Deserialize;

pub use rope::{RopeConfig, Rotary};

/// Each is far above any real model's, and keeps a damaged config from taking time or memory.
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1024;
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;
const MAX_HEADS: usize = 1 << 12;
const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 24;

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    pub rope_parameters: RopeConfig,

    /// On all four of attention's projections.
    pub attention_bias: bool,
    /// On those for queries, keys and values.
    pub qkv_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's query and key are normed.
    pub qk_norm: bool,

    pub sliding_window: Option<usize>,
    pub use_sliding_window: bool,
    /// So many layers see everything, unless `layer_types` says which do.
    pub max_window_layers: usize,
    pub layer_types: Option<Vec<LayerType>>,

    pub num_local_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: Option<usize>,
    /// Whether the shares of a token's experts add up to one.
    pub norm_topk_prob: bool,
    pub decoder_sparse_step: usize,
    pub mlp_only_layers: Option<Vec<usize>>,
    #[serde(skip)]
    pub expert_layout: ExpertLayout,

    pub embedding_multiplier: f64,
    pub attention_multiplier: Option<f64>,
    pub residual_multiplier: f64,
    pub logits_scaling: f64,

    /// About the most that the activations of one pass may take. It sizes a prompt's chunks.
    #[serde(skip)]
    pub activation_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// How a checkpoint stores a layer's experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExpertLayout {
    /// Each has three matrices of its own.
    #[default]
    Separate,
    /// In three stacks.
    Stacked,
    /// In two stacks, the first with each gate above its upward projection.
    Fused,
}

/// What transformers assumes for a Llama.
impl Default for DecoderConfig {
    fn default() -> Self {
        Self {
            vocab_size: 32_000,
            hidden_size: 4096,
            intermediate_size: 11_008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            tie_word_embeddings: false,
            rope_parameters: RopeConfig::default(),
            attention_bias: false,
            qkv_bias: false,
            mlp_bias: false,
            qk_norm: false,
            sliding_window: None,
            use_sliding_window: true,
            max_window_layers: 0,
            layer_types: None,
            num_local_experts: 0,
            num_experts_per_tok: 0,
            moe_intermediate_size: None,
            norm_topk_prob: true,
            decoder_sparse_step: 1,
            mlp_only_layers: None,
            expert_layout: ExpertLayout::default(),
            embedding_multiplier: 1.0,
            attention_multiplier: None,
            residual_multiplier: 1.0,
            logits_scaling: 1.0,
            activation_bytes: 512 << 20,
        }
    }
}

impl DecoderConfig {
    /// Refuses what this model would compute wrongly.
    pub fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| rule.to_owned());
        let sizes = [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("moe_intermediate_size", self.expert_size()),
            ("num_attention_heads", self.num_attention_heads),
            ("decoder_sparse_step", self.decoder_sparse_step),
            ("sliding_window", self.window().unwrap_or(1)),
        ];
        for (name, size) in sizes {
            require(size > 0, &format!("`{name}` must be above zero"))?;
        }
        require(self.rms_norm_eps > 0.0, "`rms_norm_eps` must be above zero")?;
        require(self.logits_scaling != 0.0, "`logits_scaling` must not be zero")?;
        let experts = self.num_hidden_layers.saturating_mul(self.num_local_experts);
        let limits = [
            ("`num_hidden_layers`", self.num_hidden_layers, MAX_LAYERS),
            ("`num_local_experts`", self.num_local_experts, MAX_EXPERTS),
            ("`num_hidden_layers` times `num_local_experts`", experts, MAX_EXPERTS_IN_ALL),
            ("`vocab_size`", self.vocab_size, MAX_VOCABULARY),
            ("`hidden_size`", self.hidden_size, MAX_WIDTH),
            ("`intermediate_size`", self.intermediate_size, MAX_WIDTH),
            ("`moe_intermediate_size`", self.expert_size(), MAX_WIDTH),
            ("`num_attention_heads`", self.num_attention_heads, MAX_HEADS),
            ("`head_dim`", self.head_size(), MAX_HEADS),
        ];
        for (name, size, max) in limits {
            require(size <= max, &format!("{name} is {size}, and may be {max} at most"))?;
        }
        require(
            self.num_attention_heads.is_multiple_of(self.kv_heads()),
            "`num_key_value_heads` must divide `num_attention_heads`",
        )?;
        require(
            self.head_size() > 0 && self.head_size().is_multiple_of(2),
            "the size of a head must be even and above zero",
        )?;
        require(
            !self.has_experts() || (1..=self.num_local_experts).contains(&self.num_experts_per_tok),
            "`num_experts_per_tok` must be from 1 to the number of experts",
        )?;
        if let Some(types) = &self.layer_types {
            require(types.len() == self.num_hidden_layers, "`layer_types` must list every layer")?;
            require(
                self.window().is_some() || !types.contains(&LayerType::SlidingAttention),
                "`layer_types` has sliding layers, but no `sliding_window` is in use",
            )?;
        }
        Rotary::new(self).map(drop)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn has_experts(&self) -> bool {
        self.num_local_experts > 0
    }

    /// The most tokens that a sequence may have.
    pub fn context_length(&self) -> usize {
        self.max_position_embeddings.max(self.rope_parameters.stretched_context())
    }

    /// How many positions a token sees in this layer, its own included, if not all.
    pub fn window_of(&self, layer: usize) -> Option<usize> {
        self.window().filter(|_| match &self.layer_types {
            Some(types) => types[layer] == LayerType::SlidingAttention,
            None => layer >= self.max_window_layers,
        })
    }

    pub fn is_sparse(&self, layer: usize) -> bool {
        self.has_experts()
            && (layer + 1).is_multiple_of(self.decoder_sparse_step)
            && !self.mlp_only_layers.as_ref().is_some_and(|dense| dense.contains(&layer))
    }

    pub fn expert_size(&self) -> usize {
        self.moe_intermediate_size.unwrap_or(self.intermediate_size)
    }

    fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| self.use_sliding_window)
    }
}
