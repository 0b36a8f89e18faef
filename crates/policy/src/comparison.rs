//! Compares two versions of an [`Approval`], and of the [`Manifest`] that it pins, field by field.
//!
//! Each function destructures its type without `..`, so a new field does not compile until it is classified.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::{
    Approval, Capability, Contributions, EnvVar, Grants, HttpRule, InstallOptions, Lifetime, LimitOverrides,
    Manifest, Pins,
};

/// A field of an [`Approval`] or of the [`Manifest`] that it pins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each variant is named after the field that it stands for")]
pub enum ApprovalField {
    Source,
    Version,
    Generated,
    Interpreter,
    Install,
    Prefix,
    ManifestPin,
    ArtifactPin,
    DescriptorsPin,
    Previous,
    Tools,
    PromptSections,
    PromptHook,
    Grants,
    Narrowed,
    AllowPrivate,
    Reveal,
    SecretIn,
    Ask,
    Confirm,
    OnlyFor,
    OnlyIn,
    ActFor,
    ListenPort,
    Env,
    Limits,
    Runtime,
    Args,
    Lifetime,
    Requests,
    Variables,
    Handlers,
}

/// Whether a changed field allows more or less than it did.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeDirection {
    /// The old value does not cover the new one. A replaced value, such as other code, is a widening.
    Widening,
    /// The old value covers the new one.
    Narrowing,
}

/// The fields that differ between two versions, each with its direction.
pub type ApprovalChanges = BTreeMap<ApprovalField, ChangeDirection>;

impl Approval {
    /// Returns the fields that differ from `old`. The result is empty only if the two are equal.
    pub fn compare_with(&self, old: &Self) -> ApprovalChanges {
        use ApprovalField as Field;
        let Self {
            source,
            version,
            generated,
            interpreter,
            install,
            prefix,
            pins: Pins { manifest, artifact, descriptors },
            previous,
            contributes: Contributions { tools, prompt_sections, prompt_hook },
            grants,
            narrowed,
            allow_private,
            reveal,
            secret_in,
            ask,
            confirm,
            only_for,
            only_in,
            act_for,
            listen_port,
            env,
            limits,
        } = self;
        collect_changes([
            (Field::Source, compare_identity(source, &old.source)),
            (Field::Version, compare_identity(version, &old.version)),
            (Field::Generated, classify(generated, &old.generated, !generated)),
            (Field::Interpreter, compare_identity(interpreter, &old.interpreter)),
            (Field::Install, compare_install_options(install, &old.install)),
            (Field::Prefix, compare_identity(prefix, &old.prefix)),
            (Field::ManifestPin, compare_identity(manifest, &old.pins.manifest)),
            (Field::ArtifactPin, compare_identity(artifact, &old.pins.artifact)),
            (Field::DescriptorsPin, compare_identity(descriptors, &old.pins.descriptors)),
            (Field::Previous, classify(previous, &old.previous, previous.is_none())),
            (Field::Tools, compare_sets(tools, &old.contributes.tools)),
            (Field::PromptSections, compare_sets(prompt_sections, &old.contributes.prompt_sections)),
            (Field::PromptHook, classify(prompt_hook, &old.contributes.prompt_hook, !prompt_hook)),
            (Field::Grants, classify(grants, &old.grants, are_grants_covered(self, old))),
            (
                Field::Narrowed,
                classify(narrowed, &old.narrowed, old.narrowed.iter().all(|entry| narrowed.contains(entry))),
            ),
            (Field::AllowPrivate, compare_sets(allow_private, &old.allow_private)),
            (Field::Reveal, compare_sets(reveal, &old.reveal)),
            (Field::SecretIn, compare_sets(secret_in, &old.secret_in)),
            (Field::Ask, classify(ask, &old.ask, !ask)),
            (Field::Confirm, classify(confirm, &old.confirm, confirm.is_superset(&old.confirm))),
            (Field::OnlyFor, compare_allowlists(only_for.as_ref(), old.only_for.as_ref())),
            (Field::OnlyIn, compare_allowlists(only_in.as_ref(), old.only_in.as_ref())),
            (Field::ActFor, compare_sets(act_for, &old.act_for)),
            (Field::ListenPort, classify(listen_port, &old.listen_port, listen_port.is_none())),
            (Field::Env, classify(env, &old.env, is_submap(env, &old.env))),
            (Field::Limits, classify(limits, &old.limits, are_limits_covered(limits, &old.limits))),
        ])
    }
}

impl Manifest {
    /// Returns the fields that differ from `old` and that decide how its guest runs.
    pub fn compare_with(&self, old: &Self) -> ApprovalChanges {
        use ApprovalField as Field;
        let Self {
            format,
            runtime,
            args,
            lifetime,
            requests,
            env,
            handlers,
            // Metadata, which `ManifestPin` covers.
            name: _,
            version: _,
            description: _,
            source: _,
            entry: _,
            // The approval has its own copies: `pins.artifact` and `contributes`.
            sha256: _,
            contributes: _,
        } = self;
        let are_variables_covered = env.iter().all(|(name, variable)| match (variable, old.env.get(name)) {
            (EnvVar::Secret { hosts }, Some(EnvVar::Secret { hosts: old_hosts })) => {
                hosts.is_subset(old_hosts)
            }
            (_, old_variable) => old_variable == Some(variable),
        });
        let old_requests = Grants::all(&old.requests);
        collect_changes([
            (Field::Runtime, compare_identity(&(format, runtime), &(&old.format, &old.runtime))),
            (Field::Args, compare_identity(args, &old.args)),
            (Field::Lifetime, classify(lifetime, &old.lifetime, *lifetime == Lifetime::Call)),
            (
                Field::Requests,
                classify(
                    requests,
                    &old.requests,
                    requests.iter().all(|request| old_requests.allows(request)),
                ),
            ),
            (Field::Variables, classify(env, &old.env, are_variables_covered)),
            (Field::Handlers, classify(handlers, &old.handlers, is_submap(handlers, &old.handlers))),
        ])
    }
}

