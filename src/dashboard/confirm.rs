//! The page that says what an action covers, and asks before it is done.

use maud::{Html, html};

use super::action::Action;
use super::layout::{Page, counted};
use super::list::{conditions, messages_table};
use super::params::{Params, View};
use super::problem::{Problem, bad};
use super::{body, message};
use crate::model::filter::Filter;
use crate::model::settings::Pause;
use crate::model::state::State;
use crate::outbox::Outbox;
use crate::store::Database;

/// Enough to recognise what a filter has caught.
const EXAMPLES: usize = 5;

pub(super) async fn page<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let (action, now) = (params.action()?, outbox.store.now().await?);
    // What comes to match from here on is left out.
    let params = &Params { as_of: Some(now + 1), ..params.clone() };
    let covered = params.covered(now)?;
    let digest = params.digest(outbox, &covered).await?;
    let count = outbox.count(covered.clone()).await?;
    let back = match action.is_setting() {
        true => Params::of(View::Controls),
        false => Params { page: params.page.or(Some(View::Messages)), ..params.plain() },
    };
    if count == 0 && !action.is_setting() {
        let content = html! {
            p.notice { "There is no " (action.noun()) " to " (action.verb().to_lowercase()) " here. Someone else may have seen to it." }
            a.button href=(back.link()) { "Back" }
        };
        return Ok(Page::new("Nothing to do", content));
    }
    let examples = outbox.find(covered.clone(), EXAMPLES).await?.messages;
    let original = match action {
        Action::Correct => Some(message::content(outbox, params).await?.0),
        _ => None,
    };
    let not_text =
        || bad("This body cannot be edited here. Use `lapin-outbox dead replay --body-file`.");
    let text = original
        .as_ref()
        .map(|original| body::editable(original.body()).ok_or_else(not_text))
        .transpose()?;
    let question = question(params, count)?;
    let confirmed = Params {
        count: Some(count),
        as_of: params.as_of,
        digest,
        keep: params.keep.clone(),
        ..params.plain()
    }
    .doing(action);
    let field = |label: &str, name: &str, value: &str, hint: &str| {
        html! { label { (label) input name=(name) value=(value) placeholder=(hint); } }
    };
    let content = html! {
        dl.panel.facts {
            @match action {
                Action::Pause | Action::Resume => { dt { "Waiting there now" } dd { (counted(count, "message")) } }
                Action::KeepSent | Action::KeepDiscarded => { dt { "Deletes now" } dd { (counted(count, "message")) } }
                _ => (coverage(params, &covered)?),
            }
            dt { "What happens" } dd { (action.effect()) }
        }
        form method="post" action=(confirmed.link()) autocomplete="off" {
            @if let Some(text) = text {
                // A browser drops the first line's end.
                label { "Body" textarea name="body" rows="14" spellcheck="false" { "\n" (params.body.as_deref().unwrap_or(text)) } }
            }
            div.row {
                @if matches!(action, Action::Replay | Action::Correct | Action::Redirect) {
                    (field("To another exchange", "to_exchange", &params.to_exchange, "unchanged"))
                    (field("To another routing key", "to_routing_key", &params.to_routing_key, "unchanged"))
                } @else if action == Action::Resend {
                    (field("To one queue alone", "to_queue", &params.to_queue, "where they went before"))
                }
                button.primary.danger[matches!(action, Action::Discard | Action::Erase)] { (question) }
                a.button href=(back.link()) { "Cancel" }
            }
        }
        @if !examples.is_empty() {
            h2 { @if count > examples.len() as u64 { "The first " (examples.len()) } @else { "What it covers" } }
            (messages_table(&examples))
        }
    };
    Ok(Page::new(format!("{question}?"), content))
}

fn question(params: &Params, count: u64) -> Result<String, Problem> {
    let action = params.action()?;
    Ok(match action {
        Action::Resume if params.pause()? == Pause::All => "End every pause".to_owned(),
        Action::Pause | Action::Resume => format!("{} {}", action.verb(), params.pause()?),
        Action::KeepSent => match params.keep()?.map(humantime::format_duration) {
            Some(period) => format!("Keep sent messages for {period}"),
            None => "Stop keeping sent messages".to_owned(),
        },
        Action::KeepDiscarded => match params.keep()?.map(humantime::format_duration) {
            Some(period) => format!("Keep discarded letters for {period}"),
            None => "Keep discarded letters until they are purged".to_owned(),
        },
        _ => format!("{} {}", action.verb(), counted(count, action.noun())),
    })
}

fn coverage(params: &Params, covered: &Filter) -> Result<Html, Problem> {
    let all = conditions(params)?;
    let states: Vec<_> = State::ALL
        .iter()
        .filter(|state| covered.takes(**state))
        .map(|state| state.as_str())
        .collect();
    Ok(html! {
        dt { "State" } dd { @if states.len() == State::ALL.len() { "any" } @else { (states.join(", ")) } }
        @for (label, value) in &all { dt { (label) } dd { (value) } }
        @if all.is_empty() { dt { "Filter" } dd { strong { "None: this covers every one." } } }
    })
}
