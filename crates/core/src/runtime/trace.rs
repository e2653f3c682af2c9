//! A timeline in Chrome's trace format.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::Error;
use crate::engine::Stream;
use crate::error::NewError;
use crate::storage::replace_file;

/// The oldest spans make way beyond this, which bounds a long run's memory.
const MAX_SPANS: usize = 200_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Copies,
    /// Planning, allocating and freeing.
    Upkeep,
    Compute(Stream),
    Stalls(Stream),
}

impl Lane {
    fn id(self) -> u64 {
        match self {
            Self::Copies => 1,
            Self::Upkeep => 2,
            Self::Compute(stream) => stream.0.wrapping_mul(2).wrapping_add(3),
            Self::Stalls(stream) => stream.0.wrapping_mul(2).wrapping_add(4),
        }
    }

    fn category(self) -> &'static str {
        match self {
            Self::Copies => "copy",
            Self::Upkeep => "upkeep",
            Self::Compute(_) => "compute",
            Self::Stalls(_) => "stall",
        }
    }

    fn title(self) -> String {
        match self {
            Self::Copies => "copies".to_owned(),
            Self::Upkeep => "upkeep".to_owned(),
            Self::Compute(stream) => format!("compute, stream {}", stream.0),
            Self::Stalls(stream) => format!("stalls, stream {}", stream.0),
        }
    }
}

#[derive(Clone, Default)]
pub struct Trace {
    spans: VecDeque<(Lane, Arc<str>, Range<Duration>)>,
}

impl Trace {
    pub(super) fn add(&mut self, lane: Lane, name: Arc<str>, time: Range<Duration>) {
        if self.spans.len() == MAX_SPANS {
            self.spans.pop_front();
        }
        self.spans.push_back((lane, name, time));
    }

    pub fn write(&self, path: &Path) -> Result<(), Error> {
        replace_file(path, |file| write!(file, "{}", self.to_json()))
            .map_err(|it| Error::file(path, it))
    }

    pub fn to_json(&self) -> Value {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let lanes: BTreeSet<_> = self.spans.iter().map(|(lane, ..)| *lane).collect();
        let titles = lanes.into_iter().map(|lane| {
            let args = json!({ "name": lane.title() });
            json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": lane.id(), "args": args })
        });
        let spans = self.spans.iter().map(|(lane, name, time)| {
            json!({
                "ph": "X", "name": &**name, "cat": lane.category(), "pid": 1, "tid": lane.id(),
                "ts": micros(time.start), "dur": micros(time.end.saturating_sub(time.start)),
            })
        });
        json!({ "displayTimeUnit": "ms", "traceEvents": titles.chain(spans).collect::<Vec<_>>() })
    }
}
