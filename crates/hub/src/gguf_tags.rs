//! Picks a GGUF file among a repository's by the quantization in its name.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

/// What llama.cpp takes from a repository if no quantization is named.
pub(crate) const DEFAULT_TAG: &str = "Q4_K_M";

/// The ending of a GGUF file, which for one of a split set has its number and the count.
static ENDING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(?:-(\d{5})-of-(\d{5}))?\.gguf$").expect("the pattern is valid")
});

/// All the files of the split set that `file` belongs to, or else just that file.
pub(crate) fn parts_of(file: &str) -> Vec<String> {
    let count = ENDING.captures(file).and_then(|it| it.get(2)?.as_str().parse::<u32>().ok());
    let Some(count @ 1..) = count else { return vec![file.to_owned()] };
    let stem = ENDING.replace(file, "");
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// Each model's first file. An `mmproj` is a vision encoder, an `imatrix` holds statistics, and an
/// `mtp` has only layers that guess at later tokens.
pub(crate) fn models(files: &[String]) -> Vec<&str> {
    let is_first = |file: &str| {
        ENDING.captures(file).is_some_and(|it| it.get(1).is_none_or(|it| it.as_str() == "00001"))
    };
    let is_helper = |file: &str| {
        let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
        name.contains("mmproj") || name.starts_with("imatrix") || name.starts_with("mtp-")
    };
    files.iter().map(String::as_str).filter(|it| is_first(it) && !is_helper(it)).collect()
}

/// The models whose names end in the tag. `UD-Q4_K_M` is a quantization of its own, and no
/// `Q4_K_M`.
pub(crate) fn ending_in<'a>(models: &[&'a str], tag: &str) -> Vec<&'a str> {
    let has_tag = |file: &&str| {
        let stem = ENDING.replace(file, "").to_lowercase();
        let before = stem.strip_suffix(&tag.to_lowercase());
        before.is_some_and(|it| {
            (it.is_empty() || it.ends_with(['-', '.', '_', '/'])) && !it.ends_with("ud-")
        })
    };
    models.iter().copied().filter(has_tag).collect()
}

/// The one model with that tag, at the end of its name or else anywhere in it.
pub(crate) fn pick<'a>(models: &[&'a str], tag: &str) -> Result<&'a str> {
    let mut found = ending_in(models, tag);
    if found.is_empty() {
        let anywhere = Regex::new(&format!(r"(?i)(^|[-./_]){}[-./]", regex::escape(tag)))?;
        found.extend(models.iter().filter(|it| anywhere.is_match(it)));
    }
    match found[..] {
        [only] => Ok(only),
        [] if models.is_empty() => bail!("it has no GGUF file; drop the `:{tag}`"),
        [] => bail!("it has no `{tag}`. Its GGUF files are {}", models.join(", ")),
        _ => bail!("several files are `{tag}`; name one of {}", found.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_is_a_whole_word_in_any_case() {
        let files = "m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-UD-Q2_K_XL.gguf m.q2_k.gguf m-IQ4_XS.gguf \
            m-BF16.gguf mmproj-F16.gguf mtp-m-BF16.gguf Q8_0/m-Q8_0-00001-of-00002.gguf \
            Q8_0/m-Q8_0-00002-of-00002.gguf a-Q5_0.gguf b-Q5_0.gguf README.md";
        let files = Vec::from_iter(files.split_whitespace().map(str::to_owned));
        let pick = |tag| pick(&models(&files), tag).map_err(|it| it.to_string());
        assert_eq!(pick("q4_k_m"), Ok("m-Q4_K_M.gguf"));
        assert_eq!(pick("UD-Q4_K_M"), Ok("m-UD-Q4_K_M.gguf"));
        assert_eq!(pick("Q2_K_XL"), Ok("m-UD-Q2_K_XL.gguf"));
        assert_eq!(pick("Q2_K"), Ok("m.q2_k.gguf"));
        assert_eq!(parts_of(pick("Q8_0").unwrap()), files[8..10]);
        for absent in ["Q4_K", "Q4_XS", "F16"] {
            assert!(pick(absent).unwrap_err().contains("m-IQ4_XS.gguf"), "{absent}");
        }
        assert!(pick("Q5_0").unwrap_err().ends_with("a-Q5_0.gguf, b-Q5_0.gguf"));
    }
}
