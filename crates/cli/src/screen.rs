//! A capsule in plain words: one screen for approving it, and its whole text for looking closer.

mod approval;
mod exposed_secrets;
mod model_text;
mod page;
mod reach;
mod update;
mod words;

use capsule_host::policy::Escaped;
use capsule_host::{Active, Proposal, Tool};
use similar::TextDiff;

use self::approval::Sections;
use self::page::Page;
pub use self::reach::{audience, joined};
pub use self::words::{is_unusual, plain_words};
use crate::tokens;

/// How much of a list of names is shown on an approval.
const MAX_LIST_BYTES: usize = 200;

/// What `proposal` is and what it can do. Of an upgrade, that is only what changes.
pub fn grants(proposal: &Proposal) -> String {
    let (capsule, mut page) = (proposal.capsule(), Page::default());
    if let Some(previous) = proposal.previous() {
        let [old, new] =
            [previous, capsule].map(|capsule| Escaped::brief(&capsule.manifest().version).to_string());
        let [before, after] = [previous, capsule].map(|capsule| capsule.approval().pins.artifact);
        let code = if before == after { "the same code" } else { "NEW CODE" };
        let version = if old == new { new } else { format!("{old} → {new}") };
        let title = format!("{} {version}", capsule.manifest().name);
        page.line(0, format_args!("{}, with {code}", title.trim_end()));
        exposed_secrets::describe(&mut page, proposal);
        return page.0 + &update::grants(previous, capsule);
    }
    title(&mut page, capsule);
    let description = capsule.manifest().description.lines().next().unwrap_or_default();
    page.quote(2, &format!("{description:.140}"));
    // After the guest's own text, so that none of it scrolls this away from the question.
    let Sections { launch, authority, .. } = Sections::new(capsule);
    page.0.extend([launch, authority]);
    exposed_secrets::describe(&mut page, proposal);
    if let Some(old) = proposal.replaces() {
        page.line(
            0,
            format_args!("It replaces a version that no longer activates, which was granted {}.", old.grants),
        );
    }
    page.0
}

/// What `proposal` offers agents, in a few lines. Of an upgrade, that is only what changes.
pub fn offers(proposal: &Proposal) -> String {
    let (capsule, mut page) = (proposal.capsule(), Page::default());
    if let Some(previous) = proposal.previous() {
        return update::tools(previous, capsule);
    }
    let (harmful, harmless): (Vec<_>, Vec<_>) = capsule.tools().partition(may_do_harm);
    let count = harmful.len() + harmless.len();
    let hidden = Some(capsule.descriptors().tools.len() - count)
        .filter(|hidden| *hidden > 0)
        .map(|hidden| format!(", and {hidden} that agents do not see"));
    page.0 += &format!(
        "\nIt has {count} tool{}{}{}\n",
        if count == 1 { "" } else { "s" },
        hidden.unwrap_or_default(),
        if count == 0 { '.' } else { ':' }
    );
    let claim = if capsule.effects().read_only { "can change nothing" } else { "claimed to be read-only" };
    for (tools, what) in
        [(harmful, "can do harm"), (harmless, claim)].into_iter().filter(|(tools, _)| !tools.is_empty())
    {
        let names: Vec<_> = tools.iter().map(|tool| tool.name().to_string()).collect();
        page.line(2, format_args!("- {} {what}: {}", names.len(), some_of(&names)));
    }
    let added: usize =
        capsule.prompt_sections().iter().map(|section| section.text.split_whitespace().count()).sum();
    if added > 0 {
        page.line(
            2,
            format_args!("! It adds {added} word{} to the system prompt.", if added == 1 { "" } else { "s" }),
        );
    }
    if capsule.tools().any(|tool| tool.descriptor() != tool.published()) {
        page.line(2, "! Its descriptions hold invisible characters, which are removed.");
    }
    page.0
}

/// Only a tool's grants prove it harmless. Otherwise this is the server's own word.
fn may_do_harm(tool: &Tool) -> bool {
    let hints = tool.descriptor().extra.get("annotations");
    !tool.capsule().effects().read_only && hints.is_none_or(|hints| hints["readOnlyHint"] != true)
}

/// As many of `names` as fit in a few lines, and the number of the rest.
pub fn some_of(names: &[String]) -> String {
    let totals = names.iter().scan(0, |bytes, name| {
        *bytes += name.len() + 2;
        Some(*bytes)
    });
    let (shown, rest) = names.split_at(totals.take_while(|bytes| *bytes <= MAX_LIST_BYTES).count());
    joined(shown) + &if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) }
}

/// All of `proposal`, and on an upgrade a diff of all that its pins cover.
pub fn details(proposal: &Proposal) -> String {
    let new = summary(proposal.capsule());
    let Some(previous) = proposal.previous().filter(|_| proposal.is_described()) else { return new };
    let diff = TextDiff::from_lines(whole(previous), whole(proposal.capsule()));
    format!("{new}\nChanges since the approved version:\n{}", diff.unified_diff().context_radius(2))
}

/// What a capsule is, all that it tells the model, and what it may do.
pub fn summary(capsule: &Active) -> String {
    let (Sections { launch, authority, pins, unused }, mut page) = (Sections::new(capsule), Page::default());
    title(&mut page, capsule);
    page.quote(2, &capsule.manifest().description);
    page.0.extend([launch, pins]);
    capsule
        .descriptors()
        .server
        .iter()
        .for_each(|server| page.line(2, format_args!("time zone {}", server.time_zone)));
    model_text::describe(&mut page, capsule);
    page.heading("Grants:", capsule.authority().held().iter(), |page, capability| page.line(2, capability));
    page.0.extend([unused, authority]);
    page.0
}

/// Everything about a capsule that its pins cover, in lines that can be compared.
pub fn whole(capsule: &Active) -> String {
    summary(capsule) + &model_text::schemas(capsule)
}

/// `rows` in columns. Each cell must be escaped already.
pub fn table<const N: usize>(titles: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default()
    });
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}

fn title(page: &mut Page, capsule: &Active) {
    let manifest = capsule.manifest();
    page.line(0, format!("{} {}", manifest.name, Escaped::brief(&manifest.version)).trim_end());
}

/// A server's arguments. Those that the operator typed may hold a password, and an author's must be seen whole.
pub fn arguments(capsule: &Active) -> Vec<String> {
    let args = &capsule.manifest().args;
    if capsule.approval().generated { tokens::masked_arguments(args) } else { args.clone() }
}
