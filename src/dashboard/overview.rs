//! The first page: what is running, what is stuck, and why.

use std::sync::Arc;
use std::time::Duration;

use maud::{Html, html};

use super::Dashboard;
use super::action::Action;
use super::census::Census;
use super::chart::Charts;
use super::layout::{
    Page, action_button, age, capitalised, counted, destination, link, name, number, table, time,
    tone, why,
};
use super::params::{Params, View, WAITING, quoted};
use super::problem::Problem;
use super::workers::Workers;
use crate::error::Error;
use crate::model::failure::Reason;
use crate::model::letter::Discard;
use crate::model::state::State;
use crate::model::stats::{FailureGroup, ParkedKey};
use crate::store::Database;
use crate::util::millis;

/// A healthy relay sends within milliseconds, so a message that has waited this long is overdue.
const OVERDUE: Duration = Duration::from_secs(60);

pub(super) async fn page<DB: Database>(
    dashboard: &Arc<Dashboard<DB>>,
    params: &Params,
) -> Result<Page, Problem> {
    let outbox = &dashboard.outbox;
    let live = async {
        let workers = Workers::read(outbox).await?;
        Ok::<_, Error>((
            workers,
            Charts::read(&outbox.store, params.period.unwrap_or_default()).await?,
        ))
    };
    let (counts, live) = tokio::join!(dashboard.counts(), live);
    let (workers, charts) = live?;
    let latest = counts.latest.as_deref();
    let census = latest.and_then(|count| count.census.as_ref().ok());
    let content = html! {
        (workers.warnings())
        (dashboard.changes.notices())
        @match latest.map(|count| (&count.census, count.began.elapsed())) {
            Some((Ok(census), ago)) => {
                (tiles(census))
                @if counts.counting || ago > Duration::from_secs(1) {
                    p.quiet { "Counted " (age(ago)) " ago." @if counts.counting { " Counting again…" } }
                }
                @if !workers.have_warnings() { (verdict(census)) }
                (failures(census))
            }
            Some((Err(why), _)) if !counts.counting => p.notice.bad role="alert" { "The count failed: " (why) },
            _ => p.notice role="status" { "Counting…" },
        }
        h2 { "Relays and consumers" }
        (workers.table())
        (charts.render(census.map_or(&[], |census| &census.deaths), params))
        @if let Some(census) = census.filter(|census| !census.discards.is_empty()) {
            h2 { "Latest discards" }
            (table(["Letters", "When", ""], census.discards.iter().map(discard)))
        }
    };
    let moving = [State::Pending, State::Received, State::Retrying];
    let has_work = census.is_some_and(|census| moving.iter().any(|state| census.count(*state) > 0));
    let is_under_way =
        counts.counting || dashboard.changes.are_running() || has_work && workers.are_at_work();
    Ok(Page::new("Overview", content).refreshing_if(is_under_way))
}

fn tiles(census: &Census) -> Html {
    let always = [State::Pending, State::Scheduled, State::Retrying, State::Parked, State::Dead];
    let states = State::ALL.iter().map(|&state| (state, census.count(state)));
    let oldest = census.stats.oldest_pending.max(census.stats.oldest_received);
    html! {
        div.tiles {
            @for (state, count) in states.filter(|(state, count)| *count > 0 || always.contains(state)) {
                a class=(if count > 0 { tone(state) } else { "" }) href=(Params::in_state(state).link()) {
                    dl { dt { (capitalised(state.as_str())) } dd { (number(count)) } }
                }
            }
            a.warn[oldest > Some(OVERDUE)] href=(Params { state: WAITING.into(), order: "oldest".into(), ..Params::of(View::Messages) }.link()) {
                dl { dt { "Longest wait" } dd { (oldest.map_or("–".into(), age)) } }
            }
        }
    }
}

fn verdict(census: &Census) -> Html {
    let has_failures = census.count(State::Retrying) + census.count(State::Parked) > 0;
    html! {
        @if census.stats.oldest_pending > Some(OVERDUE) && !has_failures {
            p.notice.warn { "Messages are overdue, yet none has failed. See each relay's last error below." }
        } @else if !has_failures && census.count(State::Dead) == 0 {
            p.notice.good { "Nothing is stuck." }
        }
    }
}

fn failures(census: &Census) -> Html {
    let (parked, parked_keys) = (&census.stuck.parked, census.stats.parked_keys);
    html! {
        (groups("Dead letters", "dead letter", State::Dead, &census.dead, census.count(State::Dead)))
        (groups("Retrying", "message", State::Retrying, &census.stuck.retrying, census.count(State::Retrying)))
        @if !parked.is_empty() {
            h2 { "Parked keys" }
            p.quiet {
                "Each waits behind a dead letter, until that is replayed or discarded. "
                @if parked_keys > parked.len() as u64 {
                    "These are " (parked.len()) " of " (counted(parked_keys, "parked key")) ". "
                    (link(&Params::in_state(State::Parked), html! { "All that waits" }))
                }
            }
            (table(["Waiting", "Ordering key", "Behind", "Why"], parked.iter().map(parked_key)))
        }
    }
}

fn groups(title: &str, noun: &str, state: State, groups: &[FailureGroup], total: u64) -> Html {
    let row = |group: &FailureGroup| {
        let list = Params {
            // A waiting message has that reason only for want of another.
            reason: if (state, group.reason) == (State::Retrying, Reason::Other) {
                String::new()
            } else {
                group.reason.to_string()
            },
            exchange: quoted(&group.exchange),
            routing_key: group.routing_key.as_deref().map(quoted).unwrap_or_default(),
            ..Params::in_state(state)
        };
        [
            html! { a.count href=(list.link()) aria-label=(counted(group.count, noun)) { (number(group.count)) } },
            destination(&group.exchange, group.routing_key.as_deref()),
            why(group.reason, &group.detail),
            time(group.first_failed_at),
            time(group.failed_at),
        ]
    };
    let rest = total.saturating_sub(groups.iter().map(|group| group.count).sum());
    html! { @if !groups.is_empty() {
        h2 { (title) }
        (table(["Count", "Destination", "Why", "First failed", "Last failed"], groups.iter().map(row)))
        @if rest > 0 { p.quiet { "And " (link(&Params::in_state(state), html! { (number(rest)) " more" })) "." } }
    } }
}

fn parked_key(parked: &ParkedKey) -> [Html; 4] {
    let key = Params {
        ordering_key: quoted(&parked.key),
        order: "oldest".into(),
        ..Params::of(View::Messages)
    };
    [
        link(&key, html! { span.count { (number(parked.waiting)) } }),
        name(&parked.key),
        link(&Params::message(parked.sequence), name(&parked.id)),
        why(parked.reason, &parked.detail),
    ]
}

fn discard(discard: &Discard) -> [Html; 3] {
    let letters = Params {
        discarded_at: Some(millis::since_epoch(discard.at)),
        ..Params::of(View::Messages)
    };
    [
        link(&letters, html! { span.count { (number(discard.count)) } }),
        time(discard.at),
        action_button(&letters.doing(Action::Restore), "Undo"),
    ]
}
