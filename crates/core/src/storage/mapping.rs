//! Rules that give a file's tensors the names and rows that a model expects.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use regex::Regex;

/// Renames, splits, joins and reorders the tensors of a [`Checkpoint`](super::Checkpoint) or an
/// [`Adapter`](super::Adapter), without copying them.
///
/// A rule names a module or a tensor from the start of its path, and `*` stands for a number. A
/// rule that moves rows moves those of a module's `weight` and `bias`, and any scales follow. Each
/// rule sees what the earlier ones made, and may match nothing.
///
/// ```
/// # use burn_offload_core::storage::Mapping;
/// let mapping = Mapping::new()
///     .rename("model.diffusion_model", "")
///     .split("blocks.*.qkv", [("blocks.*.q", 4), ("blocks.*.k", 1), ("blocks.*.v", 1)])
///     .reorder("final_layer", |rows| (rows / 2..rows).chain(0..rows / 2).collect());
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Mapping {
    rules: Vec<Rule>,
}

/// Paths, each with its share of the rows.
type Parts = Vec<(String, usize)>;

#[derive(Clone)]
enum Rule {
    Rename(String, String),
    Split(String, Parts),
    Join(Parts, String),
    Reorder(String, Arc<dyn Fn(usize) -> Vec<usize> + Send + Sync>),
}

impl Mapping {
    /// One that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts all that is under `from` under `to`. The empty path is the whole model.
    pub fn rename(self, from: impl Into<String>, to: impl Into<String>) -> Self {
        self.with(Rule::Rename(from.into(), to.into()))
    }

    /// Cuts the rows of `from` into consecutive ranges. Each of `to` has a path and its share of
    /// the rows.
    pub fn split(
        self,
        from: impl Into<String>,
        to: impl IntoIterator<Item = (impl Into<String>, usize)>,
    ) -> Self {
        self.with(Rule::Split(from.into(), parts(to)))
    }

    /// Undoes a [`split`](Self::split). The shares place the parts of an adapter that has only
    /// some.
    pub fn join(
        self,
        from: impl IntoIterator<Item = (impl Into<String>, usize)>,
        to: impl Into<String>,
    ) -> Self {
        self.with(Rule::Join(parts(from), to.into()))
    }

    /// `order` is told how many rows there are, and lists each of them once, in their new order.
    pub fn reorder(
        self,
        path: impl Into<String>,
        order: impl Fn(usize) -> Vec<usize> + Send + Sync + 'static,
    ) -> Self {
        self.with(Rule::Reorder(path.into(), Arc::new(order)))
    }

