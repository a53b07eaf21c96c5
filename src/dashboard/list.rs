//! The page that filters and lists messages.

use std::time::SystemTime;

use maud::{Html, html};

use super::action::Action;
use super::layout::{Page, clock, counted, destination, link, name, sentence, table, time, tone};
use super::params::{Params, View, WAITING, moment, unquoted};
use super::problem::Problem;
use crate::model::failure::Reason;
use crate::model::found::Found;
use crate::model::state::State;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::util::millis;

const PER_PAGE: usize = 50;

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let (filter, state) = (params.filter()?, params.state()?);
    // The page before this one is read backwards from this one's first message.
    let (goes_back, edge) = (params.precedes.is_some(), params.precedes.or(params.follows));
    let mut from_edge = filter.clone();
    from_edge.newest_first = (params.order == "oldest") == goes_back;
    let page =
        outbox.find(edge.into_iter().fold(from_edge, crate::Filter::beyond), PER_PAGE).await?;
    let (mut messages, has_more) = (page.messages, page.next.is_some());
    let has_unlisted = page.next.is_some_and(|next| next.handled_after.is_some());
    if goes_back {
        messages.retain(|found| found.sequence.is_some());
        messages.reverse();
    }
    let (has_previous, has_next) = match goes_back {
        true => (has_more && !has_unlisted, true),
        false => (edge.is_some(), has_more && !messages.last().is_some_and(|last| last.is_handled)),
    };
    let (total, has_uncounted) = match has_more || edge.is_some() {
        true => outbox.store.count_few(&filter).await?,
        false => (messages.len() as u64, false),
    };
    let beside = |found: Option<&Found>| found.and_then(|found| found.sequence).or(edge);
    let previous = Params { precedes: beside(messages.first()), ..params.plain() };
    let next = Params { follows: beside(messages.last()), ..params.plain() };
    let noun = if state == Some(State::Dead) { "dead letter" } else { "message" };
    let keeps_sent = !messages.is_empty() || outbox.settings().await?.keep_sent.is_some();
    // The other pages may have other states.
    let states: Vec<State> = match has_more || edge.is_some() {
        true => State::ALL.iter().copied().filter(|state| filter.takes(*state)).collect(),
        false => messages.iter().map(|found| found.state).collect(),
    };
    let content = html! {
        // One form, so that a button always acts on what the boxes show. After Back, a browser may keep what
        // was typed there, so the total says which filter the list has.
        form action="?" autocomplete="off" {
            (filter_fields(params, state)?)
            @if !messages.is_empty() { div.row {
                p.total role="status" {
                    strong { @if has_uncounted { "At least " } (counted(total.max(messages.len() as u64), noun)) }
                    @for (label, value) in conditions(params)? { span.quiet { " · " (label) " " (value) } }
                }
                @for action in Action::ON_LISTS.iter().filter(|action| states.iter().any(|state| action.takes(*state))) {
                    button name="action" value=(action.name()) { (action.verb()) "…" }
                }
            } }
        }
        @if messages.is_empty() {
            p.notice {
                "No " (noun) " matches."
                @if !keeps_sent && filter.takes(State::Sent) {
                    " A message that the broker has confirmed is deleted, unless you "
                    (link(&Params::of(View::Controls), html! { "keep sent messages" })) "."
                }
            }
        } @else { (messages_table(&messages)) }
        @if has_unlisted && !has_next { p.quiet { "More have been handled. " code { "lapin-outbox find --json" } " lists them all." } }
        nav.row aria-label="Pages" {
            @if has_previous {
                a.button href=(params.plain().link()) { "First page" }
                a.button rel="prev" href=(previous.link()) { "Previous page" }
            }
            @if has_next { a.button rel="next" href=(next.link()) { "Next page" } }
        }
    };
    Ok(Page::new(if state == Some(State::Dead) { "Dead letters" } else { "Messages" }, content))
}

