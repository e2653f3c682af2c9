//! Finds out which threads have ended, so that their memory can be freed.
//!
//! CubeCL keeps a pool of activation memory for each thread's stream, and never frees it. A server
//! with a thread for each request would fill the card with them.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::engine::Stream;

thread_local! {
    /// One for each runtime that this thread has used.
    static EXIT_HOOKS: RefCell<Vec<ExitHook>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct EndedThreads(Arc<Mutex<Vec<Stream>>>);

impl EndedThreads {
    pub fn watch_this_thread(&self, stream: Stream) {
        // `try_with` fails while this thread's locals are being destroyed; there is then nothing
        // to register.
        let _ = EXIT_HOOKS.try_with(|hooks| {
            let mut hooks = hooks.borrow_mut();
            if !hooks.iter().any(|it| it.ended.as_ptr() == Arc::as_ptr(&self.0)) {
                hooks.retain(|it| it.ended.strong_count() > 0);
                hooks.push(ExitHook { stream, ended: Arc::downgrade(&self.0) });
            }
        });
    }

    /// The streams whose threads have ended since the last call.
    pub fn take(&self) -> Vec<Stream> {
        std::mem::take(&mut *self.0.lock())
    }
}

/// The backend's own thread-locals may be gone when this is dropped, so it only lists the stream.
struct ExitHook {
    stream: Stream,
    ended: Weak<Mutex<Vec<Stream>>>,
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        if let Some(ended) = self.ended.upgrade() {
            ended.lock().push(self.stream);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_listed_once_it_has_ended_and_only_once() {
        let threads = EndedThreads::default();
        threads.watch_this_thread(Stream(0));
        let watch_twice = || (0..2).for_each(|_| threads.watch_this_thread(Stream(1)));
        std::thread::scope(|scope| scope.spawn(watch_twice).join().unwrap());
        assert_eq!([threads.take(), threads.take()], [vec![Stream(1)], vec![]]);
    }
}
