//! The `config.json` of a Llama-architecture checkpoint, or of Granite's mixture of experts.

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct LlamaConfig {
    pub model_type: String,
    pub hidden_act: String,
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
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub rope_theta: f32,
    /// Where transformers 5 puts the rotary settings, and where version 4 did.
    pub rope_parameters: Option<Rope>,
    pub rope_scaling: Option<Rope>,
    /// What each pair's frequency is divided by, if anything. It comes from a GGUF file's tensor.
    #[serde(skip)]
    pub rope_divisors: Vec<f32>,
    /// Only Granite reads these.
    pub num_local_experts: usize,
    pub num_experts_per_tok: usize,
    pub embedding_multiplier: f64,
    pub attention_multiplier: f64,
    pub residual_multiplier: f64,
    pub logits_scaling: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
}

/// What transformers assumes for a key that is absent.
impl Default for LlamaConfig {
    fn default() -> Self {
        Self {
            model_type: "llama".to_owned(),
            hidden_act: "silu".to_owned(),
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
            attention_bias: false,
            mlp_bias: false,
            rope_theta: 10_000.0,
            rope_parameters: None,
            rope_scaling: None,
            rope_divisors: Vec::new(),
            num_local_experts: 8,
            num_experts_per_tok: 2,
            embedding_multiplier: 1.0,
            attention_multiplier: 1.0,
            residual_multiplier: 1.0,
            logits_scaling: 1.0,
        }
    }
}

impl LlamaConfig {
    /// Refuses what this model would compute wrongly.
    pub fn check(&self) -> Result<(), String> {
        let rope_type = self.rope().and_then(|it| it.rope_type.as_ref().or(it.older_type.as_ref()));
        if self.model_type != "llama" && !self.is_granite() {
            return Err(format!(
                "`model_type` is `{}`, and only `llama` and `granitemoe` are supported",
                self.model_type
            ));
        }
        let settings = [
            ("hidden_act", &*self.hidden_act, "silu"),
            ("rope_type", rope_type.map_or("default", String::as_str), "default"),
        ];
        if let Some((key, found, known)) = settings.iter().find(|(_, found, known)| found != known)
        {
            return Err(format!("`{key}` is `{found}`, and only `{known}` is supported"));
        }
        let sizes = [self.vocab_size, self.hidden_size, self.intermediate_size];
        if sizes.contains(&0) || self.num_attention_heads == 0 || self.rms_norm_eps <= 0.0 {
            return Err("its sizes and `rms_norm_eps` must be above zero".to_owned());
        }
        if !self.num_attention_heads.is_multiple_of(self.kv_heads()) {
            return Err("`num_key_value_heads` must divide `num_attention_heads`".to_owned());
        }
        if self.head_size() == 0 || !self.head_size().is_multiple_of(2) {
            return Err("the size of a head must be even and above zero".to_owned());
        }
        let divisors = &self.rope_divisors;
        if ![0, self.head_size() / 2].contains(&divisors.len())
            || !divisors.iter().all(|&it| it > 0.0)
        {
            return Err("rotary scaling needs a number above zero for each pair of a head".into());
        }
        if self.is_granite() && !(1..=self.num_local_experts).contains(&self.num_experts_per_tok) {
            return Err("`num_experts_per_tok` must be from 1 to `num_local_experts`".to_owned());
        }
        if self.is_granite() && self.logits_scaling == 0.0 {
            return Err("`logits_scaling` must not be zero".to_owned());
        }
        Ok(())
    }

    pub fn is_granite(&self) -> bool {
        self.model_type == "granitemoe"
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn rotary_base(&self) -> f32 {
        self.rope().and_then(|rope| rope.rope_theta).unwrap_or(self.rope_theta)
    }

    fn rope(&self) -> Option<&Rope> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }
}
