//! How byte-level BPE cuts a text into words, for each name that a GGUF file can give that.
//!
//! The patterns cut as llama.cpp does, also where that differs from the model's own tokenizer: it
//! knows the case of ASCII letters only.

use serde_json::{Map, Value, json};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
/// What may come before a word.
const OPENER: &str = r"[^\r\n\p{L}\p{N}]?";
const LETTER: &str = r"\p{L}";
const LETTER_OR_MARK: &str = r"[\p{L}\p{M}]";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}+";
const UP_TO_3_DIGITS: &str = r"\p{N}{1,3}";
const ASCII_TRIPLE: &str = "[0-9]{3}";
/// Looks ahead for whole groups of three digits, up to the number's end.
const BEFORE_TRIPLES: &str = r"(?=(?:\p{N}{3})*(?!\p{N}))";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SYMBOLS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const PUNCTUATION: &str = r" ?[\p{P}\p{S}]+[\r\n]*";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const HAN_AND_KANA: &str = r"[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
const HAN_AND_HANGUL: &str = r"[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}&&\S]+";
/// The scripts that AFMoE keeps apart from others: CJK, Thai, Lao, Khmer and Myanmar.
const ASIAN_SCRIPTS: &str = r"[\u{4e00}-\u{9fff}\u{3400}-\u{4dbf}\u{8c48}-\u{faff}\u{3040}-\u{30ff}\u{ff65}-\u{ff9f}\u{2f00}-\u{2fdf}\u{e40}-\u{eff}\u{1780}-\u{17ff}\u{1000}-\u{109f}\u{1100}-\u{11ff}]+";
const NOT_BLOOMS_STOPS: &str = r" ?[^\s()|.,!?…。，、।۔،]+";

pub struct PreTokenizer {
    /// Each cuts up what the last one left.
    patterns: Vec<String>,
    /// Whether a word that is a token skips the merges.
    takes_whole_words: bool,
    /// Whether a text starts with BOS unless the file says otherwise.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// Returns `None` for a name that is unknown, or that stands for more than patterns.
    pub fn named(name: &str) -> Option<Self> {
        let is_in = |names: &str| names.split_whitespace().any(|it| it == name);
        let is_like_llama3 = is_in(
            "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 tekken pixtral \
             tekken-num3 nemotron-3.5-embed",
        );
        Some(Self {
            patterns: patterns(name)?,
            takes_whole_words: is_like_llama3
                || is_in("minicpm5 youtu glm4 glm5 inkling2 granite-embed-multi-97m"),
            adds_bos: is_like_llama3 || name == "chameleon",
        })
    }

    /// A tokenizer in the form of `tokenizer.json`.
    pub fn definition(&self, vocab: Map<String, Value>, merges: Vec<String>) -> Value {
        let bytes = json!({
            "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
        });
        let split = |pattern| {
            json!({
                "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false,
            })
        };
        let steps = Vec::from_iter(self.patterns.iter().map(split).chain([bytes.clone()]));
        json!({
            "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
            "decoder": bytes,
            "model": {
                "type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": self.takes_whole_words,
            },
        })
    }
}

