//! Replays and discards: the form, the count to confirm, and the change itself.

use std::time::Duration;

use axum::http::StatusCode;
use maud::{Markup, html};
use tracing::{error, info};

use super::layout::{Page, letters, name};
use super::params::{Action, Params, View, bad, unquoted};
use super::{Dashboard, Problem};
use crate::error::Error;
use crate::message::Destination;
use crate::outbox::Outbox;
use crate::store::Database;
use crate::util::text;

/// A change that takes longer goes on in the background.
const PATIENCE: Duration = Duration::from_secs(5);

/// Leads to [`confirm`], for the letters that `params` selects.
pub(super) fn form(params: &Params, these: &str) -> Markup {
    html! {
        form.panel.row action="?" {
            (params.on(View::Confirm).hidden())
            label { "To another exchange" input name="to_exchange" placeholder="unchanged"; }
            label { "To another routing key" input name="to_routing_key" placeholder="unchanged"; }
            button.primary name="action" value="replay" { "Replay " (these) "…" }
            @if params.discarded != Some(true) {
                button name="action" value="discard" { "Discard " (these) "…" }
            }
        }
    }
}

impl Params {
    /// The action, and the exchange and routing key that replace the letters' own.
    fn order(&self) -> Result<(Action, Option<String>, Option<String>), Problem> {
        let action = self.action.ok_or_else(|| bad("The address names no action."))?;
        let [exchange, key] = [&self.to_exchange, &self.to_routing_key]
            .map(|field| unquoted(field).filter(|_| action == Action::Replay));
        Destination::check_replay(exchange.as_deref(), key.as_deref())?;
        Ok((action, exchange, key))
    }
}

pub(super) async fn confirm<DB: Database>(
    outbox: &Outbox<DB>,
    params: &Params,
) -> Result<Page, Problem> {
    let (action, exchange, key) = params.order()?;
    // Letters that die, or are discarded, from here on are left out.
    let [_, now] = outbox.store.first_death().await?;
    let params = &Params { before: None, ..params.on(View::Confirm) };
    let count = outbox.dead_letters().count(params.filter()?).await?;
    if count == 0 {
        return Ok(Page::new("Nothing to do", html! { p.notice { "No dead letter matches." } }));
    }
    let confirmed = Params { count: Some(count), before: Some(now + 1), ..params.clone() };
    let back = if params.letter.is_some() { View::Letter } else { View::Letters };
    let back = Params {
        action: None,
        to_exchange: String::new(),
        to_routing_key: String::new(),
        ..params.on(back)
    };
    let conditions = [
        ("Reason", &params.reason),
        ("Exchange", &params.exchange),
        ("Routing key", &params.routing_key),
        ("Id", &params.id),
        ("Died since", &params.since),
        ("Died before", &params.until),
    ];
    let verb = if action == Action::Replay { "Replay" } else { "Discard" };
    let content = html! {
        dl.panel.facts {
            @if let Some(sequence) = params.letter { dt { "Letter" } dd { "number " (sequence) } }
            @if params.discarded == Some(true) { dt { "State" } dd { "discarded" } }
            @for (label, field) in conditions {
                @if let Some(value) = unquoted(field) { dt { (label) } dd { (name(&value)) } }
            }
            @for (label, to) in [("New exchange", exchange), ("New routing key", key)] {
                @if let Some(to) = to { dt { (label) } dd { (name(&to)) } }
            }
            dt { "What happens" }
            dd { @match action {
                Action::Replay => "They go back into the outbox with their attempts reset, and a relay sends them.",
                Action::Discard => "They are kept, but no longer count as dead. Messages that wait behind them go on without them.",
            } }
        }
        form.row method="post" action=(confirmed.link()) {
            button.primary.danger[action == Action::Discard] { (verb) " " (letters(count)) }
            a.button href=(back.link()) { "Cancel" }
        }
    };
    Ok(Page::new(format!("{verb} {}?", letters(count)), content))
}

pub(super) async fn carry_out<DB: Database>(
    dashboard: &Dashboard<DB>,
    params: Params,
) -> Result<Page, Problem> {
    let (action, exchange, key) = params.order()?;
    let confirmed = params.count.ok_or_else(|| bad("The count has not been confirmed."))?;
    let (filter, dead) = (params.filter()?, dashboard.outbox.dead_letters());
    if dead.count(filter.clone()).await? > confirmed {
        let why =
            "More letters match than were confirmed, so nothing was done. Go back and reload.";
        return Err(Problem(StatusCode::CONFLICT, why.into()));
    }
    let (counter, past) = (
        dashboard.counter.clone(),
        if action == Action::Replay { "Replayed" } else { "Discarded" },
    );
    // A task of its own, so that it does not end half done when the browser gives up.
    let work = tokio::spawn(async move {
        let outcome = match action {
            Action::Replay => dead.replay_to(filter, exchange.as_deref(), key.as_deref()).await,
            Action::Discard => dead.discard(filter).await,
        };
        counter.changed();
        match &outcome {
            Ok(count) => info!(count, "{} dead letters from the dashboard", past.to_lowercase()),
            Err(error) => {
                error!(error = text::clean(error), "a change from the dashboard stopped short")
            }
        }
        outcome
    });
    let (title, said) = match tokio::time::timeout(PATIENCE, work).await {
        Ok(done) => ("Done", format!("{past} {}.", letters(done.map_err(|_| Error::ShutDown)??))),
        Err(_) => (
            "Under way",
            format!(
                "Working through {}. The overview shows how many are left.",
                letters(confirmed)
            ),
        ),
    };
    let content = html! { p.notice.good role="status" { (said) } a.button href="?" autofocus { "Back to the overview" } };
    Ok(Page::new(title, content))
}
