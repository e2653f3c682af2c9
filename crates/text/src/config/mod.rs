//! The settings of a Llama and its near relatives, under the names that `config.json` has for them.
//! Every other family starts from the architecture that these describe.

mod rope;

use serde::Deserialize;

pub use rope::{RopeConfig, Rotary};

use crate::architecture::{
    Activation, Architecture, Attention, ExpertLayout, Experts, FeedForward, Keys, Layer, Mixer,
    Mlp, Norms,
};

/// Each is far above any real model's, and keeps a damaged config from taking time or memory.
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1024;
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;
pub(crate) const MAX_HEADS: usize = 1 << 12;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 24;
const DEFAULT_ACTIVATION_BYTES: usize = 512 << 20;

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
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
        }
    }
}

impl DecoderConfig {
    /// Refuses settings that a model would compute wrongly.
    pub fn architecture(&self) -> Result<Architecture, String> {
        self.check()?;
        let mlp = |hidden, has_biases| Mlp { hidden, has_biases, activation: Activation::Silu };
        let layer = |index| Layer {
            mixer: Mixer::Attention(Attention {
                heads: self.num_attention_heads,
                kv_heads: self.kv_heads(),
                head_size: self.head_size(),
                scale: self.attention_multiplier,
                window: self.window_of(index),
                rotary: 0,
                keys: Keys::Own,
                has_biases: [self.attention_bias || self.qkv_bias, self.attention_bias],
                has_norms: self.qk_norm,
                has_value_norm: false,
                has_gate: false,
                has_sinks: false,
            }),
            feed_forward: match self.is_sparse(index) {
                false => FeedForward::Dense(mlp(self.intermediate_size, self.mlp_bias)),
                true => FeedForward::Mixture(Experts {
                    count: self.num_local_experts,
                    per_token: self.num_experts_per_tok,
                    is_normalized: self.norm_topk_prob,
                    each: mlp(self.expert_size(), false),
                }),
            },
            has_output_norms: false,
            has_scalar: false,
        };
        Ok(Architecture {
            vocab_size: self.vocab_size,
            width: self.hidden_size,
            context_length: self.context_length(),
            layers: (0..self.num_hidden_layers).map(layer).collect(),
            norms: Norms { epsilon: self.rms_norm_eps, adds_one: false },
            rotaries: vec![self.rotary(&self.rope_parameters, self.head_size())?],
            is_tied: self.tie_word_embeddings,
            embedding_factor: self.embedding_multiplier,
            residual_factor: self.residual_multiplier,
            logits_factor: self.logits_scaling.recip(),
            logits_cap: None,
            per_layer_width: None,
            expert_layout: self.expert_layout,
            spare_tensors: Vec::new(),
            activation_bytes: DEFAULT_ACTIVATION_BYTES,
        })
    }

    /// For so many of a head's values.
    pub fn rotary(&self, rope: &RopeConfig, size: usize) -> Result<Rotary, String> {
        Rotary::new(rope, size, self.max_position_embeddings)
    }

    /// Whether each layer is the last of a run of `period`.
    pub fn ends_of_periods(&self, period: usize) -> impl Iterator<Item = bool> + use<> {
        (1..=self.num_hidden_layers.min(MAX_LAYERS)).map(move |it| it.is_multiple_of(period))
    }

    /// Unless the layers' types are given, all but the last of each `period` slide.
    pub fn slide_all_but_every(&mut self, period: usize) {
        let types = [LayerType::SlidingAttention, LayerType::FullAttention];
        let pattern = self.ends_of_periods(period).map(|is_full| types[usize::from(is_full)]);
        self.layer_types.get_or_insert(pattern.collect());
    }

    fn check(&self) -> Result<(), String> {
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
        Ok(())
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
    fn context_length(&self) -> usize {
        self.max_position_embeddings.max(self.rope_parameters.stretched_context())
    }

    /// How many positions a token sees in this layer, its own included, if not all.
    pub fn window_of(&self, layer: usize) -> Option<usize> {
        self.window().filter(|_| match &self.layer_types {
            Some(types) => types[layer] == LayerType::SlidingAttention,
            None => layer >= self.max_window_layers,
        })
    }

    fn is_sparse(&self, layer: usize) -> bool {
        self.has_experts()
            && (layer + 1).is_multiple_of(self.decoder_sparse_step)
            && !self.mlp_only_layers.as_ref().is_some_and(|dense| dense.contains(&layer))
    }

    fn expert_size(&self) -> usize {
        self.moe_intermediate_size.unwrap_or(self.intermediate_size)
    }

    fn window(&self) -> Option<usize> {
        self.sliding_window.filter(|_| self.use_sliding_window)
    }
}
