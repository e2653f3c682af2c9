//! Decides which files of a folder make up its checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;

use super::header::read_text;
use crate::Error;
use crate::error::NewError;

/// What transformers and diffusers call the main checkpoint.
const DEFAULT_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];

/// Such as `model.safetensors.index.json`, or `model.safetensors.index.fp16.json` for a variant.
static INDEX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(.+)\.safetensors\.index(\.[^.]+)?\.json$").expect("the pattern is valid")
});
/// Such as `model.fp16-00001-of-00002.safetensors`. Older diffusers put the variant last.
static SHARD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(.+)-([0-9]{1,6})-of-([0-9]{1,6})(\.[^.]+)?\.safetensors$")
        .expect("the pattern is valid")
});

pub(super) struct Layout {
    pub files: Vec<PathBuf>,
    /// From tensors' names to shards' names. It is empty without an index.
    pub index: BTreeMap<String, String>,
}

impl Layout {
    /// `path` is a file of tensors, an index or a folder.
    pub fn find(path: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            return Folder::list(path)?.main_checkpoint();
        }
        if path.extension().is_none_or(|extension| extension != "json") {
            return Ok(Self { files: vec![path.to_owned()], index: BTreeMap::new() });
        }
        let index = read_index(path)?;
        let folder = Folder::list(path.parent().expect("a file is in a folder"))?;
        let name = path.file_name().and_then(|name| Candidate::named(name.to_str()?));
        let stem = name.map(|it| it.stem).unwrap_or_default();
        folder.indexed(&stem, &index)?.ok_or_else(|| folder.lacks_shard_of(path, &index))
    }
}

/// One way to read a folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// With its variant, as in `model.fp16`.
    stem: String,
    kind: Kind,
    /// The one file, the index, or any shard.
    file: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Index,
    Single,
    /// So many shards, numbered in their names.
    Numbered(u32),
    Burnpack,
}

impl Candidate {
    fn named(file: &str) -> Option<Self> {
        let text = |found: Option<regex::Match>| found.map_or("", |it| &file[it.range()]);
        let (stem, kind) = if let Some(parts) = INDEX.captures(file) {
            ([&parts[1], text(parts.get(2))].concat(), Kind::Index)
        } else if let Some(parts) = SHARD.captures(file) {
            ([&parts[1], text(parts.get(4))].concat(), Kind::Numbered(parts[3].parse().ok()?))
        } else if let Some(stem) = file.strip_suffix(".safetensors") {
            (stem.to_owned(), Kind::Single)
        } else {
            (file.strip_suffix(".bpk")?.to_owned(), Kind::Burnpack)
        };
        Some(Self { stem, kind, file: file.to_owned() })
    }

    /// The candidate with the lowest rank is the folder's main checkpoint.
    fn rank(&self) -> u8 {
        let is_usual = DEFAULT_STEMS.contains(&&*self.stem);
        let is_variant = self.stem.split_once('.').is_some_and(|it| DEFAULT_STEMS.contains(&it.0));
        match (self.kind, is_usual, is_variant) {
            (Kind::Index, true, _) => 0,
            (Kind::Index, false, false) => 1,
            (Kind::Single, true, _) => 2,
            (Kind::Numbered(_), true, _) => 3,
            (Kind::Burnpack, true, _) => 6,
            (Kind::Burnpack, ..) => 7,
            (_, _, true) => 4,
            _ => 5,
        }
    }
}

struct Folder<'a> {
    path: &'a Path,
    /// Sorted, with one entry for each file.
    entries: Vec<Candidate>,
}

impl<'a> Folder<'a> {
    fn list(path: &'a Path) -> Result<Self, Error> {
        let listing = Path::new(".").join(path).read_dir();
        let names = listing.map_err(|error| Error::checkpoint(path, error))?;
        let names = names.filter_map(|it| it.ok()?.file_name().into_string().ok());
        // Hidden files are the debris of other tools, such as macOS's `._model.safetensors`.
        let names = names.filter(|name| !name.starts_with('.'));
        let mut entries: Vec<_> = names.filter_map(|name| Candidate::named(&name)).collect();
        entries.sort();
        Ok(Self { path, entries })
    }

    fn main_checkpoint(&self) -> Result<Layout, Error> {
        let mut candidates = self.entries.clone();
        candidates.dedup_by(|a, b| (&a.stem, a.kind) == (&b.stem, b.kind));
        candidates.sort_by_key(Candidate::rank);
        let mut stale = None;
        for peers in candidates.chunk_by(|a, b| a.rank() == b.rank()) {
            let mut found = BTreeMap::new();
            for Candidate { stem, kind, file } in peers {
                let path = self.path.join(file);
                let layout = match kind {
                    _ if found.contains_key(stem) => continue,
                    Kind::Index => read_index(&path).and_then(|index| {
                        let layout = self.indexed(stem, &index)?;
                        if layout.is_none() && stale.is_none() {
                            stale = Some(self.lacks_shard_of(&path, &index));
                        }
                        Ok(layout)
                    }),
                    Kind::Burnpack => Layout::find(&path).map(Some),
                    _ => self.unindexed(stem),
                };
                found.extend(layout.transpose().map(|layout| (stem, (file.as_str(), layout))));
            }
            if found.len() > 1 {
                let files: Vec<_> = found.values().map(|(file, _)| *file).collect();
                let cause =
                    format!("it holds {} and no index of them; name one file", files.join(", "));
                return Err(Error::checkpoint(self.path, cause));
            }
            if let Some((_, layout)) = found.into_values().next() {
                return layout;
            }
        }
        let cause = "it holds no .safetensors or .bpk file, and no index of them; of GGUF \
                     files, name the file itself";
        Err(stale.unwrap_or_else(|| Error::checkpoint(self.path, cause)))
    }

