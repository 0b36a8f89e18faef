//! Which events each capsule handles.

use std::sync::Arc;

use capsule_policy::{Capability, CapsuleName, ToolName, TopicPattern};

use crate::capsule::Active;

/// One of a capsule's handlers.
#[derive(Clone)]
pub(crate) struct Handler {
    pub capsule: Arc<Active>,
    pub name: ToolName,
}

impl Handler {
    /// Each handler, with the part of its topics that the capsule holds.
    pub fn all_of(capsule: &Arc<Active>) -> impl Iterator<Item = (TopicPattern, Self)> {
        capsule.manifest().handlers.iter().flat_map(move |(own, name)| {
            capsule.authority().held().iter().filter_map(move |held| {
                let topics = match held {
                    Capability::Subscribe(held) if held.covers(own) => own,
                    Capability::Subscribe(held) if own.covers(held) => held,
                    _ => return None,
                };
                Some((topics.clone(), Self { capsule: capsule.clone(), name: name.clone() }))
            })
        })
    }

    /// The same for each version of an installed capsule, and different for a trial of it.
    pub fn id(&self) -> (&CapsuleName, &std::path::Path, &ToolName) {
        (&self.capsule.manifest().name, &self.capsule.config.stores.own, &self.name)
    }
}
