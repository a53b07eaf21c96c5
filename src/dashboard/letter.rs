//! The page that shows one dead letter whole.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use maud::html;

use super::layout::{Page, destination, name, number, table, time, why};
use super::params::{Params, View, bad};
use super::{Problem, action, body};
use crate::model::letter::DeadLetter;
use crate::outbox::Outbox;
use crate::store::Database;

async fn find<DB: Database>(outbox: &Outbox<DB>, params: &Params) -> Result<DeadLetter, Problem> {
    let sequence = params.letter.ok_or_else(|| bad("The address names no letter."))?;
    let gone = "There is no such dead letter. It may have been replayed or purged.";
    outbox.store.letter(sequence).await?.ok_or(Problem(StatusCode::NOT_FOUND, gone.into()))
}

pub(super) async fn download<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Response, Problem> {
    let letter = find(outbox, params).await?;
    let attachment = format!("attachment; filename=\"letter-{}.bin\"", letter.sequence);
    Ok(([(header::CONTENT_DISPOSITION, attachment)], letter.message.body).into_response())
}

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let letter = find(outbox, params).await?;
    let (message, this) = (&letter.message, Params::letter(View::Body, letter.sequence));
    let mut properties = message.properties_json();
    let headers = properties.remove("headers").and_then(|headers| headers.as_object().cloned());
    let content = html! {
        dl.panel.facts {
            dt { "Id" } dd { (name(message.id())) }
            dt { "Destination" } dd { (destination(message.exchange(), Some(message.routing_key()))) }
            dt { "Why" } dd { (why(letter.reason, &letter.detail)) }
            @if let Some(reference) = message.reference() { dt { "Reference" } dd { (name(reference)) } }
            @if let Some(key) = message.ordering_key() { dt { "Ordering key" } dd { (name(key)) } }
            dt { "Enqueued" } dd { (time(letter.enqueued_at)) " UTC" }
            dt { "Died" } dd { (time(letter.died_at)) " UTC, on attempt " (letter.attempts) }
            @if let Some(at) = letter.discarded_at { dt { "Discarded" } dd { (time(at)) " UTC" } }
        }
        (action::form(&Params { discarded: letter.discarded_at.map(|_| true), ..this.clone() }, "this letter"))
        h2 { "Body" }
        p.quiet { (number(message.body().len() as u64)) " bytes. " a href=(this.link()) { "Download" } }
        pre tabindex="0" { (body::readable(message.body())) }
        @for (heading, fields) in [("Headers", headers.unwrap_or_default()), ("Properties", properties)] {
            @if !fields.is_empty() && letter.unreadable_properties.is_none() {
                h2 { (heading) }
                dl.panel.facts { @for (key, value) in fields { dt { (name(&key)) } dd { code { (value) } } } }
            }
        }
        @if let Some(bytes) = &letter.unreadable_properties {
            h2 { "Unreadable properties" }
            pre tabindex="0" { (body::readable(bytes)) }
        }
        h2 { "Failures" }
        (table(&["Attempt", "When", "Destination", "Why"], html! {
            @for failure in &letter.history { tr {
                td.count { (failure.attempt) }
                td { (time(failure.at)) }
                td { (destination(&failure.destination.exchange, Some(&failure.destination.routing_key))) }
                td { (why(failure.reason, &failure.detail)) }
            } }
        }))
    };
    Ok(Page::new("Dead letter", content))
}
