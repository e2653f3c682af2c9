//! Bytes that lie in files, in one run or in several.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::file::SourceFile;

/// It has at least one run.
#[derive(Clone)]
pub(super) struct Region(Arc<[Run]>);

struct Run {
    file: Arc<SourceFile>,
    offset: u64,
    /// Where in the region it lies.
    place: Range<u64>,
}

impl Region {
    pub fn new(file: Arc<SourceFile>, offset: u64, len: u64) -> Self {
        Self(Arc::new([Run { file, offset, place: 0..len }]))
    }

    /// These ranges of other regions, one after another. They must not all be empty.
    pub fn joined<'a>(ranges: impl IntoIterator<Item = (&'a Self, Range<u64>)>) -> Self {
        let mut runs = Vec::<Run>::new();
        for (file, offset, len) in ranges.into_iter().flat_map(|(from, range)| from.runs(range)) {
            let end = runs.last().map_or(0, |last| last.place.end);
            match runs.last_mut() {
                Some(last)
                    if Arc::ptr_eq(&last.file, file)
                        && last.offset + (end - last.place.start) == offset =>
                {
                    last.place.end += len;
                }
                _ => runs.push(Run { file: file.clone(), offset, place: end..end + len }),
            }
        }
        assert!(!runs.is_empty());
        Self(runs.into())
    }

    pub fn len(&self) -> u64 {
        self.0[self.0.len() - 1].place.end
    }

    /// The file that it begins in.
    pub fn file(&self) -> &Arc<SourceFile> {
        &self.0[0].file
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.0.chunk_by(|a, b| Arc::ptr_eq(&a.file, &b.file)).map(|runs| &runs[0].file)
    }

    /// Its offset in its file, if it is one run.
    pub fn offset(&self) -> Option<u64> {
        (self.0.len() == 1).then_some(self.0[0].offset)
    }

    pub fn read(&self, start: u64, mut into: &mut [u8]) -> io::Result<()> {
        for (file, offset, len) in self.runs(start..start + into.len() as u64) {
            file.read(offset, into.split_off_mut(..len as usize).expect("a run is in the range"))?;
        }
        assert!(into.is_empty(), "a read went past the end of a tensor");
        Ok(())
    }

    /// The file, offset and length of each run in `range`.
    fn runs(&self, range: Range<u64>) -> impl Iterator<Item = (&Arc<SourceFile>, u64, u64)> {
        let first = self.0.partition_point(|run| run.place.end <= range.start);
        self.0[first..].iter().map_while(move |Run { file, offset, place }| {
            let (start, end) = (range.start.max(place.start), range.end.min(place.end));
            (start < end).then(|| (file, offset + start - place.start, end - start))
        })
    }
}