    /// Returns `None` if the folder has neither the index's shards nor anything else of that stem.
    fn indexed(
        &self,
        stem: &str,
        index: &BTreeMap<String, String>,
    ) -> Result<Option<Layout>, Error> {
        let listed: BTreeSet<_> = index.values().map(String::as_str).collect();
        let (mut present, missing): (BTreeSet<_>, BTreeSet<_>) =
            listed.into_iter().partition(|shard| self.path.join(shard).exists());
        let set_of = |name: &&str| {
            let Candidate { stem, kind, .. } = Candidate::named(name)?;
            matches!(kind, Kind::Numbered(_)).then_some((stem, kind))
        };
        // A shard that the index leaves out still belongs with the others of its number.
        let sets: BTreeSet<_> = present.iter().filter_map(set_of).collect();
        let siblings = self.entries.iter().filter(|it| sets.contains(&(it.stem.clone(), it.kind)));
        present.extend(siblings.map(|it| it.file.as_str()));

        let layout = |files| Some(Layout { files, index: index.clone() });
        let gap = missing.iter().find(|it| set_of(it).is_some_and(|set| sets.contains(&set)));
        if !present.is_empty() && gap.is_none() {
            return Ok(layout(present.iter().map(|shard| self.path.join(shard)).collect()));
        }
        match (self.unindexed(stem), gap) {
            (Ok(Some(merged)), _) => Ok(layout(merged.files)),
            (_, Some(shard)) => Err(self.lacks(shard)),
            (other, None) => other,
        }
    }

    /// The one file or the one whole set of shards that has this stem, if anything has it.
    fn unindexed(&self, stem: &str) -> Result<Option<Layout>, Error> {
        let own: Vec<_> = self.entries.iter().filter(|it| it.stem == stem).collect();
        let (mut whole, mut gap) = (Vec::new(), None);
        for set in own.chunk_by(|a, b| a.kind == b.kind) {
            let files = set.iter().map(|it| self.path.join(&it.file)).collect();
            let layout = Layout { files, index: BTreeMap::new() };
            match set[0].kind {
                Kind::Single => return Ok(Some(layout)),
                Kind::Numbered(count) if set.len() >= count as usize => whole.push(layout),
                Kind::Numbered(_) => gap = first_gap(set),
                Kind::Index | Kind::Burnpack => {}
            }
        }
        match (whole.pop(), whole.pop(), gap) {
            (Some(first), Some(second), _) => {
                let [first, second] = [&first, &second].map(|it| it.files[0].display());
                let cause = format!(
                    "{first} and {second} begin two sets of shards, and no index says which to \
                     use; remove the older set"
                );
                Err(Error::checkpoint(self.path, cause))
            }
            (None, _, Some(shard)) => Err(self.lacks(&shard)),
            (layout, ..) => Ok(layout),
        }
    }

    fn lacks_shard_of(&self, path: &Path, index: &BTreeMap<String, String>) -> Error {
        let empty = || Error::checkpoint(path, "it lists no tensors; download it again");
        index.values().min().map_or_else(empty, |shard| self.lacks(shard))
    }

    fn lacks(&self, shard: &str) -> Error {
        Error::checkpoint(self.path, format!("its shard `{shard}` is missing; download that file"))
    }
}

/// The name of the first shard that a sorted set lacks.
fn first_gap(set: &[&Candidate]) -> Option<String> {
    let model = &set[0].file;
    let digits = SHARD.captures(model)?.get(2)?.range();
    let (before, after, width) = (&model[..digits.start], &model[digits.end..], digits.len());
    let mut names = (1..).map(|number: usize| format!("{before}{number:0width$}{after}"));
    names.find(|name| set.binary_search_by(|it| it.file.cmp(name)).is_err())
}

fn read_index(path: &Path) -> Result<BTreeMap<String, String>, Error> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let refuse = |cause: String| Error::checkpoint(path, cause);
    let Index { weight_map } = serde_json::from_str(&read_text(path).map_err(refuse)?)
        .map_err(|error| refuse(format!("it is not an index of shards: {error}")))?;
    // Only the name is checked. A hub snapshot's files are links to a folder beside it.
    let stays_inside = |shard: &&String| {
        Path::new(shard)
            .components()
            .all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
    };
    if let Some(shard) = weight_map.values().find(|shard| !stays_inside(shard)) {
        return Err(refuse(format!("it names `{shard}`, which is outside its folder")));
    }
    let plain = |(name, shard): (_, String)| (name, shard.trim_start_matches("./").to_owned());
    Ok(weight_map.into_iter().map(plain).collect())
}
