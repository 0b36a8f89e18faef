//! Which capsules one server offers, and under which names.

use capsule_host::Active;
use capsule_host::policy::CapsuleName;

/// A condition on a capsule, which may change while the server runs.
pub type CapsulePredicate = Box<dyn Fn(&CapsuleName) -> bool + Send + Sync>;

/// The capsules that a server offers.
pub enum Selection {
    /// Every capsule, except those for which `is_excluded` holds.
    All {
        /// Whether a capsule is left to another server.
        is_excluded: CapsulePredicate,
    },
    /// One capsule, whose names can collide with no other's.
    Single {
        /// The capsule.
        name: CapsuleName,
        /// Whether its tools and prompts are offered under its server's own names, without its prefix.
        keeps_original_names: CapsulePredicate,
    },
    /// These capsules.
    Several(Vec<CapsuleName>),
}

impl Selection {
    /// The capsules that it lists by name.
    pub(super) fn named_capsules(&self) -> &[CapsuleName] {
        match self {
            Self::All { .. } => &[],
            Self::Single { name, .. } => std::slice::from_ref(name),
            Self::Several(names) => names,
        }
    }

    pub(super) fn contains(&self, name: &CapsuleName) -> bool {
        match self {
            Self::All { is_excluded } => !is_excluded(name),
            _ => self.named_capsules().contains(name),
        }
    }

    /// Returns the prefix that `capsule`'s names have in the catalog and not on this server.
    pub(super) fn get_omitted_prefix<'a>(&self, capsule: &'a Active) -> &'a str {
        capsule
            .approval()
            .prefix
            .as_deref()
            .filter(|_| self.get_imported_capsule().is_some())
            .unwrap_or_default()
    }

    /// Returns its only capsule, if that is offered under its server's own names.
    pub(super) fn get_imported_capsule(&self) -> Option<&CapsuleName> {
        match self {
            Self::Single { name, keeps_original_names } if keeps_original_names(name) => Some(name),
            _ => None,
        }
    }
}
