//! The numbers by which GGUF names its tensors' types.

use crate::storage::Element;
use crate::storage::codec::BlockType;
use crate::tensor::DType;

/// The error is the name of a type that cannot be used.
pub(super) fn element(number: u32) -> Result<Element, String> {
    let unsupported = |name: &str| Err(name.to_owned());
    Ok(Element::Blocks(match number {
        0 => return Ok(Element::Plain(DType::F32)),
        1 => return Ok(Element::Plain(DType::F16)),
        30 => return Ok(Element::Plain(DType::BF16)),
        2 => &BlockType::Q4_0,
        3 => &BlockType::Q4_1,
        6 => &BlockType::Q5_0,
        7 => &BlockType::Q5_1,
        8 => &BlockType::Q8_0,
        10 => &BlockType::Q2_K,
        11 => &BlockType::Q3_K,
        12 => &BlockType::Q4_K,
        13 => &BlockType::Q5_K,
        14 => &BlockType::Q6_K,
        16 => &BlockType::IQ2_XXS,
        17 => &BlockType::IQ2_XS,
        18 => &BlockType::IQ3_XXS,
        19 => &BlockType::IQ1_S,
        20 => &BlockType::IQ4_NL,
        21 => &BlockType::IQ3_S,
        22 => &BlockType::IQ2_S,
        23 => &BlockType::IQ4_XS,
        29 => &BlockType::IQ1_M,
        39 => &BlockType::MXFP4,
        _ => match OTHERS.iter().find(|(known, _)| *known == number) {
            Some((_, name)) => return unsupported(name),
            None => return unsupported(&format!("number {number} of GGUF")),
        },
    }))
}

#[rustfmt::skip]
const OTHERS: [(u32, &str); 11] = [
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"), (41, "Q1_0"),
];
