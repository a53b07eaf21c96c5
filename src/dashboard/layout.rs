//! What every page shares. All text goes through maud, which escapes it.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use maud::{DOCTYPE, Html, html};

use super::params::{Params, View, quoted};
use crate::model::failure::Reason;
use crate::model::state::State;
use crate::util::millis;

/// How often a page loads itself again while something is under way, in seconds.
const REFRESH: u8 = 3;

pub(super) struct Page {
    pub(super) title: String,
    pub(super) content: Html,
    pub(super) status: StatusCode,
    /// After how many seconds it loads itself again.
    pub(super) refresh: Option<u8>,
}

impl Page {
    pub(super) fn new(title: impl Into<String>, content: Html) -> Self {
        Self { title: title.into(), content, status: StatusCode::OK, refresh: None }
    }

    pub(super) fn refreshing_if(self, is_under_way: bool) -> Self {
        Self { refresh: is_under_way.then_some(REFRESH), ..self }
    }

    pub(super) fn with_alert(self, status: StatusCode, why: &str) -> Self {
        Self {
            status,
            content: html! { p.notice.bad role="alert" { (why) } (self.content) },
            ..self
        }
    }

    pub(super) fn respond(self, outbox: &str, params: &Params) -> Response {
        let is_still = params.still == Some(true);
        let refresh = self.refresh.filter(|_| !is_still);
        let with_still = |still| Params { still, ..params.clone() }.link();
        let markup = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if let Some(seconds) = refresh { meta http-equiv="refresh" content=(seconds); }
                    link rel="icon" href="data:,";
                    title { (self.title) " · " (outbox) }
                    style { (Html::from_already_escaped_const(include_str!("style.css"))) }
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    header { nav {
                        strong { "lapin-outbox " span.quiet { "/ " (outbox) } }
                        a href="?" { "Overview" }
                        a href=(Params::of(View::Messages).link()) { "Messages" }
                        a href=(Params::of(View::Letters).link()) { "Dead letters" }
                        a href=(Params::of(View::Controls).link()) { "Controls" }
                        form.search role="search" action="?" autocomplete="off" {
                            (Params::of(View::Messages).hidden())
                            input type="search" name="q" aria-label="Search" autofocus[is_still]
                                placeholder="Id, reference or ordering key";
                            // A refresh would wipe what is being typed, so a click on the box first stops that.
                            @if refresh.is_some() { a.cover href=(with_still(Some(true))) tabindex="-1" aria-hidden="true" {} }
                            button { "Find" }
                        }
                    } }
                    main #main {
                        div.title {
                            h1 { (self.title) }
                            @if self.status == StatusCode::OK && self.refresh.is_some() {
                                @if is_still { a href=(with_still(None)) { "Keep refreshing" } }
                                @else { a href=(with_still(Some(true))) { "Stop refreshing" } }
                            }
                        }
                        (self.content)
                    }
                }
            }
        };
        (self.status, axum::response::Html(markup.into_string())).into_response()
    }
}

/// `1,234,567`.
pub(super) fn number(count: u64) -> String {
    if count < 1000 {
        count.to_string()
    } else {
        format!("{},{:03}", number(count / 1000), count % 1000)
    }
}

/// `1 message`, `1,234 messages`.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// `text` with a capital letter and a full stop.
pub(super) fn sentence(text: &str) -> String {
    capitalised(text) + "."
}

pub(super) fn capitalised(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().into_iter().flat_map(char::to_uppercase).chain(chars).collect()
}

/// In its largest unit.
pub(super) fn age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// In UTC, by a `strftime` pattern.
pub(super) fn clock(millis: i64, pattern: &str) -> String {
    jiff::Timestamp::from_millisecond(millis).unwrap_or_default().strftime(pattern).to_string()
}

pub(super) fn time(time: SystemTime) -> Html {
    html! { time { (clock(millis::since_epoch(time), "%F %T")) } }
}

pub(super) fn name(name: &str) -> Html {
    html! { code { (quoted(name)) } }
}

/// `None` stands for many routing keys.
pub(super) fn destination(exchange: &str, routing_key: Option<&str>) -> Html {
    html! {
        @if exchange.is_empty() { span.quiet { "default exchange" } } @else { (name(exchange)) }
        span.quiet { " → " }
        @if let Some(key) = routing_key { (name(key)) } @else { span.quiet { "many routing keys" } }
    }
}

pub(super) fn why(reason: Reason, detail: &str) -> Html {
    html! { span.reason { (reason) } " " span.detail { (detail) } }
}

/// The class that colours a state.
pub(super) fn tone(state: State) -> &'static str {
    match state {
        State::Parked | State::Dead => "bad",
        State::Retrying | State::Paused => "warn",
        State::Sent => "good",
        _ => "",
    }
}

pub(super) fn link(to: &Params, text: Html) -> Html {
    html! { a href=(to.link()) { (text) } }
}

/// Leads to the confirmation of the action in `params`.
pub(super) fn action_button(params: &Params, label: &str) -> Html {
    html! { a.button href=(params.link()) { (label) "…" } }
}

/// On a narrow screen each row becomes a card, whose cells show their headings.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Html; N]>,
) -> Html {
    html! {
        div.scroll { table {
            thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
            tbody { @for row in rows { tr {
                @for (heading, cell) in headings.iter().zip(row) { td data-heading=(heading) { div { (cell) } } }
            } } }
        } }
    }
}
