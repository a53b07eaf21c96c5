//! What every page shares. All text goes through maud, which escapes it.

use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Problem;
use super::params::{Params, View, quoted};
use crate::model::failure::Reason;
use crate::util::millis;

pub(super) struct Page {
    pub(super) title: String,
    pub(super) content: Markup,
    pub(super) status: StatusCode,
    /// Whether it waits for something, and so loads itself again.
    pub(super) refresh: bool,
}

impl Page {
    pub(super) fn new(title: impl Into<String>, content: Markup) -> Self {
        Self { title: title.into(), content, status: StatusCode::OK, refresh: false }
    }

    pub(super) fn respond(self, outbox: &str) -> Response {
        let markup = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    @if self.refresh { meta http-equiv="refresh" content="1"; }
                    link rel="icon" href="data:,";
                    title { (self.title) " · " (outbox) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    a.skip href="#main" { "Skip to the content" }
                    header { nav {
                        strong { "lapin-outbox " span.quiet { "/ " (outbox) } }
                        a href="?" { "Overview" }
                        a href=(Params::of(View::Letters).link()) { "Dead letters" }
                    } }
                    main #main { h1 { (self.title) } (self.content) }
                }
            }
        };
        (self.status, Html(markup.into_string())).into_response()
    }
}

impl From<Problem> for Page {
    fn from(Problem(status, why): Problem) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self { status, ..Self::new(title, html! { p.notice.bad role="alert" { (why) } }) }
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

pub(super) fn letters(count: u64) -> String {
    format!("{} dead letter{}", number(count), if count == 1 { "" } else { "s" })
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

pub(super) fn time(time: SystemTime) -> Markup {
    html! { time { (clock(millis::since_epoch(time), "%F %T")) } }
}

pub(super) fn name(name: &str) -> Markup {
    html! { code { (quoted(name)) } }
}

/// `None` stands for many routing keys.
pub(super) fn destination(exchange: &str, routing_key: Option<&str>) -> Markup {
    html! {
        @if exchange.is_empty() { span.quiet { "default exchange" } } @else { (name(exchange)) }
        span.quiet { " → " }
        @if let Some(key) = routing_key { (name(key)) } @else { span.quiet { "many routing keys" } }
    }
}

pub(super) fn why(reason: Reason, detail: &str) -> Markup {
    html! { span.reason { (reason) } " " span.detail { (detail) } }
}

pub(super) fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll { table {
            thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
            tbody { (rows) }
        } }
    }
}
