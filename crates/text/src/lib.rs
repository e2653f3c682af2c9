//! What the examples of both versions of Burn share: a model's files and downloads, and for language
//! models their configs, tokenizers, chat templates and decoding.

mod budget;
pub mod chat;
pub mod config;
pub mod decoding;
mod files;
mod hub;
mod pre_tokenizer;
mod prompt;
mod reply;
mod sentence_piece;
mod terminal;
mod text_stream;
mod vocabulary;

pub use budget::default_budget;
pub use files::{Files, read_json};
pub use pre_tokenizer::PreTokenizer;
pub use prompt::{check_prompt, read_prompt, read_prompt_line};
pub use reply::{Prompt, Replier};
pub use sentence_piece::SentencePiece;
pub use terminal::{exit_with, progress_bar};
pub use vocabulary::Vocabulary;
