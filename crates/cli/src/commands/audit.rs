//! `capsule audit`.

pub mod summary;

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use capsule_host::Host;
use capsule_host::audit::{self, Area, Outcome, Reader, Record};
use capsule_host::policy::Escaped;
use capsule_host::policy::token_detection::redact_urls;
use jiff::{Span, SpanRelativeTo, Timestamp};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use crate::arguments::{Format, Listing};
use crate::terminal;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Query {
    /// Only this capsule's records
    #[arg(long, value_name = "NAME")]
    capsule: Option<String>,
    /// Only this principal's records
    #[arg(long, value_name = "PRINCIPAL")]
    by: Option<String>,
    /// Only records of one area, such as admission, policy, call or fs
    #[arg(long, value_parser = named::<Area>)]
    area: Option<Area>,
    /// Only allowed, denied, failed or changed
    #[arg(long, value_parser = named::<Outcome>)]
    outcome: Option<Outcome>,
    /// The same as --outcome denied
    #[arg(long, conflicts_with = "outcome")]
    denied: bool,
    /// Only records since a time, a date or `today`, or for a span (10m, 2h, 3d)
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only the newest N that match
    #[arg(short = 'n', long, value_name = "N")]
    last: Option<usize>,
    /// Go on printing records as they are written
    #[arg(short, long)]
    follow: bool,
    /// Sum the records up by capsule, host and folder
    #[arg(long, conflicts_with_all = ["last", "follow", "verify"])]
    summary: bool,
    /// Check every hash chain instead of printing
    #[arg(long, conflicts_with_all = ["capsule", "by", "area", "outcome", "denied", "since", "last", "follow"])]
    verify: bool,
    #[command(flatten)]
    listing: Listing,
}

impl Query {
    fn outcome(&self) -> Option<Outcome> {
        self.outcome.or(self.denied.then_some(Outcome::Denied))
    }

    fn wants(&self, record: &Record<'_>) -> bool {
        self.capsule.as_ref().is_none_or(|capsule| *capsule == record.capsule)
            && self.by.as_ref().is_none_or(|principal| *principal == record.principal)
            && self.area.is_none_or(|area| area == record.area)
            && self.outcome().is_none_or(|outcome| outcome == record.outcome)
            && self.since.is_none_or(|since| since <= record.time)
    }
}

pub fn run(host: &Host, query: &Query) -> Result<()> {
    let directories = host.state().folders();
    let folder = &directories.audit();
    let unreadable = || format!("cannot read the audit log in {}", folder.display());
    let format = query.listing.format;
    if query.verify {
        return report(&audit::verify(folder).with_context(unreadable)?, format);
    }
    if query.summary {
        let summary =
            summary::Summary::read(directories, query.since.unwrap_or(Timestamp::UNIX_EPOCH), |record| {
                query.wants(record)
            })
            .with_context(unreadable)?;
        return Ok(match format {
            Format::Json => terminal::print_json(&mut io::stdout(), &serde_json::to_string_pretty(&summary)?),
            Format::Text => terminal::print_result(&summary.whole()),
        }?);
    }
    let mut out = BufWriter::new(io::stdout().lock());
    let mut reader =
        query.outcome().map_or_else(|| Reader::new(folder), |outcome| Reader::near(folder, outcome));
    if let Some(since) = query.since.filter(|_| query.last.is_none()) {
        reader = reader.since(since);
    }
    if let Some(count) = query.last {
        for record in reader.last(count, |record| query.wants(record)).with_context(unreadable)? {
            print(&mut out, &redact_record(record), format)?;
        }
    }
    while query.follow || query.last.is_none() {
        match reader.read().with_context(unreadable)? {
            Some(record) if query.wants(&record) => print(&mut out, &redact_record(record), format)?,
            Some(_) => {}
            None if query.follow => {
                out.flush()?;
                std::thread::sleep(FOLLOW_INTERVAL);
            }
            None => break,
        }
    }
    Ok(out.flush()?)
}

/// Earlier releases logged a source whose URL has a token, and the path of each request to it. The policy may no longer
/// have that source.
fn redact_record(mut record: Record<'_>) -> Record<'_> {
    if record.area != Area::Fs {
        (record.target, record.detail) =
            (redact_urls(&record.target).into(), redact_urls(&record.detail).into());
    }
    record
}

fn print(out: &mut impl Write, record: &Record<'_>, format: Format) -> io::Result<()> {
    if format == Format::Json {
        return terminal::print_json(out, &serde_json::to_string(record)?);
    }
    let Record { time, outcome, capsule, principal, area, operation, target, detail, .. } = record;
    let capsule = if capsule.is_empty() { "-" } else { capsule };
    let call = record.call.map_or_else(|| "-".into(), |call| format!("{:.6}#{call}", record.writer));
    let (outcome, before_detail) = (outcome.to_string(), if detail.is_empty() { "" } else { "  " });
    let line = format_args!(
        "{time:.3}  {outcome:7}  {capsule}  {principal}  {call}  {area}.{operation}  \"{target}\"{before_detail}{detail}"
    );
    writeln!(out, "{}", Escaped(line))
}

fn report(found: &audit::Verification, format: Format) -> Result<()> {
    let mut out = io::stdout().lock();
    if format == Format::Json {
        terminal::print_json(&mut out, &serde_json::to_string_pretty(found)?)?;
    } else if found.problems.is_empty() {
        writeln!(out, "{} records verified; {} interrupted writes", found.records, found.interrupted)?;
    } else {
        found.problems.iter().try_for_each(|problem| writeln!(out, "{}", Escaped(problem)))?;
    }
    ensure!(found.problems.is_empty(), "the audit log is damaged or has been altered");
    Ok(())
}

pub fn named<T: DeserializeOwned>(name: &str) -> Result<T, value::Error> {
    T::deserialize(name.into_deserializer())
}

/// A time, a span that ends now, or the start of a day in this machine's time zone.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    let now = jiff::ZonedDateTime::now();
    let ago = |span: Span| {
        now.timestamp().checked_sub(span.abs().to_duration(SpanRelativeTo::days_are_24_hours())?)
    };
    let local = |time: jiff::civil::DateTime| {
        time.to_zoned_datetime(now.time_zone().clone()).map(|time| time.timestamp())
    };
    let moment = match text {
        "today" => local(now.date().into()),
        "yesterday" => now.date().yesterday().and_then(|day| local(day.into())),
        _ => text.parse().or_else(|_| text.parse().and_then(local)).or_else(|_| text.parse().and_then(ago)),
    };
    moment.map_err(|_| "expected today, a date such as 2027-01-02, a time such as 2027-01-02T09:00, or a span such as 10m".into())
}
