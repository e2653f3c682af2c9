//! What a checkpoint says of its own quantization: in a config beside it, in its headers'
//! metadata, or in ComfyUI's note for each layer.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::header::read_text;

/// What `allow_unused` must match for a declaration to be overruled.
pub const DECLARATION: &str = "quantization_config";

/// The files of transformers and diffusers, Mistral, and NVIDIA's Model Optimizer, each with the
/// places in it that describe the weights.
const CONFIGS: [(&str, &[&str]); 3] = [
    (
        "config.json",
        &["/quantization_config", "/text_config/quantization_config", "/compression_config"],
    ),
    ("params.json", &["/quantization", "/quantization_config"]),
    ("hf_quant_config.json", &["/quantization"]),
];
/// Settings that name a scheme, with the values under which a weight is its codes times its scale.
const SCHEMES: [(&str, &[&str]); 4] = [
    (
        "quant_method",
        &["fp8", "fbgemm_fp8", "compressed-tensors", "compressed_tensors", "modelopt"],
    ),
    (
        "format",
        &["float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"],
    ),
    ("quant_algo", &["fp8", "fp8_per_channel_per_token", "fp8_pb_wo"]),
    ("qformat_weight", &["fp8_e4m3"]),
];

/// Settings that are read here, or that concern only activations, kernels or the choice of layers.
static UNDERSTOOD: LazyLock<Regex> = LazyLock::new(|| {
    let read = "weight_block_size|config_groups|group_size|fmt|scale_fmt";
    let other = "activation|kv_cache|ignore|exclude|modules_to|version|producer|status|ratio";
    Regex::new(&format!("^({read})$|{other}")).expect("the pattern is valid")
});
/// Settings under which the stored weights are right only for rotated activations.
pub(super) static ROTATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("(?i)rotat|hadamard|convrot$|quarot|spinquant|^transform_config$")
        .expect("the pattern is valid")
});

#[derive(Debug, Default)]
pub struct Quantization {
    /// The heights and widths of the blocks that share a scale.
    pub blocks: Vec<[usize; 2]>,
    /// Whether each quantized weight must have a scale.
    pub has_scales: bool,
    /// Why its quantized weights cannot be read.
    pub unsupported: Option<String>,
    /// Why even its float weights cannot be used: they are stored rotated.
    pub rotation: Option<String>,
    /// Settings that mean nothing here.
    pub unknown: Vec<String>,
    /// ComfyUI's notes, by module.
    layers: HashMap<String, Value>,
}

impl Quantization {
    pub(super) fn of(folder: &Path, metadata: &BTreeMap<String, Value>) -> Self {
        let mut found = Self::default();
        for (file, places) in CONFIGS {
            found.read_config(folder, file, places);
        }
        for (key, text) in metadata {
            // Safetensors allows only strings here, so JSON is nested in them.
            let nested = text.as_str().and_then(|text| serde_json::from_str(text).ok());
            let value = nested.unwrap_or_else(|| text.clone());
            found.read_metadata(key, value);
        }
        found
    }

    /// ComfyUI's note on `module`, if the header has one.
    pub(super) fn note_on(&self, module: &str) -> Option<&Value> {
        // The notes keep their names when a file's tensors are put under a prefix.
        let tails = module.match_indices('.').map(|(dot, _)| &module[dot + 1..]);
        std::iter::once(module).chain(tails).find_map(|it| self.layers.get(it))
    }

    fn read_config(&mut self, folder: &Path, file: &str, places: &[&str]) {
        let path = folder.join(file);
        if !path.exists() {
            return;
        }
        let parsed = read_text(&path).and_then(|text| match text.contains("quant") {
            true => serde_json::from_str(&text).map_err(|error| error.to_string()),
            false => Ok(Value::Null),
        });
        match parsed {
            Ok(config) => {
                let settings = places.iter().filter_map(|place| config.pointer(place));
                settings.for_each(|settings| self.read_settings(file, settings));
            }
            Err(cause) => self.unsupported = Some(format!("{file} cannot be read ({cause})")),
        }
    }

    fn read_metadata(&mut self, key: &str, mut value: Value) {
        const HEADER: &str = "its header";
        match (key, value.get_mut("layers").map(Value::take)) {
            ("_quantization_metadata", Some(Value::Object(layers))) => self.layers.extend(layers),
            (DECLARATION, _) => self.read_settings(HEADER, &value),
            _ if ROTATION.is_match(key) || key == "weight_block_size" || key == "quant_method" => {
                self.read_settings(HEADER, &serde_json::json!({ key: value }));
            }
            _ if key.contains("quant") => {
                let text = value.as_str().filter(|text| ROTATION.is_match(text));
                if let Some(name) = text.or_else(|| rotation_in(&value)) {
                    self.rotation = Some(format!("{HEADER} has `{name}` under `{key}`"));
                }
                self.unknown.push(key.to_owned());
            }
            _ => {}
        }
    }

    fn read_settings(&mut self, source: &str, settings: &Value) {
        if let Some(key) = rotation_in(settings) {
            self.rotation = Some(format!("{source} sets `{key}`"));
        }
        for (key, value) in settings.as_object().into_iter().flatten().filter(|it| is_set(it.1)) {
            let name = value.as_str().map(str::to_lowercase).unwrap_or_default();
            match SCHEMES.iter().find(|(it, _)| it == key) {
                Some((_, known)) if known.contains(&&*name) => self.has_scales = true,
                Some(_) => self.unsupported = Some(format!("{source} has {value} as `{key}`")),
                None if UNDERSTOOD.is_match(key) => {}
                None => self.unknown.push(key.clone()),
            }
        }
        let groups = settings["config_groups"].as_object().into_iter().flatten();
        for weights in groups.map(|(_, group)| &group["weights"]).chain([settings]) {
            let size = |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|&it| it > 0);
            let pair = |key: &str| Some([size(&weights[key][0])?, size(&weights[key][1])?]);
            let group = size(&weights["group_size"]).map(|width| [1, width]);
            self.blocks.extend(pair("weight_block_size").or(pair("block_structure")).or(group));
        }
    }
}

fn rotation_in(settings: &Value) -> Option<&str> {
    let mut entries = settings.as_object()?.iter().filter(|(_, value)| is_set(value));
    entries.find_map(|(key, value)| ROTATION.is_match(key).then_some(&**key).or(rotation_in(value)))
}

pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !["", "false", "none"].contains(&&*text.to_lowercase()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}
