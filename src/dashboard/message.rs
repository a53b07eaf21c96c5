//! The page that shows one message whole, with its timeline.

use std::time::SystemTime;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::{Html, html};

use super::action::Action;
use super::body;
use super::layout::{
    Page, action_button, capitalised, destination, link, name, number, time, tone, why,
};
use super::list::{what_next, whereabouts};
use super::params::{Params, View, quoted};
use super::problem::{Problem, bad};
use super::workers::pause_params;
use crate::message::Message;
use crate::model::found::Found;
use crate::model::settings::Pause;
use crate::model::state::State;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::store::status::Whereabouts;

/// The message, its number, and the bytes of its properties if they are unreadable.
pub(super) async fn content<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<(Message, i64, Option<Vec<u8>>), Problem> {
    let sequence = params.sequence()?.ok_or_else(|| bad("The address names no message."))?;
    match outbox.store.content(sequence).await? {
        Some((message, unreadable)) => Ok((message, sequence, unreadable)),
        None => Err(gone(outbox, sequence).await),
    }
}

async fn gone<DB: Database>(outbox: &Outbox<DB>, sequence: i64) -> Problem {
    let why = match outbox.store.locate(&[sequence]).await.map(|mut found| found.remove(&sequence))
    {
        Ok(Some(Whereabouts::Withdrawn)) => "This message has been cancelled, purged or erased.",
        Ok(_) => {
            "There is no such message. If there was, the broker has confirmed it or a consumer has handled it; or it \
                  was removed more than a day ago."
        }
        Err(error) => return error.into(),
    };
    Problem::Refused(StatusCode::NOT_FOUND, why.into())
}

pub(super) async fn download<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Response, Problem> {
    let (message, sequence, _) = content(outbox, params).await?;
    let attachment = format!("attachment; filename=\"message-{sequence}.bin\"");
    Ok(([(header::CONTENT_DISPOSITION, attachment)], message.body).into_response())
}

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let (message, sequence, unreadable) = content(outbox, params).await?;
    let Some(found) = outbox.store.explained(&[sequence]).await?.pop() else {
        return Err(gone(outbox, sequence).await);
    };
    let this = Params::message(sequence);
    let mut properties = message.properties_json();
    let headers = properties.remove("headers").and_then(|headers| headers.as_object().cloned());
    let content = html! {
        (facts(&found))
        div.row { (actions(&found, &this, body::editable(message.body()).is_some())) }
        h2 { "Timeline " span.quiet { "(UTC)" } }
        (timeline(&found))
        h2 { "Body" }
        p.quiet {
            (number(message.body().len() as u64)) " bytes. "
            (link(&Params { page: Some(View::Body), ..this.clone() }, html! { "Download" }))
        }
        pre tabindex="0" { (body::readable(message.body())) }
        @for (heading, fields) in [("Headers", headers.unwrap_or_default()), ("Properties", properties)] {
            @if !fields.is_empty() && unreadable.is_none() {
                h2 { (heading) }
                dl.panel.facts { @for (key, value) in fields { dt { (name(&key)) } dd { code { (value) } } } }
            }
        }
        @if let Some(bytes) = &unreadable {
            h2 { "Unreadable properties" }
            pre tabindex="0" { (body::readable(bytes)) }
        }
    };
    let is_under_way = matches!(found.state, State::Pending | State::Received | State::Retrying);
    let title = match found.state {
        State::Dead => "Dead letter".to_owned(),
        State::Discarded => "Discarded letter".to_owned(),
        state => capitalised(&format!("{state} message")),
    };
    Ok(Page::new(title, content).refreshing_if(is_under_way))
}

fn facts(found: &Found) -> Html {
    let names = [
        ("Id", Some(&found.id)),
        ("Reference", found.reference.as_ref()),
        ("Ordering key", found.ordering_key.as_ref()),
    ];
    html! {
        dl.panel.facts {
            dt { "State" } dd { span.state.(tone(found.state)) { (found.state) } }
            dt { "Why" } dd.why { (found.why) }
            @if let Some(ahead) = &found.waits_behind {
                dt { "Waits behind" } dd { (link(&Params::message(ahead.sequence), name(&ahead.id))) }
            }
            dt { "What next" } dd { (what_next(found)) }
            dt { "Destination" } dd { (whereabouts(found)) }
            @for (label, value) in names {
                @if let Some(value) = value { dt { (label) } dd { (link(&Params::named(value), name(value))) } }
            }
        }
    }
}

fn actions(found: &Found, this: &Params, is_editable: bool) -> Html {
    let is_letter = matches!(found.state, State::Dead | State::Discarded);
    let is_outgoing = found.queue.is_none();
    let applies = |action: &&Action| match action {
        // For one letter, a replay can do that.
        Action::Redirect => action.takes(found.state) && is_outgoing && !is_letter,
        _ => action.takes(found.state),
    };
    let this = Params { state: found.state.to_string(), ..this.clone() };
    let is_stuck_key = is_outgoing && matches!(found.state, State::Dead | State::Parked);
    let whole_key =
        found.ordering_key.as_ref().zip(found.destination.as_ref()).filter(|_| is_stuck_key);
    let exchange = found.destination.as_ref().map(|to| Pause::Exchange(to.exchange.clone()));
    let flow = found
        .queue
        .clone()
        .map(Pause::Queue)
        .or(exchange)
        .filter(|_| State::WAITING.contains(&found.state));
    let flow_name = if is_outgoing { "exchange" } else { "queue" };
    html! {
        @for &action in Action::ON_LISTS.iter().filter(applies) {
            (action_button(&this.clone().doing(action), action.verb()))
            @if action == Action::Replay && is_editable { (action_button(&this.clone().doing(Action::Correct), "Correct the body")) }
        }
        @if let Some((key, to)) = whole_key {
            @let (exchange, routing_key) = (quoted(&to.exchange), quoted(&to.routing_key));
            @let same = Params { ordering_key: quoted(key), exchange, routing_key, ..Params::of(View::Messages) };
            (action_button(&same.doing(Action::Redirect), "Redirect the whole key"))
        }
        @if let Some(flow) = flow {
            @let action = if found.state == State::Paused { Action::Resume } else { Action::Pause };
            (action_button(&pause_params(&flow).doing(action), &format!("{} its {flow_name}", action.verb())))
        }
    }
}

fn timeline(found: &Found) -> Html {
    let event = |at: Option<SystemTime>, tone: &str, what: Html| {
        html! { @if let Some(at) = at { li class=(tone) { (time(at)) div { (what) } } } }
    };
    html! {
        ol.panel.timeline {
            (event(found.stored_at, "", html! { @if found.queue.is_some() { "Received" } @else { "Enqueued" } }))
            @for (index, failure) in found.history.iter().enumerate() {
                (event(Some(failure.at), "warn", html! {
                    @if index > 0 && failure.attempt == 1 { "After a replay or a redirect, attempt" } @else { "Attempt" }
                    " " (failure.attempt) " failed: "
                    (destination(&failure.destination.exchange, Some(&failure.destination.routing_key)))
                    br; (why(failure.reason, &failure.detail))
                }))
            }
            (event(found.sent_at, "good", html! { "Confirmed by the broker" }))
            (event(found.died_at, "bad", html! { "Became a dead letter" }))
            (event(found.discarded_at, "", html! { "Discarded" }))
            (event(found.next_at, "later", html! { (capitalised(&found.next)) }))
            (event(found.expires_at, "later", html! { "Its deadline" }))
        }
    }
}
