//! Regular expressions over the dotted paths of weights.

use regex::Regex;

use crate::Error;

/// Patterns that are known to match something.
pub struct Patterns(Vec<Regex>);

impl Patterns {
    pub fn new<'a>(
        patterns: &[String],
        paths: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<Self, Error> {
        let check = |pattern: &String| {
            let pattern = pattern.clone();
            let regex = match Regex::new(&pattern) {
                Ok(regex) => regex,
                Err(cause) => {
                    return Err(Error::InvalidPattern { pattern, cause: cause.to_string() });
                }
            };
            if paths.clone().flat_map(ancestry).any(|path| regex.is_match(path)) {
                return Ok(regex);
            }
            Err(Error::UnmatchedPattern {
                pattern,
                paths: paths.clone().map(str::to_owned).collect(),
            })
        };
        patterns.iter().map(check).collect::<Result<_, _>>().map(Self)
    }

    /// The outermost module on the way to `path` that matches, or `path` itself if it does.
    pub fn outermost<'a>(&self, path: &'a str) -> Option<&'a str> {
        ancestry(path).find(|path| self.0.iter().any(|regex| regex.is_match(path)))
    }

    pub fn cover(&self, path: &str) -> bool {
        self.outermost(path).is_some()
    }
}

/// For `a.b.c`: `a`, `a.b` and `a.b.c`.
pub fn ancestry(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path])
}

/// The module that holds `path` directly.
pub fn parent(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}
