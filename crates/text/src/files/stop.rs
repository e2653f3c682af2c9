//! Ends a reply before a stop string, which may arrive in several pieces.

/// Holds text back for as long as it could be the start of a stop string.
pub(super) struct StopFilter<'a> {
    stops: &'a [String],
    pending: String,
    pub has_stopped: bool,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { stops, pending: String::new(), has_stopped: false }
    }

    /// Returns the text that is now sure to belong to the reply.
    pub fn push(&mut self, piece: &str) -> String {
        if self.has_stopped {
            return String::new();
        }
        self.pending += piece;
        if let Some(start) = self.stops.iter().filter_map(|stop| self.pending.find(stop)).min() {
            self.pending.truncate(start);
            self.has_stopped = true;
            return self.finish();
        }
        let may_begin_a_stop =
            |&at: &usize| self.stops.iter().any(|it| it.starts_with(&self.pending[at..]));
        let sure = self.pending.char_indices().map(|(at, _)| at).find(may_begin_a_stop);
        self.pending.drain(..sure.unwrap_or(self.pending.len())).collect()
    }

    /// Returns what was held back, once nothing more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_stop_string_gets_out_and_nothing_else_is_lost() {
        let stops = ["\nQ:".to_owned(), "é!".to_owned()];
        let given = |pieces: &[&str]| {
            let mut filter = StopFilter::new(&stops);
            let given = Vec::from_iter(pieces.iter().map(|it| filter.push(it)));
            (given.join("|"), filter.finish(), filter.has_stopped)
        };
        assert_eq!(given(&["a\n", "Q", ": b", "c"]), ("a|||".into(), String::new(), true));
        assert_eq!(given(&["a\n", "\n", "b é"]), ("a|\n|\nb ".into(), "é".into(), false));
        assert_eq!(given(&["aé!\nQ:"]), ("a".into(), String::new(), true));
    }
}
