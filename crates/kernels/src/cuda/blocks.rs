//! Writes a block type out as the constants that `blocks.cuh` takes.

use burn_offload_core::storage::codec::BlockType;
use burn_offload_core::storage::codec::blocks::{
    Codes, Float, Integers, Meaning, PerGroup, Plane, Term,
};
use burn_offload_core::storage::codec::codebooks::{Codebook, Fields, Signs};

pub(super) fn source(kind: &BlockType) -> String {
    let &BlockType { elements, bytes, group, codes, scale, offset, .. } = kind;
    let (codes, points) = match codes {
        Codes::Integers(it) => (format!("{}, {{}}", integers(it)), &[0; 4][..]),
        Codes::Codebook(it) => {
            (format!("{{{{}}, {{}}, BIASED, 128}}, {}", codebook(it)), it.points.bytes())
        }
    };
    let (scale, offset) = (term(scale), offset.map_or("{}".into(), term));
    format!(
        "#define BLOCK_TYPE {{{elements}, {bytes}, {group}, {codes}, {scale}, {offset}}}\n\
         #define POINTS {}\n{}",
        words(points),
        include_str!("blocks.cuh")
    )
}

fn words(bytes: &[u8]) -> String {
    let words = bytes.as_chunks().0.iter().map(|&word| format!("{}u", u32::from_le_bytes(word)));
    format!("{{{}}}", Vec::from_iter(words).join(", "))
}

fn plane(Plane { at, bits, span }: Plane) -> String {
    format!("{{{at}, {bits}, {span}}}")
}

fn fields(Fields { at, bits, step, run, run_step }: Fields) -> String {
    format!("{{{at}, {bits}, {step}, {run}, {run_step}}}")
}

fn integers(Integers { low, high, meaning }: Integers) -> String {
    let meaning = match meaning {
        Meaning::Biased(bias) => format!("BIASED, {bias}"),
        Meaning::Signed => "SIGNED".to_owned(),
        Meaning::Table(table) => format!("TABLE, 0, {}", words(&table.map(|it| it as u8 ^ 0x80))),
    };
    format!("{{{}, {}, {meaning}}}", plane(low), high.map_or("{}".into(), plane))
}

fn codebook(Codebook { points, low, high, flags, signs }: Codebook) -> String {
    let signs = match signs {
        Signs::Each => "EACH",
        Signs::Even => "EVEN",
        Signs::Shift => "SHIFT",
    };
    let high = high.map_or("{}".into(), fields);
    format!("{{{}, {}, {high}, {}, {signs}}}", points.size(), fields(low), fields(flags))
}

fn term(Term { float, per_group }: Term) -> String {
    let float = match float {
        Float::Half(at) => format!("HALF, {at}"),
        Float::NegatedHalf(at) => format!("NEGATED_HALF, {at}"),
        Float::Exponent(at) => format!("EXPONENT, {at}"),
        Float::Scattered(at) => format!("SCATTERED, {at}"),
    };
    let per_group = match per_group {
        PerGroup::One => "ONE".to_owned(),
        PerGroup::Integers(it, first) => format!("INTEGERS, {first}, {}", integers(it)),
        PerGroup::SixBit(set) => format!("SIX_BIT, {set}"),
        PerGroup::Odd(it, divisor) => format!("ODD, {divisor}, {{}}, {}", fields(it)),
    };
    format!("{{{float}, {per_group}}}")
}
