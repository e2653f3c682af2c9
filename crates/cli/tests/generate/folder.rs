//! A tiny Llama's folder, which a test can edit before it is written.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use burn_offload_hub::read_json;
use burn_offload_support::testing::{File, stored};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{Outcome, generate, run};

pub const PROMPT: &str = "w3 w41 w17 w8 w29 w50 w12 w33";
const SPECIAL: [&str; 7] = ["<unk>", "<s>", "</s>", "<user>", "<bot>", "<end>", "<pad>"];
const WORDS: usize = 64;
const WIDTH: usize = 32;

#[derive(Clone)]
pub struct Folder {
    pub tensors: BTreeMap<String, TensorData>,
    json: BTreeMap<String, Value>,
    text: BTreeMap<String, String>,
}

/// Values without a pattern, so that every token of a prompt matters.
pub fn noise(seed: usize, shape: &[usize]) -> TensorData {
    let value = |index: usize| {
        let mixed = (((seed << 20) + index + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / 2f32.powi(24)
            - 0.5
    };
    TensorData::new((0..shape.iter().product()).map(value).collect(), shape.to_vec())
}

impl Folder {
    /// Its config has two layers, however many its weights have.
    pub fn with_layers(layers: usize) -> Self {
        let ones = TensorData::from([1f32; WIDTH]);
        let mut tensors = BTreeMap::from([
            ("model.embed_tokens.weight".to_owned(), noise(0, &[WORDS, WIDTH])),
            ("lm_head.weight".to_owned(), noise(1, &[WORDS, WIDTH])),
            ("model.norm.weight".to_owned(), ones.clone()),
        ]);
        for layer in (0..layers).map(|index| format!("model.layers.{index}")) {
            let attention = ["q", "k", "v", "o"].map(|it| format!("self_attn.{it}"));
            for name in
                attention.into_iter().chain(["gate", "up", "down"].map(|it| format!("mlp.{it}")))
            {
                let weight = noise(tensors.len(), &[WIDTH; 2]);
                tensors.insert(format!("{layer}.{name}_proj.weight"), weight);
            }
            for name in ["input", "post_attention"] {
                tensors.insert(format!("{layer}.{name}_layernorm.weight"), ones.clone());
            }
        }
        let words = SPECIAL.map(str::to_owned).into_iter().chain((0..).map(|it| format!("w{it}")));
        let vocabulary: Map<_, _> = words.zip((0..WORDS).map(Value::from)).collect();
        let added = |(id, word)| {
            json!({
                "id": id, "content": word, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        };
        let config = json!({
            "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_hidden_layers": 2, "num_attention_heads": 2,
        });
        let tokenizer = json!({
            "added_tokens": Vec::from_iter(SPECIAL.into_iter().enumerate().map(added)),
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "unk_token": "<unk>", "vocab": vocabulary },
        });
        let json = [("config.json".to_owned(), config), ("tokenizer.json".to_owned(), tokenizer)];
        let folder = Self { tensors, json: json.into(), text: BTreeMap::new() };
        folder.set("tokenizer_config.json", "bos_token", json!("<s>"))
    }

    pub fn new() -> Self {
        Self::with_layers(2)
    }

    /// With the config and the weights that transformers saved there, in place of its own.
    pub fn saved(path: &str, rename: impl Fn(&str) -> String) -> Self {
        let weights = format!("{path}/model.safetensors");
        let names = File::read(&weights).header.into_iter().map(|it| it.0);
        let tensor = |name: String| (rename(&name), stored(&weights, &name));
        let mut folder = Self::new();
        folder.tensors = names.filter(|it| it != "__metadata__").map(tensor).collect();
        folder.with_config(&format!("{path}/config.json"))
    }

    pub fn with_config(mut self, path: &str) -> Self {
        self.json.insert("config.json".to_owned(), read_json(path.as_ref()).unwrap());
        self
    }

    /// The text that has these tokens.
    pub fn words(tokens: &Value) -> String {
        let word = |token: &Value| match token.as_u64().unwrap() as usize {
            token if token < SPECIAL.len() => SPECIAL[token].to_owned(),
            token => format!("w{}", token - SPECIAL.len()),
        };
        Vec::from_iter(tokens.as_array().unwrap().iter().map(word)).join(" ")
    }

    /// A model that says nothing but this special word.
    pub fn always_saying(word: &str) -> Self {
        let (mut folder, row) = (Self::new(), SPECIAL.iter().position(|it| *it == word));
        let head = (0..WORDS * WIDTH).map(|index| f32::from(Some(index / WIDTH) == row)).collect();
        let table = vec![1e4f32; WORDS * WIDTH];
        for (name, values) in [("lm_head.weight", head), ("model.embed_tokens.weight", table)] {
            folder.tensors.insert(name.to_owned(), TensorData::new(values, [WORDS, WIDTH]));
        }
        folder
    }

    pub fn set(mut self, file: &str, key: &str, value: Value) -> Self {
        self.json.entry(file.to_owned()).or_default()[key] = value;
        self
    }

    pub fn with_text(mut self, file: &str, text: &str) -> Self {
        self.text.insert(file.to_owned(), text.to_owned());
        self
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let weights =
            self.tensors.iter().fold(File::default(), |file, (name, it)| file.with(name, it));
        let json = self.json.iter().map(|(name, value)| (name.clone(), value.to_string()));
        let texts = json.chain(self.text.clone()).map(|(name, text)| (name, text.into_bytes()));
        texts.chain([("model.safetensors".to_owned(), weights.bytes())]).collect()
    }

    pub fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in self.files() {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        }
        folder
    }

    pub fn run(&self, prompt: &str, flags: &[&str]) -> Outcome {
        let folder = self.write();
        run(generate(folder.path()).args(["--prompt", prompt]).args(flags))
    }

    #[track_caller]
    pub fn tokens(&self) -> Vec<u64> {
        self.run(PROMPT, &[]).tokens()
    }
}
