//! Tells a reply's reasoning from its answer, by the tokens that frame them:
//!
//! ```text
//! Qwen      <think> reasoning </think> answer
//! Gemma 4   <|channel>thought⏎ reasoning <channel|> answer
//! gpt-oss   <|channel|>analysis<|message|> reasoning <|end|><|start|>assistant<|channel|>final<|message|> answer
//! ```

use anyhow::Result;

use super::text_stream::TextStream;
use super::{Prompt, Vocabulary};

/// What is longer than this is text, and no header.
const MAX_HEADER_BYTES: usize = 96;
/// A template that opens the reasoning itself does so within the prompt's last tokens.
const OPENING_TOKENS: usize = 3;

/// At most one of the two has text.
#[derive(Default)]
pub(super) struct Piece {
    pub reasoning: String,
    pub answer: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Answer,
    Reasoning,
    /// The line that names one of Gemma's channels.
    Label,
    /// All that comes before one of gpt-oss's messages.
    Header,
}

/// Turns a reply's tokens into pieces of text as they come.
pub(super) struct Splitter<'a> {
    vocabulary: &'a Vocabulary,
    stream: TextStream<'a>,
    is_raw: bool,
    part: Part,
    /// The text of a label or a header so far.
    header: String,
    /// Whether a part has begun and has had only line breaks, which are dropped.
    is_fresh: bool,
    has_answer: bool,
}

impl<'a> Splitter<'a> {
    pub fn new(vocabulary: &'a Vocabulary, Prompt { tokens, is_raw, .. }: &Prompt) -> Result<Self> {
        let stream = TextStream::new(vocabulary, if *is_raw { tokens } else { &[] })?;
        let last = &tokens[tokens.len().saturating_sub(OPENING_TOKENS)..];
        let last = vocabulary.tokenizer.decode(last, false).map_err(anyhow::Error::from_boxed)?;
        let has = |token| vocabulary.tokenizer.token_to_id(token).is_some();
        let is_open = !is_raw && last.trim_end().ends_with("<think>") && has("</think>");
        let part = if is_open { Part::Reasoning } else { Part::Answer };
        let (is_raw, header) = (*is_raw, String::new());
        Ok(Self { vocabulary, stream, is_raw, part, header, is_fresh: is_open, has_answer: false })
    }

    pub fn push(&mut self, token: u32) -> Result<Piece> {
        let name = self.vocabulary.tokenizer.id_to_token(token).filter(|_| !self.is_raw);
        let Some(next) = name.and_then(|it| self.part_after(&it)) else {
            let text = self.stream.push(token)?;
            return Ok(self.sort(text));
        };
        let rest = self.finish()?;
        if next != self.part {
            self.header.clear();
        }
        (self.part, self.is_fresh) = (next, true);
        Ok(rest)
    }

    /// The text that has been held back.
    pub fn finish(&mut self) -> Result<Piece> {
        let rest = std::mem::replace(&mut self.stream, TextStream::new(self.vocabulary, &[])?);
        Ok(self.sort(rest.pending()?))
    }

    /// Returns `None` if the token is text here. An answer may well speak of these tags.
    fn part_after(&self, token: &str) -> Option<Part> {
        let has_messages = || self.vocabulary.tokenizer.token_to_id("<|message|>").is_some();
        match (token, self.part) {
            ("<think>", Part::Answer) if !self.has_answer => Some(Part::Reasoning),
            ("<|channel>", Part::Answer) => Some(Part::Label),
            ("</think>", Part::Reasoning) | ("<channel|>", Part::Reasoning | Part::Label) => {
                Some(Part::Answer)
            }
            ("<|start|>" | "<|channel|>" | "<|constrain|>" | "<|end|>", _) if has_messages() => {
                Some(Part::Header)
            }
            ("<|message|>", Part::Header) if self.header.contains("analysis") => {
                Some(Part::Reasoning)
            }
            ("<|message|>", Part::Header) => Some(Part::Answer),
            _ => None,
        }
    }

    fn sort(&mut self, mut text: String) -> Piece {
        if matches!(self.part, Part::Label | Part::Header) {
            self.header += &text;
            (self.part, text) = match (self.part, self.header.split_once('\n')) {
                (Part::Label, Some(("thought", rest))) => (Part::Reasoning, rest.to_owned()),
                (Part::Label, _) if !"thought".starts_with(&self.header) => {
                    (Part::Reasoning, self.header.clone())
                }
                _ if self.header.len() > MAX_HEADER_BYTES => (Part::Answer, self.header.clone()),
                _ => return Piece::default(),
            };
        }
        if self.is_fresh {
            text = text.trim_start_matches(['\n', '\r']).to_owned();
            self.is_fresh = text.is_empty();
        }
        if self.part == Part::Reasoning {
            return Piece { reasoning: text, ..Piece::default() };
        }
        self.has_answer |= !text.trim().is_empty();
        Piece { answer: text, ..Piece::default() }
    }
}
