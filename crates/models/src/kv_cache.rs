//! The keys and values of one sequence, and attention over them.

use burn::prelude::*;
use burn::tensor::module::attention;

use crate::LlamaConfig;
use crate::attention::options;

/// The cache grows by doubling and its unused end is masked. A GPU backend tunes its kernels
/// anew for each shape, so shapes must seldom change.
const FIRST_CAPACITY: usize = 128;

pub struct KvCache<B: Backend> {
    config: LlamaConfig,
    device: B::Device,
    length: usize,
    /// For each layer, keys and values as `[kv_heads, capacity, head_size]`.
    layers: Vec<Option<[Tensor<B, 3>; 2]>>,
    /// Cosines and sines as `[1, capacity, head_size]`.
    angles: [Tensor<B, 3>; 2],
}

/// Where in the sequence the tokens of one forward pass stand.
pub struct Span<B: Backend> {
    start: usize,
    angles: [Tensor<B, 3>; 2],
    /// `[1, kv_heads, group × tokens, capacity]`, for the query heads that share a key head.
    is_future: Tensor<B, 4, Bool>,
}

impl<B: Backend> KvCache<B> {
    pub fn new(config: &LlamaConfig, device: &B::Device) -> Self {
        Self {
            config: config.clone(),
            device: device.clone(),
            length: 0,
            layers: vec![None; config.num_hidden_layers],
            angles: angles(config, FIRST_CAPACITY, device),
        }
    }

    pub(crate) fn advance(&mut self, tokens: usize) -> Span<B> {
        let start = self.length;
        self.length += tokens;
        if self.length > self.capacity() {
            self.angles = angles(&self.config, self.length.next_power_of_two(), &self.device);
        }
        let shape = [tokens, self.capacity()];
        let mask = Tensor::<B, 2, Bool>::tril_mask(shape, start as i64, &self.device);
        let kv_heads = self.config.kv_heads();
        let group = self.config.num_attention_heads / kv_heads;
        let mask = mask.repeat_dim(0, group).unsqueeze::<4>();
        Span {
            start,
            angles: self.angles.clone().map(|table| table.narrow(1, start, tokens)),
            is_future: mask.expand([1, kv_heads, group * tokens, self.capacity()]),
        }
    }

    /// Takes queries, keys and values as `[tokens, heads × head_size]`.
    pub(crate) fn attend(
        &mut self,
        layer: usize,
        span: &Span<B>,
        projections: [Tensor<B, 2>; 3],
    ) -> Tensor<B, 2> {
        let [tokens, width] = projections[0].dims();
        let (kv_heads, head_size) = (self.config.kv_heads(), self.config.head_size());
        let heads = width / head_size;
        let [queries, keys, values] =
            projections.map(|it| it.reshape([0, -1, head_size as i32]).swap_dims(0, 1));
        let [keys, values] = self.store(layer, span.start, [span.rotate(keys), values]);

        // The query heads that share a key head count as one with more queries.
        let queries =
            span.rotate(queries).reshape([1, kv_heads, heads / kv_heads * tokens, head_size]);
        let (keys, values, mask) = (keys.unsqueeze(), values.unsqueeze(), span.is_future.clone());
        let mut options = options(head_size);
        if self.config.is_granite() {
            options.scale = Some(self.config.attention_multiplier);
        }
        let mixed = attention(queries, keys, values, Some(mask), None, options);
        mixed.reshape([heads, tokens, head_size]).swap_dims(0, 1).reshape([tokens, width])
    }

    fn capacity(&self) -> usize {
        self.angles[0].dims()[1]
    }

    fn store(&mut self, layer: usize, start: usize, new: [Tensor<B, 3>; 2]) -> [Tensor<B, 3>; 2] {
        let [kv_heads, tokens, head_size] = new[0].dims();
        let capacity = self.capacity();
        let zeros = |length| Tensor::zeros([kv_heads, length, head_size], &self.device);
        let mut old = self.layers[layer].take().into_iter().flatten();
        let stored = new.map(|new| {
            let room = old.next().unwrap_or_else(|| zeros(capacity));
            let room = match capacity - room.dims()[1] {
                0 => room,
                lacking => Tensor::cat(vec![room, zeros(lacking)], 1),
            };
            room.slice_assign([0..kv_heads, start..start + tokens], new)
        });
        self.layers[layer].insert(stored).clone()
    }
}

impl<B: Backend> Span<B> {
    fn rotate(&self, x: Tensor<B, 3>) -> Tensor<B, 3> {
        let half = x.dims()[2] / 2;
        let halves = vec![-x.clone().narrow(2, half, half), x.clone().narrow(2, 0, half)];
        let [cos, sin] = self.angles.clone();
        x * cos + Tensor::cat(halves, 2) * sin
    }
}

fn angles<B: Backend>(
    config: &LlamaConfig,
    length: usize,
    device: &B::Device,
) -> [Tensor<B, 3>; 2] {
    let size = config.head_size();
    let angle = |index: usize| {
        let (position, pair) = (index / size, index % (size / 2));
        let frequency = config.rotary_base().powf((2 * pair) as f32 / size as f32).recip();
        position as f32 * (frequency / config.rope_divisors.get(pair).unwrap_or(&1.0))
    };
    [f32::cos, f32::sin].map(|function| {
        let values = (0..length * size).map(angle).map(function).collect();
        Tensor::from_data(TensorData::new(values, [1, length, size]), device)
    })
}
