//! What differs between two versions of a capsule.

use std::collections::BTreeMap;

use capsule_host::Active;
use capsule_host::policy::ToolDescriptor;
use similar::{ChangeTag, TextDiff};

use super::approval::Sections;
use super::page::Page;
use super::{model_text, some_of};

/// A longer change to what the model is told is only summed up.
const MAX_DIFF_LINES: usize = 10;

/// What changes in its source, its variables and its grants.
pub fn grants(old: &Active, new: &Active) -> String {
    let text = |capsule: &Active| {
        let Sections { launch, authority, .. } = Sections::new(capsule);
        launch + &authority
    };
    let mut page = Page::default();
    page.heading("Changes to what it can do:", changed_lines(&text(old), &text(new)), |page, line| {
        page.line(0, line)
    });
    if page.0.is_empty() { "\nWhat it can do stays the same.\n".into() } else { page.0 }
}

/// What changes in all that it tells the model.
pub fn tools(old: &Active, new: &Active) -> String {
    let [before, after] = [old, new].map(by_name);
    let mut page = Page::default();
    let differing =
        |one: &BTreeMap<String, &ToolDescriptor>, other: &BTreeMap<String, &ToolDescriptor>, is_in_other| {
            let names = one.iter().filter(|(name, tool)| {
                other.contains_key(*name) == is_in_other && other.get(*name) != Some(*tool)
            });
            names.map(|(name, _)| name.clone()).collect::<Vec<_>>()
        };
    let groups = [
        ("+ new", differing(&after, &before, false)),
        ("- gone", differing(&before, &after, false)),
        ("~ changed", differing(&after, &before, true)),
    ];
    page.heading(
        "Changes to its tools:",
        groups.iter().filter(|(_, names)| !names.is_empty()),
        |page, (word, names)| {
            page.line(0, format_args!("{word}: {}", some_of(names)));
        },
    );
    let text = |capsule: &Active| {
        let mut page = Page::default();
        model_text::describe(&mut page, capsule);
        page.0
    };
    let lines = changed_lines(&text(old), &text(new));
    match lines.iter().map(|line| line.len().div_ceil(80)).sum() {
        0 if page.0.is_empty() => page.0.push_str("Its tools stay the same.\n"),
        ..=MAX_DIFF_LINES => {
            page.heading("Changes to what the model is told:", lines, |page, line| page.line(0, line))
        }
        _ => page.line(0, format_args!("{} lines change in what the model is told.", lines.len())),
    }
    page.0
}

/// The tools that agents see, under the names that they see.
fn by_name(capsule: &Active) -> BTreeMap<String, &ToolDescriptor> {
    let (approval, tools) = (capsule.approval(), capsule.descriptors().tools.iter());
    let prefix = approval.prefix.as_deref().unwrap_or_default();
    tools
        .filter(|tool| approval.contributes.tools.contains(&tool.name))
        .map(|tool| (format!("{prefix}{}", tool.name), tool))
        .collect()
}

/// Each line that goes or comes, after its sign. A heading says nothing by itself.
fn changed_lines(old: &str, new: &str) -> Vec<String> {
    let diff = TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_lines(old, new);
    let changes = diff
        .iter_all_changes()
        .filter(|change| change.tag() != ChangeTag::Equal)
        .map(|change| (change.tag(), change.value().trim_end()));
    let lines =
        changes.filter(|(_, line)| !line.is_empty() && (line.starts_with(' ') || !line.ends_with(':')));
    lines.map(|(sign, line)| format!("{sign} {}", line.trim_start().trim_start_matches("- "))).collect()
}
