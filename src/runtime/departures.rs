//! Clears up after threads that have ended.
//!
//! CubeCL keeps a pool of activation memory for each thread's stream, and never frees it. A server
//! with a thread for each request would fill the card with them.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use burn_backend::{Backend, StreamId};
use parking_lot::Mutex;

use super::Runtime;
use crate::engine::Stream;

thread_local! {
    /// One for each runtime that this thread has used.
    static NOTICES: RefCell<Vec<Notice>> = const { RefCell::new(Vec::new()) };
}

/// The streams whose threads have ended since the last look.
#[derive(Default)]
pub(super) struct Departures(Arc<Mutex<Vec<Stream>>>);

impl Departures {
    pub fn watch_this_thread(&self, stream: Stream) {
        // A thread that is ending already has no notices left to give.
        let _ = NOTICES.try_with(|notices| {
            let mut notices = notices.borrow_mut();
            if !notices.iter().any(|it| it.departures.as_ptr() == Arc::as_ptr(&self.0)) {
                notices.retain(|it| it.departures.strong_count() > 0);
                notices.push(Notice { stream, departures: Arc::downgrade(&self.0) });
            }
        });
    }
}

/// Burn's own thread-locals may be gone when this is dropped, so another thread does the work.
struct Notice {
    stream: Stream,
    departures: Weak<Mutex<Vec<Stream>>>,
}

impl Drop for Notice {
    fn drop(&mut self) {
        if let Some(departures) = self.departures.upgrade() {
            departures.lock().push(self.stream);
        }
    }
}

impl<B: Backend> Runtime<B> {
    /// Tensors that those threads handed on stay as they are.
    pub(super) fn clear_up_after_ended_threads(&self) {
        let ended = std::mem::take(&mut *self.departures.0.lock());
        for stream in ended {
            let mut state = self.state.lock();
            state.engine.stream_ended(stream);
            self.carry_out_quietly(&mut state);
            drop(state);
            StreamId { value: stream.0 }.executes(|| self.free_pool());
        }
    }
}
