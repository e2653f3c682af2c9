//! Notices that a checkpoint has the model's names under another prefix.

use std::collections::{BTreeSet, HashSet};

use super::pytorch_norm_key;

/// Prefixes are guessed from this many missing names, and this many guesses are tried on all of
/// them, which keeps the search linear.
const SAMPLES: usize = 4;
const GUESSES: usize = 8;

/// The remapping that would turn `offered` names into most of the `wanted` ones, as a sentence.
pub fn remedy<'a>(
    wanted: impl Iterator<Item = &'a str>,
    offered: impl Iterator<Item = &'a str>,
) -> Option<String> {
    let spelled_alike = |name: &str| pytorch_norm_key(name).unwrap_or_else(|| name.to_owned());
    let wanted: Vec<_> = wanted.map(spelled_alike).collect();
    let offered: HashSet<_> = offered.map(spelled_alike).collect();

    let mut guesses = BTreeSet::new();
    for sample in wanted.iter().step_by(wanted.len().div_ceil(SAMPLES).max(1)) {
        let mut own: Vec<_> = offered.iter().filter_map(|name| prefixes(name, sample)).collect();
        own.sort_unstable_by_key(|&(from, to)| (to.len(), from.len(), from));
        guesses.extend(own.into_iter().take(GUESSES));
    }
    let found_by = |(from, to): (&str, &str)| {
        let rests = wanted.iter().filter_map(|name| name.strip_prefix(to));
        rests.filter(|rest| offered.contains(&format!("{from}{rest}"))).count()
    };
    let scored: Vec<_> = guesses.into_iter().map(|guess| (found_by(guess), guess)).collect();
    let most = scored.iter().map(|it| it.0).max().filter(|&most| 2 * most > wanted.len())?;
    let best = scored.into_iter().filter(|it| it.0 == most).map(|(_, (from, to))| {
        let place = match (from, to) {
            ("", _) => format!("without the prefix `{to}`"),
            _ => format!("under the prefix `{from}`"),
        };
        format!("{place}: use `with_key_remapping(r\"^{}\", \"{to}\")`", regex::escape(from))
    });
    Some(format!("it has such names {}", best.collect::<Vec<_>>().join(", or ")))
}

/// What is left of each name once the parts that both end in are taken off.
fn prefixes<'a>(first: &'a str, second: &'a str) -> Option<(&'a str, &'a str)> {
    let shared = first.rsplit('.').zip(second.rsplit('.')).take_while(|(a, b)| a == b);
    let len = shared.map(|(part, _)| part.len() + 1).sum::<usize>().checked_sub(1)?;
    Some((&first[..first.len() - len], &second[..second.len() - len])).filter(|(a, b)| a != b)
}
