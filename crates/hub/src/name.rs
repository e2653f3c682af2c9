//! The ways to name something on the hub.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::Regex;

static NAME: LazyLock<Regex> = LazyLock::new(|| {
    let host = r"(?:hf://|(?:https://)?(?:hf|huggingface)\.co/)?";
    let word = r"[[:alnum:]][[:alnum:]_.-]*";
    let revision = r"refs/\w+/[^/:@]+|[^/:@]+";
    Regex::new(&format!(
        r"^{host}(?<id>{word}(?:/{word})?)(?:(?:@|/(?:blob|resolve|tree)/)(?<early>{revision}))?(?:(?<mark>[/:])(?<part>[^@?]*))?(?:@(?<late>.+)|\?.*)?$"
    ))
    .expect("the pattern is valid")
});

#[derive(Debug, PartialEq)]
pub(crate) struct HubName {
    /// Such as `owner/repo`.
    pub id: String,
    pub revision: Option<String>,
    pub part: Option<Part>,
}

/// The one file of a repository that is meant.
#[derive(Debug, PartialEq)]
pub(crate) enum Part {
    File(String),
    /// A GGUF file's quantization, such as `Q4_K_M`.
    Tag(String),
}

impl HubName {
    /// Returns `None` if the text cannot name anything on the hub.
    pub fn parse(text: &str) -> Option<Self> {
        let found = NAME.captures(text)?;
        let part = match found.name("part").map_or("", |it| it.as_str()) {
            "" => None,
            file if is_weights(file) && is_relative(file) => Some(Part::File(file.to_owned())),
            tag if &found["mark"] == ":" && is_name(tag) => Some(Part::Tag(tag.to_owned())),
            _ => return None,
        };
        let revisions =
            Vec::from_iter(["early", "late"].into_iter().filter_map(|it| found.name(it)));
        let revision = revisions.first().map(|it| it.as_str().to_owned());
        (revisions.len() < 2).then(|| Self { id: found["id"].to_owned(), revision, part })
    }

    /// The revision in the name, or else the one that was `given` beside it, or else `main`.
    pub fn revision(&self, given: Option<&str>) -> Result<String> {
        let revision = self.revision.as_deref().or(given).unwrap_or("main");
        ensure!(
            given.is_none_or(|it| it == revision),
            "two revisions of `{}` are named; drop one",
            self.id
        );
        ensure!(is_relative(revision), "`{revision}` cannot be a branch, a tag or a commit");
        Ok(revision.to_owned())
    }
}

pub(crate) fn is_weights(file: &str) -> bool {
    [".gguf", ".safetensors", ".sft"].iter().any(|it| file.to_lowercase().ends_with(it))
}

pub(crate) fn is_name(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

/// Whether a path from the hub or from the user stays inside the folder that it is joined to.
pub(crate) fn is_relative(path: &str) -> bool {
    path.split('/').all(|it| !["", ".", ".."].contains(&it) && !it.contains(['\\', ':', '\0']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_gives_its_revision_and_its_part() {
        let (tag, file) =
            (|| Some(Part::Tag("Q4_0".into())), || Some(Part::File("d/m.gguf".into())));
        for (text, revision, part) in [
            ("a/b", None, None),
            ("a/b/", None, None),
            ("a/b@v1", Some("v1"), None),
            ("hf.co/a/b:Q4_0", None, tag()),
            ("a/b:Q4_0@refs/pr/1", Some("refs/pr/1"), tag()),
            ("a/b@refs/pr/1:Q4_0", Some("refs/pr/1"), tag()),
            ("a/b/d/m.gguf", None, file()),
            ("a/b:d/m.gguf", None, file()),
            ("hf://a/b@v1/d/m.gguf", Some("v1"), file()),
            ("https://huggingface.co/a/b/resolve/v1/d/m.gguf?download=true", Some("v1"), file()),
        ] {
            let expected = HubName { id: "a/b".into(), revision: revision.map(Into::into), part };
            assert_eq!(HubName::parse(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_could_leave_the_cache_is_no_name() {
        for text in ["./a", "/a/b", "a/b/c", "a/b/../../m.gguf", "a/b@v1:Q4_0@v2", r"C:\m.gguf"] {
            assert_eq!(HubName::parse(text), None, "{text}");
        }
        assert!(HubName::parse("a/b@..").unwrap().revision(None).is_err());
    }
}