fn patterns(name: &str) -> Option<Vec<String>> {
    let all = |patterns: &[&str]| patterns.iter().map(|&it| it.to_owned()).collect();
    let either = |choices: &[&str]| choices.join("|");
    let word_of = |letter: &str| format!("{OPENER}{letter}+");
    let (word, marked_word) = (word_of(LETTER), word_of(LETTER_OR_MARK));
    let gpt4 = |digits| either(&[CONTRACTION, &word, digits, SYMBOLS, SPACES]);
    let [upper, lower] = [r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"];
    let cased_word = format!("(?:{OPENER}{upper}*{lower}+|{OPENER}{upper}+{lower}*)");
    let with_contraction = |word: &str| format!("{word}(?:{CONTRACTION})?");
    let tekken = |word: &str, digits: &str| either(&[word, digits, SYMBOLS_AND_SLASHES, SPACES]);
    let deepseek_words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
    let deepseek3 = either(&[deepseek_words, PUNCTUATION, SPACES]);
    // It ends a word after each group of digits, but not before the first.
    let thousands = format!(r"\P{{N}}*\p{{N}}{{1,3}}?{BEFORE_TRIPLES}|\P{{N}}+");

    Some(match name {
        "default" => all(&[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, ASCII_TRIPLE]),
        "falcon" => all(&[r"[\p{P}$+<=>^~|`]+", GPT2, ASCII_TRIPLE]),
        "gpt-2" | "phi-2" | "jina-es" | "jina-de" | "gigachat" | "jina-v2-es" | "jina-v2-de"
        | "a.x-4.0" | "mellum" | "modern-bert" | "jina-v1-en" | "jina-v2-code" | "roberta-bpe"
        | "exaone4" | "mpt" | "olmo" | "jais" | "trillion" | "granite-docling" => all(&[GPT2]),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b"
        | "mellum2" => all(&[DIGIT, GPT2]),
        "chameleon" => {
            let (images, indents) = ("IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}");
            all(&["<sentinel:[0-9]+>", images, indents, DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2])
        }
        "bloom" | "poro-chat" | "gpt3-finnish" => all(&[NOT_BLOOMS_STOPS]),
        "viking" => all(&[NOT_BLOOMS_STOPS, DIGIT]),
        "superbpe" => all(&[DIGITS, "(?=(?:[0-9]{3})+(?![0-9]))"]),
        "zonos3" => all(&[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),

        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "falcon-h1" | "midm-2.0"
        | "jina-v5-nano" | "lfm2" | "dbrx" | "smaug-bpe" | "chatglm-bpe" | "glm4" | "glm5" => {
            vec![gpt4(UP_TO_3_DIGITS)]
        }
        "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "domyn-edge" | "megrez"
        | "stablelm2" | "hunyuan" | "solar-open" | "grok-2" | "bailingmoe" | "bailingmoe2"
        | "llada-moe" => vec![gpt4(DIGIT)],
        "laguna" => all(&[r"[^\n]+|\n+", &gpt4(DIGIT)]),
        "minicpm5" => all(&[UP_TO_3_DIGITS, &gpt4(DIGITS)]),
        "ufakzeka" => vec![either(&[&word, DIGIT, SYMBOLS, SPACES])],
        "seed-coder" => vec![either(&[CONTRACTION, &word, DIGIT, r" ?[^\s\p{L}\p{N}]+", SPACES])],
        "qwen35" => {
            let symbols = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*";
            vec![either(&[CONTRACTION, &marked_word, DIGIT, symbols, SPACES])]
        }
        "k2-horizon" => {
            let joined_word = word_of(r"[\p{L}\p{M}\u{200c}\u{200d}]");
            vec![either(&[CONTRACTION, &joined_word, UP_TO_3_DIGITS, SYMBOLS, SPACES])]
        }
        "exaone-moe" => {
            let phrase = word_of(r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)");
            vec![either(&[CONTRACTION, &phrase, DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", SPACES])]
        }
        "jais-2" => {
            let runs =
                String::from_iter((2..=9).rev().map(|power| format!(r"\s{{{}}}|", 1 << power)));
            let spaces = format!(r"\s*[\r\n]+|(?:{runs}\s{{1,2}})(?!\S)|\s");
            vec![either(&[CONTRACTION, &word, UP_TO_3_DIGITS, SYMBOLS, &spaces])]
        }

        "tekken" | "pixtral" | "nemotron-3.5-embed" => vec![tekken(&cased_word, DIGIT)],
        "tekken-num3" => {
            vec![tekken(&cased_word, &format!(r"{UP_TO_3_DIGITS}{BEFORE_TRIPLES}|\p{{N}}{{1,2}}"))]
        }
        "gpt-4o"
        | "llama4"
        | "kanana2"
        | "talkie"
        | "inkling2"
        | "minimax-m2"
        | "granite-embed-multi-97m" => vec![tekken(&with_contraction(&cased_word), UP_TO_3_DIGITS)],
        "tiny_aya" | "cohere2moe" => {
            vec![thousands, tekken(&with_contraction(&marked_word), UP_TO_3_DIGITS)]
        }
        "youtu" => {
            let hangul = r"[\u{ac00}-\u{d7a3}\u{3131}-\u{318e}]+";
            let stops = r"[！…“”‘’—：；，\u{3001}-\u{303f}\u{fe30}-\u{fe4f}]+";
            let scripts = either(&[hangul, stops, r"[\u{3105}-\u{312f}]+", HAN_AND_KANA]);
            vec![scripts, tekken(&with_contraction(&marked_word), DIGIT)]
        }
        "flint" => {
            let words = either(&[&with_contraction(&marked_word), PUNCTUATION, SPACES]);
            all(&[UP_TO_3_DIGITS, HAN_AND_KANA, &words])
        }

        "deepseek-coder" => all(&[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", HAN_AND_HANGUL, DIGIT]),
        "deepseek-llm" => {
            // Letters that have a case, but for some of Armenian, Georgian and rarer scripts.
            let cased = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u{560}-\u{588}\u{10c7}-\u{10ff}\u{1c80}-\u{1c8f}\u{2d00}-\u{2d2f}\u{a790}-\u{ab6f}\u{10570}-\u{105ff}\u{16e40}-\u{1dfff}]]+";
            let symbols = r"\s?[!-/:-~！-／：-～‘-‟、。]+";
            all(&[r"[\r\n]", cased, symbols, r"\s+$", HAN_AND_HANGUL, DIGITS])
        }
        "deepseek-v3" | "hunyuan-dense" | "joyai-llm" | "hy_v4" => {
            all(&[UP_TO_3_DIGITS, HAN_AND_KANA, &deepseek3])
        }
        "spark2_5" => {
            let words = either(&[deepseek_words, r" ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+"]);
            all(&[UP_TO_3_DIGITS, HAN_AND_KANA, &words, DIGIT])
        }
        "afmoe" => all(&[&thousands, ASIAN_SCRIPTS, &deepseek3]),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use tokenizers::{
        OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer as _, Tokenizer,
    };

    use super::*;

    /// The fixture has the length in bytes of each word that llama.cpp's `unicode_regex_split` cuts
    /// its texts into, as in llama-cpp-python 0.3.38. Names that cut alike share an entry.
    #[test]
    fn each_cuts_texts_as_llama_cpp_does() {
        let fixture: Value = serde_json::from_str(include_str!("pre_tokenizer.json")).unwrap();
        let (texts, mut wrong) = (fixture["texts"].as_array().unwrap(), Vec::new());
        for (names, lengths) in fixture["words"].as_object().unwrap() {
            for name in names.split(' ') {
                let definition =
                    PreTokenizer::named(name).expect(name).definition(Map::new(), Vec::new());
                let tokenizer: Tokenizer = definition.to_string().parse().expect(name);
                let is_wrong = |(text, lengths): &(&Value, &Value)| {
                    let mut words = PreTokenizedString::from(text.as_str().unwrap());
                    tokenizer.get_pre_tokenizer().unwrap().pre_tokenize(&mut words).unwrap();
                    let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
                    **lengths
                        != Value::from_iter(words.iter().map(|(_, (start, end), _)| end - start))
                };
                let first = texts.iter().zip(lengths.as_array().unwrap()).find(is_wrong);
                wrong.extend(first.map(|(text, lengths)| format!("{name} on {text}: {lengths}")));
            }
        }
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    }
}
