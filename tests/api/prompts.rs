//! A long prompt, read in chunks by the decoder.

use burn::tensor::{TensorData, Tolerance};
use burn_offload_models::decoder::{Architecture, Decoder, DecoderConfig, KvCache, Sequence};
use burn_offload_text::decoding::{Generator, LanguageModel, Node, Sampling};

use crate::{CPU, offload};

#[test]
fn chunks_and_blocks_of_queries_give_the_logits_of_one_pass() {
    let whole = DecoderConfig {
        vocab_size: 64,
        hidden_size: 16,
        intermediate_size: 24,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: Some(2),
        sliding_window: Some(50),
        max_window_layers: 1,
        ..DecoderConfig::default()
    }
    .architecture()
    .unwrap();
    // Room for 32 tokens in a pass, and for the scores of 8.
    let bounded = Architecture { activation_bytes: 72 << 10, ..whole.clone() };
    let model = offload(8000).apply(Decoder::new(&whole, &CPU)).unwrap();
    let prompt = Vec::from_iter((0..150).map(|index| index * index % 61));
    let expected = model.forward(&prompt, &mut KvCache::new(&whole));

    let mut sequence = Sequence::new(model.clone(), &bounded);
    Node::chain(0, &prompt).chunks(32).for_each(|chunk| sequence.read(chunk, 1));
    TensorData::from(&sequence.logits(0..1)[..])
        .assert_approx_eq::<f32>(&expected.clone().into_data(), Tolerance::rel_abs(1e-4, 1e-5));

    let mut generator = Generator::new(Sequence::new(model.clone(), &bounded), Sampling::default());
    assert_eq!(generator.advance(&prompt, 1), Ok(vec![expected.argmax(0).into_scalar() as u32]));
    assert_eq!(generator.passes(), 5);
}
