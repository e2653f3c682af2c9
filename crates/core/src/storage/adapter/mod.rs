//! LoRA files, whose layers each add a product of two thin matrices to one weight, or a
//! difference to a whole parameter.

mod keys;
mod layer;
mod settings;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub use layer::{Factor, Layer};

use super::{Catalog, Checkpoint, Mapping, StoredTensor};
use crate::Error;
use crate::error::NewError;
use keys::{Key, Role};
use settings::Settings;

/// What PEFT and diffusers call an adapter in a folder.
const DEFAULT_FILES: [&str; 2] = [settings::PEFT_FILE, "pytorch_lora_weights.safetensors"];

/// A LoRA file. Pass it to `Offload::add_adapter`.
///
/// Its layers are named by the modules that they adapt, without the prefix that the file's style
/// gives the main model. A text encoder's are under `text_encoder`, `text_encoder_2` or
/// `text_encoder_3`.
#[derive(Clone)]
pub struct Adapter {
    path: PathBuf,
    /// By the key of the weight that each adapts.
    layers: Vec<(String, Layer)>,
}

impl Adapter {
    /// Opens a PEFT folder, a safetensors file in the style of PEFT, diffusers, kohya, ComfyUI or
    /// XLabs, or a GGUF adapter. Any tensor or setting that cannot be applied is named in the
    /// error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let default = DEFAULT_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file());
        let checkpoint = Checkpoint::open(default.as_deref().unwrap_or(path))?;
        let refuse = |problems| Error::adapter(path, problems);
        let settings = Settings::of(&checkpoint).map_err(refuse)?;

        let (mut modules, mut problems) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
        let mut layers = Vec::new();
        for (name, tensor) in BTreeMap::from_iter(&Catalog::of(&checkpoint).tensors) {
            if let Some((key, own)) = Key::of_difference(name) {
                let layer = Layer::of_difference(tensor, key.is_flattened);
                layers.extend((!is_zero(tensor)).then(|| (key.parameter(own), layer)));
                continue;
            }
            match Key::parse(name) {
                Ok((key, role)) => {
                    let other = modules.entry(key).or_default().insert(role, tensor);
                    problems.extend(other.map(|it| format!("`{name}` repeats `{}`", it.name)));
                }
                Err(problem) => problems.push(format!("`{name}` {problem}")),
            }
        }
        for (key, tensors) in modules {
            match layer_of(&key, &tensors, &settings) {
                Ok(layer) => layers.push((key.parameter("weight"), layer)),
                Err(problem) => problems.push(problem),
            }
        }
        if layers.is_empty() && problems.is_empty() {
            problems.push("it has no tensors".to_owned());
        }
        problems
            .is_empty()
            .then(|| Self { path: path.to_owned(), layers })
            .ok_or_else(|| refuse(problems))
    }

    /// Gives its layers the names and rows that `mapping` gives a checkpoint's weights.
    pub fn with_mapping(self, mapping: &Mapping) -> Result<Self, Error> {
        match mapping.apply(self.layers) {
            Ok(layers) => Ok(Self { layers, ..self }),
            Err(problem) => Err(Error::adapter(self.path, vec![problem])),
        }
    }

    /// Moves the layers under `prefix`, such as `text_encoder`, into an adapter for that model.
    #[must_use]
    pub fn take(&mut self, prefix: &str) -> Self {
        let prefix = format!("{prefix}.");
        let taken = self.layers.extract_if(.., |(key, _)| key.starts_with(&prefix));
        let layers = taken.map(|(key, layer)| (key[prefix.len()..].to_owned(), layer)).collect();
        Self { path: self.path.clone(), layers }
    }
}

impl Layer {
    /// An adapter's path, and its layers by their weights' keys. Users do not see this type.
    pub fn all_of(adapter: &Adapter) -> (&Path, &[(String, Self)]) {
        (&adapter.path, &adapter.layers)
    }
}

fn layer_of(
    key: &Key,
    tensors: &BTreeMap<Role, &StoredTensor>,
    settings: &Settings,
) -> Result<Layer, String> {
    let [down, up, alpha, base] =
        [Role::Down, Role::Up, Role::Alpha, Role::Base].map(|it| tensors.get(&it).copied());
    let (Some(down), Some(up)) = (down, up) else {
        let name = &tensors.values().next().expect("a module is listed with a tensor").name;
        return Err(match base {
            Some(base) if tensors.len() == 1 => format!(
                "`{}` would replace a weight; save the adapter with `save_embedding_layers=False`",
                base.name
            ),
            _ => format!("`{name}` does not come with both of a layer's factors"),
        });
    };
    let (name, other) = (&down.name, &up.name);
    let rank = match (&down.shape[..], &up.shape[..]) {
        (&[rank, inputs], &[outputs, same])
            if rank == same && rank.min(inputs).min(outputs) > 0 =>
        {
            rank
        }
        ([_, _, _, ..], _) => {
            return Err(format!("`{name}` adapts a convolution, which is not supported"));
        }
        (first, second) => {
            return Err(format!(
                "`{name}` of shape {first:?} does not fit `{other}` of {second:?}"
            ));
        }
    };
    let alpha = alpha.map(number).transpose()?;
    let scale =
        settings.scale(key, rank, alpha).map_err(|problem| format!("`{name}` {problem}"))?;
    let has_inputs_as_rows = name.contains(".lora_embedding_") || settings.has_inputs_as_rows(key);
    Ok(Layer::new([down, up], base, scale, key.is_flattened, has_inputs_as_rows))
}

/// ComfyUI saves a difference for every norm and bias, also for those that training left alone.
fn is_zero(difference: &StoredTensor) -> bool {
    difference.values(None, &[]).is_ok_and(|values| values.iter().all(|&it| it == 0.0))
}

/// Kohya's scripts save `alpha` as a float or as an integer.
fn number(tensor: &StoredTensor) -> Result<f64, String> {
    use super::Element::Plain;
    use crate::tensor::DType::{I32, I64};

    let unfit = || format!("`{}` is not one finite number", tensor.name);
    (tensor.shape.num_elements() == 1).then_some(()).ok_or_else(unfit)?;
    let bytes = tensor.bytes().map_err(|error| error.to_string())?;
    let value = match (&tensor.element, bytes.first_chunk(), bytes.first_chunk()) {
        (Ok(Plain(I64)), Some(&bytes), _) => i64::from_le_bytes(bytes) as f64,
        (Ok(Plain(I32)), _, Some(&bytes)) => i32::from_le_bytes(bytes).into(),
        _ => tensor.values(None, &[])?[0].into(),
    };
    value.is_finite().then_some(value).ok_or_else(unfit)
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({:?}, {} layers)", self.path, self.layers.len())
    }
}