fn collect_changes<const N: usize>(fields: [(ApprovalField, Option<ChangeDirection>); N]) -> ApprovalChanges {
    fields.into_iter().filter_map(|(field, direction)| Some((field, direction?))).collect()
}

/// Returns `None` if `new` equals `old`. `is_covered` is whether `old` allows everything that `new` does.
fn classify<T: PartialEq>(new: &T, old: &T, is_covered: bool) -> Option<ChangeDirection> {
    (new != old).then_some(if is_covered { ChangeDirection::Narrowing } else { ChangeDirection::Widening })
}

/// For values that have no order, such as digests.
fn compare_identity<T: PartialEq>(new: &T, old: &T) -> Option<ChangeDirection> {
    classify(new, old, false)
}

fn compare_sets<T: Ord>(new: &BTreeSet<T>, old: &BTreeSet<T>) -> Option<ChangeDirection> {
    classify(new, old, new.is_subset(old))
}

/// For allowlists in which `None` allows every value.
fn compare_allowlists<T: Ord>(
    new: Option<&BTreeSet<T>>,
    old: Option<&BTreeSet<T>>,
) -> Option<ChangeDirection> {
    classify(&new, &old, old.is_none_or(|old| new.is_some_and(|new| new.is_subset(old))))
}

fn compare_install_options(new: &InstallOptions, old: &InstallOptions) -> Option<ChangeDirection> {
    let InstallOptions { with, python, node, program, headers, mounts } = new;
    let is_covered = (with, python, node, program) == (&old.with, &old.python, &old.node, &old.program)
        && is_submap(headers, &old.headers)
        && is_submap(mounts, &old.mounts);
    classify(new, old, is_covered)
}

fn is_submap<K: Ord, V: PartialEq>(new: &BTreeMap<K, V>, old: &BTreeMap<K, V>) -> bool {
    new.iter().all(|(key, value)| old.get(key) == Some(value))
}

/// A host's first request rule narrows its grant, and the removal of its last rule widens it.
fn are_grants_covered(new: &Approval, old: &Approval) -> bool {
    let has_rules = |approval: &Approval, rule: &HttpRule| {
        approval.grants.rules().chain(approval.narrowed.rules()).any(|other| other.host == rule.host)
    };
    let old_answer = old.answer();
    let is_covered = |grant: &Capability| match grant {
        Capability::Http(rule) if !has_rules(old, rule) => old.grants.admits(grant),
        _ => old_answer.allows(grant),
    };
    let is_unrestricted = |rule: &HttpRule| {
        !has_rules(new, rule)
            && new.grants.admits(&Capability::Http(HttpRule::any_to(rule.host.clone()).into()))
    };
    new.grants.iter().all(is_covered) && !old.grants.rules().any(is_unrestricted)
}

/// An unset limit inherits the policy's global value, so only limits that both sides set can be ordered.
fn are_limits_covered(new: &LimitOverrides, old: &LimitOverrides) -> bool {
    new.iter().zip(old.iter()).all(|pair| match pair {
        (Some(new), Some(old)) => new <= old,
        (new, old) => new == old,
    })
}

/// The field's key in `policy.toml`, or after `manifest.` in the manifest.
impl fmt::Display for ApprovalField {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.pad(match self {
            Self::Source => "source",
            Self::Version => "version",
            Self::Generated => "generated",
            Self::Interpreter => "interpreter",
            Self::Install => "install",
            Self::Prefix => "prefix",
            Self::ManifestPin => "pins.manifest",
            Self::ArtifactPin => "pins.artifact",
            Self::DescriptorsPin => "pins.descriptors",
            Self::Previous => "previous",
            Self::Tools => "contributes.tools",
            Self::PromptSections => "contributes.prompt_sections",
            Self::PromptHook => "contributes.prompt_hook",
            Self::Grants => "grants",
            Self::Narrowed => "narrowed",
            Self::AllowPrivate => "allow_private",
            Self::Reveal => "reveal",
            Self::SecretIn => "secret_in",
            Self::Ask => "ask",
            Self::Confirm => "confirm",
            Self::OnlyFor => "only_for",
            Self::OnlyIn => "only_in",
            Self::ActFor => "act_for",
            Self::ListenPort => "listen_port",
            Self::Env => "env",
            Self::Limits => "limits",
            Self::Runtime => "manifest.runtime",
            Self::Args => "manifest.args",
            Self::Lifetime => "manifest.lifetime",
            Self::Requests => "manifest.capabilities",
            Self::Variables => "manifest.env",
            Self::Handlers => "manifest.subscribe",
        })
    }
}
