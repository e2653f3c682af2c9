//! Turns a reply's tokens into text as they come.

use anyhow::Result;

use super::Vocabulary;

/// A token's text depends on its neighbours: a text's first space may be dropped, and one character
/// may span several tokens. So each is decoded behind the tokens before it, whose own text is then
/// taken off.
pub struct TextStream<'a> {
    vocabulary: &'a Vocabulary,
    /// The tokens of the last piece, and then those whose text has not been given yet.
    tokens: Vec<u32>,
    given: usize,
    /// The text of the first `given` tokens, decoded alone.
    given_text: String,
}

impl<'a> TextStream<'a> {
    /// `before` is the text that the reply continues, if any.
    pub fn new(vocabulary: &'a Vocabulary, before: &[u32]) -> Result<Self> {
        let given_text = vocabulary.decode(before)?;
        Ok(Self { vocabulary, tokens: before.to_vec(), given: before.len(), given_text })
    }

    /// The text that `token` completes. It is empty in the middle of a character.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokens.push(token);
        let piece = self.pending()?;
        if piece.is_empty() || piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.given);
        (self.given, self.given_text) = (self.tokens.len(), self.vocabulary.decode(&self.tokens)?);
        Ok(piece)
    }

    /// The text that has been held back.
    pub fn pending(&self) -> Result<String> {
        match self.vocabulary.decode(&self.tokens)?.strip_prefix(&self.given_text) {
            Some(piece) => Ok(piece.to_owned()),
            // One stray byte spoils a whole run of byte tokens, also those that have been given.
            None => self.vocabulary.decode(&self.tokens[self.given..]),
        }
    }
}
