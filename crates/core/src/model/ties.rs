//! Decides which tied parameters get the value that a checkpoint holds only once.
//!
//! Burn marks a tie by a shared `ParamId`, but layers that were cloned from one share their ids
//! too, and an id does not say whether one side is transposed. Where either is in doubt the
//! parameter is left missing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Position;
use crate::Error;
use crate::error::NewError;
use crate::grouping::{Patterns, parent};
use crate::storage::HostWeight;

const OTHER_SHAPE: &str = "has another shape";

/// A parameter that has been loaded. `T` is its value as a checkpoint would hold it.
pub struct TieSource<T> {
    pub host: Arc<HostWeight>,
    pub saved: T,
    /// Whether it is transposed as it is loaded and saved.
    pub has_column_layout: bool,
}

/// A missing parameter with a source's value, and whether it shows that with its axes permuted.
pub type Tied<P> = (P, bool);

pub struct Ties<'a, T> {
    /// The paths of parameters that were made by transposing another.
    transposed: HashSet<String>,
    allowed_missing: &'a Patterns,
    /// By `ParamId`.
    sources: HashMap<u64, Vec<(Site, TieSource<T>)>>,
    /// The modules that have a loaded parameter of their own.
    filled_modules: HashSet<String>,
    /// Whether all the sources of an id hold one value, once that has been asked.
    agreements: HashMap<u64, bool>,
    doubts: HashMap<String, String>,
    failure: Option<Error>,
}

impl<'a, T> Ties<'a, T> {
    /// `transposed` has the paths of parameters that were permuted as saved, before the load. A clone
    /// that `allowed_missing` covers is taken to be tied.
    pub fn new(transposed: HashSet<String>, allowed_missing: &'a Patterns) -> Self {
        let (sources, filled_modules, agreements, doubts, failure) = Default::default();
        Self { transposed, allowed_missing, sources, filled_modules, agreements, doubts, failure }
    }

    /// Add all of them before the first [`fill`](Self::fill).
    pub fn add_source(&mut self, at: &Position, id: u64, source: TieSource<T>) {
        self.filled_modules.insert(parent(&at.path()).to_owned());
        self.sources.entry(id).or_default().push((Site::of(at), source));
    }

    /// Returns a missing parameter with the value that it is tied to, if that is certain. `load`
    /// gives it a saved value, or that transposed, and returns `None` if the shape does not fit.
    pub fn fill<P>(
        &mut self,
        at: &Position,
        id: u64,
        load: impl Fn(&T, bool) -> Option<Tied<P>>,
    ) -> Option<P> {
        let source = self.sources.get(&id)?[0].0.path.clone();
        let note = |doubt| {
            let path = at.path();
            (path.clone(), format!("`{path}` shares its `ParamId` with `{source}`, but {doubt}"))
        };
        let tied = self.decide(&Site::of(at), id, load);
        tied.map_err(|doubt| self.doubts.extend([note(doubt)])).ok()
    }

    /// By path, why each doubtful tie was not made.
    pub fn finish(self) -> Result<HashMap<String, String>, Error> {
        self.failure.map_or(Ok(self.doubts), Err)
    }

    /// The error is the reason to doubt the tie.
    fn decide<P>(
        &mut self,
        site: &Site,
        id: u64,
        load: impl Fn(&T, bool) -> Option<Tied<P>>,
    ) -> Result<P, &'static str> {
        if !self.sources_agree(id) {
            return Err("the checkpoint has several values for that id, so they are clones and \
                        not a tie. Check the model's config");
        }
        let (origin, TieSource { saved, has_column_layout, .. }) = &self.sources[&id][0];
        if self.may_be_clone(site, origin) && !self.allowed_missing.cover(&site.path) {
            return Err("clones do that too. Check the model's config, or if they are meant to \
                        share their values, name it with `ModelOptions::allow_missing`");
        }
        let was_transposed = |site: &Site| self.transposed.contains(&site.path);
        let transposes = was_transposed(site) != was_transposed(origin);
        let holders = [site.holder, origin.holder];
        if !(holders.contains(&Holder::Embedding) && holders.contains(&Holder::Linear)) {
            return load(saved, transposes).map(|it| it.0).ok_or(OTHER_SHAPE);
        }
        // A head multiplies by its table's transpose, which shapes show unless they are square.
        let is_column_head = |is_permuted| match site.holder {
            Holder::Linear => is_permuted,
            _ => *has_column_layout,
        };
        match (load(saved, transposes), load(saved, !transposes)) {
            (Some((tied, is_permuted)), Some(_)) if transposes || is_column_head(is_permuted) => {
                Ok(tied)
            }
            (Some(_), Some(_)) => Err("the table is square, so nothing says whether the `Linear` \
                                       is its transpose. Give that `LinearLayout::Col`, or tie it \
                                       to the table's `transpose()`"),
            (tied, transposed) => tied.or(transposed).map(|it| it.0).ok_or(OTHER_SHAPE),
        }
    }

    fn sources_agree(&mut self, id: u64) -> bool {
        *self.agreements.entry(id).or_insert_with(|| {
            let [(_, first), others @ ..] = &self.sources[&id][..] else { return true };
            others.iter().all(|(_, other)| {
                let equal = first.host.equals(&other.host);
                equal.map_err(|error| self.failure = Some(Error::load(error))).unwrap_or(false)
            })
        })
    }

    /// Whether a missing parameter may be a clone that only shares the source's id. That is so for
    /// elements of one list, and for modules of one type of which the file has only one. Tables in
    /// different places are nearly always tied.
    fn may_be_clone(&self, site: &Site, source: &Site) -> bool {
        site.pattern == source.pattern
            || site.field == source.field
                && site.holder != Holder::Embedding
                && !self.filled_modules.contains(parent(&site.path))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Embedding,
    Linear,
    Other,
}

/// Where in the model a parameter is.
struct Site {
    path: String,
    /// The path with every index into a list left out.
    pattern: String,
    /// The type of the module that holds the parameter, and its field.
    field: Option<(String, String)>,
    holder: Holder,
}

impl Site {
    fn of(position: &Position) -> Self {
        let holder = match () {
            () if position.is_in("Struct:Embedding") => Holder::Embedding,
            () if position.is_in("Struct:Linear") => Holder::Linear,
            () => Holder::Other,
        };
        let (path, pattern) = (position.path(), position.path_without_indices());
        Self { path, pattern, field: position.last().cloned(), holder }
    }
}
