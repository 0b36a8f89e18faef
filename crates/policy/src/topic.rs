//! Bus topics and their patterns.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use crate::syntax::{InvalidValue, serde_as_text};

const MAX_BYTES: usize = 256;

/// A pattern of event topics: dot-separated segments, where `*` stands for exactly one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPattern(String);

/// A topic that an event can have: a pattern without `*`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Topic(TopicPattern);

impl TopicPattern {
    /// Whether every topic that `other` matches is matched by `self`.
    pub fn covers(&self, other: &Self) -> bool {
        self.segments().count() == other.segments().count()
            && self.segments().zip(other.segments()).all(|(own, its)| own == "*" || own == its)
    }

    /// The segments, first to last.
    pub fn segments(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }
}

impl Topic {
    /// The pattern that matches this topic alone.
    pub fn as_pattern(&self) -> &TopicPattern {
        &self.0
    }
}

/// A map from topic patterns to values, which finds all those that match a topic. Looking a topic up takes
/// no longer for the patterns that it does not match. The tree only narrows the search:
/// [`TopicPattern::covers`] decides, as in the gate.
#[derive(Debug)]
pub struct TopicIndex<T> {
    here: Vec<(TopicPattern, T)>,
    beneath: HashMap<String, Self>,
}

impl<T> Default for TopicIndex<T> {
    fn default() -> Self {
        Self { here: Vec::new(), beneath: HashMap::new() }
    }
}

impl<T> TopicIndex<T> {
    /// Files `value` under `pattern`.
    pub fn insert(&mut self, pattern: TopicPattern, value: T) {
        let node =
            pattern.segments().fold(self, |node, segment| node.beneath.entry(segment.into()).or_default());
        node.here.push((pattern, value));
    }

    /// Removes the values under `pattern` that `is_gone` picks.
    pub fn remove(&mut self, pattern: &TopicPattern, is_gone: impl Fn(&T) -> bool) {
        self.prune(&mut pattern.segments(), &is_gone);
    }

    /// The values whose patterns match `topic`.
    pub fn matching(&self, topic: &Topic) -> Vec<&T> {
        let mut nodes = vec![self];
        for segment in topic.0.segments() {
            nodes = nodes
                .iter()
                .flat_map(|node| [segment, "*"].map(|key| node.beneath.get(key)))
                .flatten()
                .collect();
        }
        let filed = nodes.into_iter().flat_map(|node| &node.here);
        filed.filter(|(pattern, _)| pattern.covers(&topic.0)).map(|(_, value)| value).collect()
    }

    /// Whether it holds nothing.
    pub fn is_empty(&self) -> bool {
        self.here.is_empty() && self.beneath.is_empty()
    }

    fn prune(&mut self, segments: &mut dyn Iterator<Item = &str>, is_gone: &dyn Fn(&T) -> bool) {
        let Some(segment) = segments.next() else { return self.here.retain(|(_, value)| !is_gone(value)) };
        if let Some(node) = self.beneath.get_mut(segment) {
            node.prune(segments, is_gone);
            if node.is_empty() {
                self.beneath.remove(segment);
            }
        }
    }
}

impl FromStr for TopicPattern {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let word = |segment: &str| segment.chars().all(|c| c.is_alphanumeric() || "_-:@".contains(c));
        let why = if text.len() > MAX_BYTES {
            "it is longer than 256 bytes"
        } else if text.split('.').any(str::is_empty) {
            "it has an empty segment"
        } else if !text.split('.').all(|segment| segment == "*" || word(segment)) {
            "a segment is either `*` or made of letters, digits, `_`, `-`, `:` and `@`"
        } else {
            return Ok(Self(text.to_owned()));
        };
        Err(InvalidValue::new(text, "a topic", why))
    }
}

impl FromStr for Topic {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        if text.contains('*') {
            return Err(InvalidValue::new(text, "a topic", "only a subscription may hold `*`"));
        }
        text.parse().map(Self)
    }
}

impl fmt::Display for TopicPattern {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(&self.0)
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(to)
    }
}

serde_as_text!(Topic, TopicPattern);