pub(super) fn messages_table(messages: &[Found]) -> Html {
    let row = |found: &Found| {
        [
            html! {
                @match found.sequence {
                    Some(sequence) => (link(&Params::message(sequence), name(&found.id))),
                    None => (name(&found.id)),
                }
                @if let Some(reference) = &found.reference { br; span.quiet { (name(reference)) } }
            },
            html! { span.state.(tone(found.state)) { (found.state) } },
            whereabouts(found),
            html! { span.why { (found.why) } br; span.detail { (what_next(found)) } },
            html! { @if let Some(at) = found.died_at.or(found.sent_at).or(found.stored_at) { (time(at)) } },
        ]
    };
    table(
        ["Id", "State", "Destination", "Why, and what next", "Since (UTC)"],
        messages.iter().map(row),
    )
}

pub(super) fn whereabouts(found: &Found) -> Html {
    html! {
        @if let Some(to) = &found.destination { (destination(&to.exchange, Some(&to.routing_key))) " " }
        @if let Some(queue) = &found.queue { span.quiet { "in " } (name(queue)) }
    }
}

pub(super) fn what_next(found: &Found) -> Html {
    html! { @match found.next_at {
        Some(at) => { "At " (time(at)) " " (found.next) "." }
        None => (sentence(&found.next)),
    } }
}

/// The filter in words, apart from its state.
pub(super) fn conditions(params: &Params) -> Result<Vec<(&'static str, Html)>, Problem> {
    let names = [
        ("Id, reference or key", &params.q),
        ("Id", &params.id),
        ("Reference", &params.reference),
        ("Ordering key", &params.ordering_key),
        ("Number", &params.sequence),
        ("Exchange", &params.exchange),
        ("Routing key", &params.routing_key),
        ("Queue", &params.queue),
        ("Reason", &params.reason),
    ];
    let names: Vec<_> = names
        .into_iter()
        .filter_map(|(label, field)| Some((label, name(&unquoted(field)?))))
        .collect();
    let times = [
        ("Since", moment(&params.since)?),
        ("Until", moment(&params.until)?),
        ("Discarded at", params.discarded_at.map(millis::to_time)),
    ];
    let times =
        times.into_iter().filter_map(|(label, at)| Some((label, html! { (time(at?)) " UTC" })));
    Ok(names.into_iter().chain(times).collect())
}

fn filter_fields(params: &Params, state: Option<State>) -> Result<Html, Problem> {
    // These come from links, and have boxes only then.
    let exact = [
        ("Id", "id", &params.id),
        ("Reference", "reference", &params.reference),
        ("Ordering key", "ordering_key", &params.ordering_key),
        ("Number", "sequence", &params.sequence),
    ];
    let places = [
        ("Exchange", "exchange", &params.exchange, "any; \"\" is the default"),
        ("Routing key", "routing_key", &params.routing_key, "any"),
        ("Queue", "queue", &params.queue, "any"),
    ];
    let in_utc = |at: Option<SystemTime>| at.map(|at| clock(millis::since_epoch(at), "%FT%T%.f"));
    let times = [
        ("Since (UTC)", "since", in_utc(moment(&params.since)?)),
        ("Until (UTC)", "until", in_utc(moment(&params.until)?)),
    ];
    Ok(html! {
        div.panel.fields role="search" {
            (Params::of(View::Messages).hidden())
            label { "Id, reference or key" input name="q" value=(params.q) placeholder="any"; }
            @for (label, name, value) in exact.into_iter().filter(|(.., value)| !value.is_empty()) {
                label { (label) input name=(name) value=(value); }
            }
            label { "State" select name="state" {
                option value="" { "any" }
                option value=(WAITING) selected[params.state == WAITING] { "any that waits" }
                @for &choice in State::ALL { option selected[Some(choice) == state] { (choice) } }
            } }
            label { "Reason" select name="reason" {
                option value="" { "any" }
                @for reason in Reason::ALL { option selected[reason.as_str() == params.reason] { (reason) } }
            } }
            @for (label, name, value, hint) in places { label { (label) input name=(name) value=(value) placeholder=(hint); } }
            @for (label, name, value) in times { label { (label) input type="datetime-local" step="any" name=(name) value=[value]; } }
            label { "Order" select name="order" {
                option value="" { "newest first" }
                option value="oldest" selected[params.order == "oldest"] { "oldest first" }
            } }
            @if let Some(at) = params.discarded_at {
                label.check { input type="checkbox" name="discarded_at" value=(at) checked; "Discarded at " (time(millis::to_time(at))) }
            }
            button.primary { "Filter" }
        }
    })
}
