//! A decoder as a list of layers over shared parts. Each family of models writes one from its
//! settings, and the model is built from that alone.

use crate::config::Rotary;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: usize,
    pub width: usize,
    /// The most tokens that a sequence may have.
    pub context_length: usize,
    pub layers: Vec<Layer>,
    pub norms: Norms,
    /// Each layer that attends names one of these.
    pub rotaries: Vec<Rotary>,
    /// Whether the embedding table is also the head.
    pub is_tied: bool,
    pub embedding_factor: f64,
    /// Multiplies what a layer adds to its input.
    pub residual_factor: f64,
    pub logits_factor: f64,
    /// Logits approach this bound through a tanh.
    pub logits_cap: Option<f64>,
    /// The width of the input that each layer gets from a second table, if there is one.
    pub per_layer_width: Option<usize>,

    pub expert_layout: ExpertLayout,
    /// Regular expressions for tensors that a checkpoint may have and the model has no use for.
    pub spare_tensors: Vec<String>,
    /// About the most that the activations of one pass may take. It sizes a prompt's chunks.
    pub activation_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Norms {
    pub epsilon: f64,
    /// Whether a gain is stored as its difference from one.
    pub adds_one: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    pub feed_forward: FeedForward,
    /// Whether the two have a norm after them too.
    pub has_output_norms: bool,
    /// Whether a weight multiplies the whole layer's output.
    pub has_scalar: bool,
}

/// What lets a token draw on the earlier ones.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    Attention(Attention),
    Delta(Delta),
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The default is one over the square root of the head size.
    pub scale: Option<f64>,
    /// How many positions a token sees, its own included, if not all.
    pub window: Option<usize>,
    /// Its index among the architecture's.
    pub rotary: usize,
    pub keys: Keys,
    /// On the projections to queries, keys and values, and on that of the output.
    pub has_biases: [bool; 2],
    /// Whether each head's query and key are normed.
    pub has_norms: bool,
    pub has_value_norm: bool,
    /// Whether a sigmoid gates the output. Its projection is stored with that of the queries.
    pub has_gate: bool,
    pub has_sinks: bool,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// Each has a projection.
    Own,
    /// One projection serves both.
    AsValues,
    /// They are those of this earlier layer.
    Of(usize),
}

/// A gated delta net.
#[derive(Clone, Copy, Debug)]
pub struct Delta {
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
    pub taps: usize,
    /// GGUF has another order of the value heads, and another form of their rates.
    pub is_as_in_gguf: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum FeedForward {
    Dense(Mlp),
    Mixture(Experts),
    /// With one more expert, which every token takes through a sigmoid gate.
    Shared(Experts, Mlp),
    /// Beside a dense layer, each with norms of its own. Each expert has a scale.
    Parallel(Experts, Mlp),
}

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub hidden: usize,
    pub has_biases: bool,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Silu,
    Gelu,
    ClampedSilu { slope: f32, limit: f32 },
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub count: usize,
    pub per_token: usize,
    /// Whether the shares of a token's experts add up to one.
    pub is_normalized: bool,
    /// If it has biases, so has the router.
    pub each: Mlp,
}

/// How a checkpoint stores a layer's experts. A stack is `[experts, out, in]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExpertLayout {
    /// Each has three matrices of its own.
    #[default]
    Separate,
    /// In three stacks.
    Stacked,
    /// In two stacks, the first with each gate above its upward projection.
    Fused,
    /// In two stacks, the first with the rows of those two by turns.
    Interleaved,
    /// The same as `[experts, in, out]`.
    InterleavedColumns,
}

impl Architecture {
    /// Each with the index of its layer.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            Mixer::Delta(_) => None,
        })
    }

    pub fn attentions(&self) -> impl Iterator<Item = Attention> {
        self.layers.iter().filter_map(|layer| layer.mixer.attention())
    }

    /// That of its recurrent layers, which are all alike.
    pub fn delta(&self) -> Option<Delta> {
        self.layers.iter().find_map(|layer| layer.mixer.delta())
    }

    /// In all layers together.
    pub fn expert_count(&self) -> usize {
        self.layers.iter().filter_map(|it| it.feed_forward.experts()).map(|it| it.count).sum()
    }
}

impl Mixer {
    pub fn attention(self) -> Option<Attention> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }

    pub fn delta(self) -> Option<Delta> {
        if let Self::Delta(delta) = self { Some(delta) } else { None }
    }
}

impl Delta {
    /// The width of all value heads together.
    pub fn values(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The width of a token's queries, keys and values together.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.values()
    }
}

impl FeedForward {
    pub fn experts(self) -> Option<Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Mixture(it) | Self::Shared(it, _) | Self::Parallel(it, _) => Some(it),
        }
    }

    /// The one that every token takes.
    pub fn mlp(self) -> Option<Mlp> {
        match self {
            Self::Mixture(_) => None,
            Self::Dense(it) | Self::Shared(_, it) | Self::Parallel(_, it) => Some(it),
        }
    }
}
