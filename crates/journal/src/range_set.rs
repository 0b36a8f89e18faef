//! A set of byte offsets.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint, non-adjacent ranges, as a map from start to end.
#[derive(Debug, Default)]
pub(crate) struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    /// The parts of `range` that are not in the set, in ascending order.
    pub fn find_gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let preceding_end = self.0.range(..=range.start).next_back().map_or(0, |(_, end)| *end);
        let (mut gaps, mut position) = (Vec::new(), range.start.max(preceding_end));
        for (&start, &end) in self.0.range(position..).take_while(|(start, _)| **start < range.end) {
            gaps.push(position..start);
            position = end;
        }
        gaps.extend((position < range.end).then_some(position..range.end));
        gaps
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        if start >= end {
            return;
        }
        while let Some((&other_start, &other_end)) = self.0.range(..=end).next_back()
            && other_end >= start
        {
            self.0.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.0.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use super::RangeSet;

    #[test]
    fn gaps_are_the_complement_of_every_three_insertions() {
        let ranges = || (0..6).flat_map(|start| (start..6).map(move |end| start..end));
        for inserted in ranges().flat_map(|a| {
            ranges().flat_map(move |b| {
                let a = a.clone();
                ranges().map(move |c| [a.clone(), b.clone(), c])
            })
        }) {
            let mut set = RangeSet::default();
            inserted.iter().for_each(|range| set.insert(range.clone()));
            for query in ranges() {
                let gaps = set.find_gaps(query.clone());
                assert!(gaps.iter().all(|gap| !gap.is_empty()), "{inserted:?} {query:?}");
                let expected = query.clone().filter(|n| !inserted.iter().any(|range| range.contains(n)));
                assert!(gaps.into_iter().flatten().eq(expected), "{inserted:?} {query:?}");
            }
        }
    }
}
