//! A failure that hands the model back.

use std::fmt;

use crate::Error;

/// An [`Error`] together with the model that was passed in, which still works.
pub struct Refused<M>(Box<(Error, Box<M>)>);

/// A constructor for the front ends. It is no method, so that users do not see it.
pub fn refused<M>(error: Error, model: impl Into<Box<M>>) -> Refused<M> {
    Refused(Box::new((error, model.into())))
}

impl<M> Refused<M> {
    /// Why the model was refused.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Takes the model back.
    pub fn into_model(self) -> M {
        *self.0.1
    }
}

impl<M> From<Refused<M>> for Error {
    fn from(refused: Refused<M>) -> Self {
        refused.0.0
    }
}

impl<M> fmt::Debug for Refused<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Refused").field(self.error()).finish_non_exhaustive()
    }
}

impl<M> fmt::Display for Refused<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<M> std::error::Error for Refused<M> {}
