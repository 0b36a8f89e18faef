//! Merging exported entries into the text of an existing `capsules.toml`.

use anyhow::{Context, Result, ensure};
use capsule_host::merge_toml_table;
use similar::{Algorithm, DiffTag, capture_diff_slices};
use toml_edit::visit_mut::{self, VisitMut};
use toml_edit::{DocumentMut, Formatted, Table, Value};

use super::file;
use crate::clients::file::endings_of;

/// Returns `existing` with the entries of the document `exported` added or updated. Other entries, comments and line
/// endings are unchanged.
pub fn merge_entries(existing: &str, exported: &str) -> Result<String> {
    let mut source: DocumentMut = exported.parse()?;
    PrepareForInsertion.visit_document_mut(&mut source);
    let (mut expected, merged) = if is_blank(existing) {
        let separator = if existing.is_empty() || existing.ends_with('\n') { "" } else { "\n" };
        (Default::default(), format!("{existing}{separator}{source}"))
    } else {
        (file::parse_entries(existing)?, merge_document(existing.parse()?, &source)?)
    };
    let merged = restore_line_endings(existing, &merged);
    expected.extend(file::parse_entries(exported)?);
    ensure!(
        file::parse_entries(&merged).is_ok_and(|actual| actual == expected),
        "its layout cannot be edited safely; write each capsule as a [capsules.NAME] table"
    );
    Ok(merged)
}

/// Returns whether `text` has only comments and white space.
pub fn is_blank(text: &str) -> bool {
    text.parse::<DocumentMut>().is_ok_and(|document| document.is_empty())
}

fn merge_document(mut document: DocumentMut, source: &DocumentMut) -> Result<String> {
    let capsules = document.entry("capsules").or_insert_with(|| {
        let mut table = Table::new();
        table.set_implicit(true);
        table.into()
    });
    let capsules = capsules.as_table_like_mut().context("`capsules` is not a table")?;
    for (name, entry) in source["capsules"].as_table().into_iter().flatten() {
        match capsules.get_mut(name).and_then(|old| old.as_table_like_mut()).zip(entry.as_table_like()) {
            Some((old, new)) => merge_toml_table(old, new),
            None => _ = capsules.insert(name, entry.clone()),
        }
    }
    Ok(document.to_string())
}

/// Gives each unchanged line of `new` the ending that it has in `old`, and other lines that of `old`'s first line.
/// `toml_edit` writes line feeds only.
fn restore_line_endings(old: &str, new: &str) -> String {
    let terminated_lines: Vec<_> = old.split_inclusive('\n').collect();
    let (old_lines, new_lines): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
    let (newline, mut text) = (endings_of(old, "\n"), String::new());
    for operation in capture_diff_slices(Algorithm::Myers, &old_lines, &new_lines) {
        let lines = match operation.tag() {
            DiffTag::Equal => &terminated_lines[operation.old_range()],
            _ => &new_lines[operation.new_range()],
        };
        for line in lines {
            text.extend([*line, if line.ends_with('\n') { "" } else { newline.as_str() }]);
        }
    }
    text
}

/// Makes a document's items independent of their position and of the destination's line endings.
struct PrepareForInsertion;

impl VisitMut for PrepareForInsertion {
    fn visit_table_mut(&mut self, table: &mut Table) {
        table.set_position(None);
        visit_mut::visit_table_mut(self, table);
    }

    fn visit_string_mut(&mut self, string: &mut Formatted<String>) {
        // A JSON string is a single-line TOML string.
        if string.value().contains('\n')
            && let Ok(Value::String(escaped)) = serde_json::json!(string.value()).to_string().parse()
        {
            *string = escaped;
        }
    }
}
