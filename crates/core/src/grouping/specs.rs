//! Describes a model's groups to the engine.

use std::collections::HashMap;

use super::{Demand, Unit};
use crate::engine::{Family, GroupSpec, Kind};

/// Takes each group's demand and name.
pub(crate) fn specs<'a>(groups: impl Iterator<Item = (Demand, &'a str)> + Clone) -> Vec<GroupSpec> {
    let families = families(groups.clone().map(|(_, name)| name));
    let spec = |((Demand { whole, unit, .. }, _), family)| GroupSpec {
        bytes: whole.bytes,
        kind: match unit {
            Unit::Whole | Unit::Tile(_) => Kind::Ordinary,
            Unit::Rows => Kind::Table,
            Unit::Slice(_) => Kind::Stack,
        },
        is_packed: whole.scratch > 0,
        family: Some(family),
    };
    groups.zip(families).map(spec).collect()
}

/// Names that differ only in their indices, such as `layers.0.experts.5.up`, form a family. All
/// names that have no such sibling form one more.
fn families<'a>(names: impl Iterator<Item = &'a str>) -> Vec<Family> {
    let is_index = |field: &str| field.bytes().all(|it| it.is_ascii_digit());
    let shape = |name: &'a str| Vec::from_iter(name.split('.').filter(|it| !is_index(it)));
    let (shapes, mut found) = (Vec::from_iter(names.map(shape)), HashMap::new());
    for (index, shape) in shapes.iter().enumerate() {
        let join = |(family, first): &mut (Family, usize)| *family = Family::List(*first);
        found.entry(shape).and_modify(join).or_insert((Family::Rest, index));
    }
    shapes.iter().map(|shape| found[shape].0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_fields_count_as_indices() {
        let names = ["a.0.w1", "a.0.w2", "a.1.w1", "head", "a.1.w2", "a.1.w3"];
        let (first, second) = (Family::List(0), Family::List(1));
        let expected = [first, second, first, Family::Rest, second, Family::Rest];
        assert_eq!(families(names.into_iter()), expected);
    }
}
