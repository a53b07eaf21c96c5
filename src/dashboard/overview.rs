//! The first page: what is stuck, and why.

use std::time::Duration;

use axum::http::StatusCode;
use maud::{Markup, html};

use super::Problem;
use super::census::{Census, Counter};
use super::layout::{Page, age, destination, letters, name, number, table, time, why};
use super::params::{Params, View};
use crate::model::stats::{FailureGroup, Stats};
use crate::outbox::Outbox;
use crate::store::Database;

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    counter: &Counter,
) -> Result<Page, Problem> {
    let counts = counter.read(outbox).await;
    let content = match counts.latest.as_deref().map(|count| (&count.census, count.began.elapsed()))
    {
        Some((Ok(census), ago)) => html! {
            @if counts.counting || ago > Duration::from_secs(1) {
                p.quiet { "Counted " (age(ago)) " ago." @if counts.counting { " Counting again…" } }
            }
            (content(census))
        },
        Some((Err(why), _)) if !counts.counting => {
            return Err(Problem(StatusCode::SERVICE_UNAVAILABLE, why.clone()));
        }
        _ => html! { p.notice role="status" { "Counting…" } },
    };
    Ok(Page { refresh: counts.counting, ..Page::new("Overview", content) })
}

fn content(Census { stats, stuck, dead, chart }: &Census) -> Markup {
    html! {
        (tiles(stats))
        @if !dead.is_empty() {
            h2 { "Dead letters" }
            (chart)
            (groups(dead, |group| html! {
                a href=(Params::group(group).link()) aria-label=(letters(group.count)) { (number(group.count)) }
            }))
            (rest(dead, stats.dead))
        }
        @if !stuck.retrying.is_empty() {
            h2 { "Retrying" }
            (groups(&stuck.retrying, |group| html! { (number(group.count)) }))
            (rest(&stuck.retrying, stats.retrying))
        }
        @if !stuck.parked.is_empty() {
            h2 { "Parked keys" }
            p.quiet { "Each waits behind a dead letter, until that is replayed or discarded." }
            (table(&["Waiting", "Ordering key", "Behind", "Why"], html! {
                @for parked in &stuck.parked { tr {
                    td.count { (number(parked.waiting)) }
                    td { (name(&parked.key)) }
                    td { a href=(Params::letter(View::Letter, parked.sequence).link()) { (name(&parked.id)) } }
                    td { (why(parked.reason, &parked.detail)) }
                } }
            }))
        }
    }
}

fn tiles(stats: &Stats) -> Markup {
    let is_old = stats.oldest_pending > Some(Duration::from_secs(60));
    let tiles = [
        ("Pending", number(stats.pending), ""),
        (
            "Oldest pending",
            stats.oldest_pending.map_or("–".into(), age),
            if is_old { "warn" } else { "" },
        ),
        ("Scheduled", number(stats.scheduled), ""),
        ("Retrying", number(stats.retrying), if stats.retrying > 0 { "warn" } else { "" }),
        ("Parked", number(stats.parked), if stats.parked > 0 { "bad" } else { "" }),
        ("Dead", number(stats.dead), if stats.dead > 0 { "bad" } else { "" }),
    ];
    let has_failures = stats.retrying + stats.parked > 0;
    html! {
        dl.tiles { @for (label, value, class) in tiles { div class=(class) { dt { (label) } dd { (value) } } } }
        @if is_old && !has_failures {
            p.notice.warn {
                "Messages are overdue, yet none has failed. Is a relay running, and can it reach the "
                "broker? Its health and its log say so."
            }
        } @else if !has_failures && stats.dead == 0 {
            p.notice.good { "Nothing is stuck." }
        }
    }
}

fn groups(groups: &[FailureGroup], count: impl Fn(&FailureGroup) -> Markup) -> Markup {
    table(
        &["Count", "Destination", "Why", "Newest failed"],
        html! {
            @for group in groups { tr {
                td.count { (count(group)) }
                td { (destination(&group.exchange, group.routing_key.as_deref())) }
                td { (why(group.reason, &group.detail)) }
                td { (time(group.failed_at)) }
            } }
        },
    )
}

fn rest(groups: &[FailureGroup], total: u64) -> Markup {
    let rest = total.saturating_sub(groups.iter().map(|group| group.count).sum());
    html! { @if rest > 0 { p.quiet { "And " (number(rest)) " more." } } }
}
