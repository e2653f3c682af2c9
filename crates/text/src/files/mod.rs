//! What is read from a model's files, and what turns text into tokens and back.

pub mod chat;
mod families;
mod generation;
pub mod gguf;
mod pre_tokenizer;
mod prompt;
mod reasoning;
mod reply;
mod sentence_piece;
mod stop;
mod text_stream;
mod vocabulary;

pub use chat::{Message, Role};
pub use generation::GenerationConfig;
pub use prompt::{Prompt, check_prompt, read_prompt, read_prompt_line};
pub use reply::{Progress, Reply, ReplySettings, StopReason, reply};
pub use vocabulary::Vocabulary;

use pre_tokenizer::PreTokenizer;
use sentence_piece::SentencePiece;
