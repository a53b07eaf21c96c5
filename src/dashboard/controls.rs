//! The page of what all processes share: pauses and settings.

use std::time::Duration;

use maud::{Html, html};

use super::action::Action;
use super::layout::{Page, action_button, capitalised, name, table};
use super::params::Params;
use super::problem::Problem;
use super::workers::pause_params;
use crate::model::settings::Pause;
use crate::outbox::Outbox;
use crate::store::Database;

pub(super) async fn page<DB: Database>(outbox: &Outbox<DB>) -> Result<Page, Problem> {
    let settings = outbox.settings().await?;
    let paused = |what: &Pause| {
        [
            html! { span.why { (capitalised(&what.to_string())) } },
            action_button(&pause_params(what).doing(Action::Resume), "Resume"),
        ]
    };
    let content = html! {
        h2 { "Pauses" }
        @if settings.paused.is_empty() { p.quiet { "Nothing is paused." } }
        @else { (table(["Paused", ""], settings.paused.iter().map(paused))) }
        div.panel {
            (form(Action::Pause, "Stop sending to an exchange (\"\" is the default)", "exchange", ""))
            (form(Action::Pause, "Stop the consumers of a queue", "queue", ""))
            div.row { (action_button(&Params::default().doing(Action::Pause), "Pause everything")) }
        }
        h2 { "Retention" }
        div.panel {
            (form(Action::KeepSent, "Keep sent messages for (like 7d; off keeps none)", "keep", &period(settings.keep_sent)))
            (form(Action::KeepDiscarded, "Keep discarded letters for (like 30d; off keeps them all)", "keep", &period(settings.keep_discarded)))
        }
        h2 { "Other settings" }
        dl.panel.facts {
            dt { "Virtual host" } dd { @if let Some(host) = &settings.virtual_host { (name(host)) } @else { "none yet" } }
            dt { "Confirm hook" } dd { @if settings.confirm_hook { "required" } @else { "not required" } }
        }
        p.quiet { "These two go with a deployment, and are changed with " code { "lapin-outbox set" } "." }
    };
    Ok(Page::new("Controls", content))
}

fn period(period: Option<Duration>) -> String {
    period.map_or("off".to_owned(), |period| humantime::format_duration(period).to_string())
}

/// One box, which leads to the confirmation of `action`.
fn form(action: Action, label: &str, field: &str, value: &str) -> Html {
    html! {
        form.row action="?" autocomplete="off" {
            (Params::default().doing(action).hidden())
            label { (label) input name=(field) value=(value) required; }
            button { (action.verb()) "…" }
        }
    }
}