    fn with(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    pub(super) fn apply<T: Rows>(&self, items: Keyed<T>) -> Result<Keyed<T>, String> {
        self.rules.iter().try_fold(items, |items, rule| match rule {
            Rule::Rename(from, to) => rename(items, from, to),
            Rule::Split(from, to) => split(items, from, to),
            Rule::Join(from, to) => join(items, from, to),
            Rule::Reorder(path, order) => reorder(items, path, &**order),
        })
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapping({} rules)", self.rules.len())
    }
}

fn parts(parts: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Parts {
    parts.into_iter().map(|(path, share)| (path.into(), share)).collect()
}

type Keyed<T> = Vec<(String, T)>;

/// A tensor or an adapter's layer, whose rows a mapping can move. An error is the rest of a
/// sentence about that item.
pub(super) trait Rows: Sized {
    /// Whether its key may have underscores in place of dots.
    fn is_flattened(&self) -> bool;

    fn row_count(&self) -> Result<usize, String>;

    fn with_rows(&self, rows: &[usize]) -> Result<Self, String>;

    /// Each part has its number of rows, and may be absent.
    fn joined(parts: Vec<(Option<Self>, usize)>) -> Result<Vec<Self>, String>;
}

fn rename<T: Rows>(items: Keyed<T>, from: &str, to: &str) -> Result<Keyed<T>, String> {
    let pattern = Pattern::new(from, [to])?;
    let renamed = |(key, item): (String, T)| {
        (pattern.find(&key, &item).map_or(key.clone(), |found| found.under(to)), item)
    };
    Ok(items.into_iter().map(renamed).collect())
}

fn split<T: Rows>(items: Keyed<T>, from: &str, to: &Parts) -> Result<Keyed<T>, String> {
    let (pattern, shares) = (Pattern::new(from, to.iter().map(|it| &*it.0))?, total(to, from)?);
    let mut mapped = Vec::new();
    for (key, item) in items {
        let Some(found) = pattern.find(&key, &item).filter(Found::has_rows) else {
            mapped.push((key, item));
            continue;
        };
        let mut cut = || {
            let (unit, mut start) = (rows_in_a_share(&item, shares)?, 0);
            to.iter().try_for_each(|(path, share)| {
                let rows = Vec::from_iter(start..start + share * unit);
                start += rows.len();
                item.with_rows(&rows).map(|part| mapped.push((found.under(path), part)))
            })
        };
        cut().map_err(|cause| format!("`{key}` cannot be split: it {cause}"))?;
    }
    Ok(mapped)
}

fn join<T: Rows>(items: Keyed<T>, from: &Parts, to: &str) -> Result<Keyed<T>, String> {
    total(from, to)?;
    let patterns = from.iter().map(|(path, _)| Pattern::new(path, [to]));
    let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
    // By their new key, each with the rows in a share.
    let (mut mapped, mut wholes) = (Vec::new(), BTreeMap::<_, (usize, Vec<Option<T>>)>::new());
    for (key, item) in items {
        let found = patterns.iter().enumerate().find_map(|(index, pattern)| {
            Some((index, pattern.find(&key, &item).filter(Found::has_rows)?.under(to)))
        });
        let Some((index, whole)) = found else {
            mapped.push((key, item));
            continue;
        };
        let refuse = |cause| format!("`{key}` cannot be joined: it {cause}");
        let own = rows_in_a_share(&item, from[index].1).map_err(refuse)?;
        let (unit, parts) =
            wholes.entry(whole).or_insert((own, from.iter().map(|_| None).collect()));
        if *unit != own || parts[index].replace(item).is_some() {
            return Err(refuse("does not have its share of the rows".to_owned()));
        }
    }
    for (key, (unit, parts)) in wholes {
        let parts = parts.into_iter().zip(from.iter().map(|(_, share)| share * unit)).collect();
        let joined =
            T::joined(parts).map_err(|cause| format!("`{key}` cannot be made: it {cause}"))?;
        mapped.extend(joined.into_iter().map(|item| (key.clone(), item)));
    }
    Ok(mapped)
}

fn reorder<T: Rows>(
    mut items: Keyed<T>,
    path: &str,
    order: &dyn Fn(usize) -> Vec<usize>,
) -> Result<Keyed<T>, String> {
    let pattern = Pattern::new(path, [])?;
    for (key, item) in &mut items {
        if pattern.find(key, item).is_some_and(|found| found.has_rows()) {
            let reordered = item.row_count().and_then(|count| {
                let rows = order(count);
                let mut sorted = rows.clone();
                sorted.sort_unstable();
                match sorted.into_iter().eq(0..count) {
                    true => item.with_rows(&rows),
                    false => {
                        Err(format!("has {count} rows, and the order does not list each once"))
                    }
                }
            });
            *item =
                reordered.map_err(|cause| format!("`{key}` cannot be reordered: it {cause}"))?;
        }
    }
    Ok(items)
}

fn total(parts: &Parts, whole: &str) -> Result<usize, String> {
    let add = |sum: usize, (_, share): &(_, usize)| sum.checked_add(*share).filter(|_| *share > 0);
    let sum = parts.iter().try_fold(0, add).filter(|&sum| (1..=u32::MAX as usize).contains(&sum));
    sum.ok_or_else(|| format!("the mapping for `{whole}` needs parts with shares above zero"))
}

fn rows_in_a_share(item: &impl Rows, shares: usize) -> Result<usize, String> {
    let count = item.row_count()?;
    let uneven = || format!("has {count} rows, which do not make {shares} equal shares");
    count.is_multiple_of(shares).then_some(count / shares).ok_or_else(uneven)
}

/// A rule's path, for keys with dots and for flattened ones.
struct Pattern([Regex; 2]);

/// A key that a pattern has matched.
struct Found<'a> {
    numbers: Vec<&'a str>,
    /// What follows the match, without its dot.
    rest: &'a str,
}

impl Pattern {
    /// `targets` are to be given its numbers.
    fn new<'a>(path: &str, targets: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let stars = |path: &str| path.matches('*').count();
        if let Some(other) = targets.into_iter().find(|target| stars(target) != stars(path)) {
            return Err(format!("the mapping's `{path}` and `{other}` must have as many `*`"));
        }
        let with = |dot: &str| {
            let fields = regex::escape(path).replace(r"\*", "([0-9]+)").replace(r"\.", dot);
            let end = if path.is_empty() { String::new() } else { format!("(?:{dot}|$)") };
            Regex::new(&format!("^{fields}{end}")).map_err(|error| error.to_string())
        };
        Ok(Self([with(r"\.")?, with("[._]")?]))
    }

    fn find<'a>(&self, key: &'a str, item: &impl Rows) -> Option<Found<'a>> {
        let groups = self.0[usize::from(item.is_flattened())].captures(key)?;
        let numbers = groups.iter().skip(1).flatten().map(|it| it.as_str()).collect();
        Some(Found { numbers, rest: &key[groups[0].len()..] })
    }
}

impl Found<'_> {
    fn has_rows(&self) -> bool {
        matches!(self.rest, "" | "weight" | "bias")
    }

    fn under(&self, path: &str) -> String {
        let numbers = self.numbers.iter().copied().chain([""]);
        let path = String::from_iter(path.split('*').zip(numbers).flat_map(<[_; 2]>::from));
        let dot = if path.is_empty() || self.rest.is_empty() { "" } else { "." };
        format!("{path}{dot}{}", self.rest)
    }
}
