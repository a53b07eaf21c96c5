//! Carries out what was confirmed, and shows how that is going or how it went.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use maud::{Html, html};
use parking_lot::Mutex;
use tracing::{error, info};

use super::Dashboard;
use super::action::{Action, Done, Order};
use super::layout::{Page, action_button, counted, link, number, time};
use super::params::{Params, View};
use super::problem::{Problem, bad};
use crate::store::Database;
use crate::util::text;

/// A change that takes longer goes on in the background, and its page follows it.
const PATIENCE: Duration = Duration::from_secs(1);
/// The same form within this time is not a second decision.
const DOUBLE_CLICK: Duration = Duration::from_secs(5);
/// How many changes that have ended are remembered, and how long the first page shows one that failed.
const REMEMBERED: usize = 50;
const FAILURE_SHOWN_FOR: Duration = Duration::from_hours(1);

struct Change {
    id: u64,
    /// The address that asked for it, with what was typed.
    request: String,
    action: Action,
    confirmed: u64,
    began_at: SystemTime,
    so_far: AtomicU64,
    outcome: OnceLock<Result<Done, String>>,
}

impl Change {
    /// Whether `later` is the same form sent again, as by a double click. A resend would send everything twice.
    fn is_repeated_by(&self, later: &Self) -> bool {
        let is_recent = self.began_at.elapsed().unwrap_or_default() < DOUBLE_CLICK;
        let stands = match self.outcome.get() {
            None => true,
            Some(outcome) => outcome.is_ok() && (is_recent || self.action == Action::Resend),
        };
        stands && self.request == later.request && !self.action.is_setting()
    }

    /// Once it has succeeded, the address holds the whole result, so that any replica can show it.
    fn address(&self) -> Params {
        let address =
            Params { count: Some(self.confirmed), ..Params::of(View::Change) }.doing(self.action);
        match self.outcome.get() {
            Some(Ok(done)) => {
                Params { done: Some(done.count), discarded_at: done.discarded_at, ..address }
            }
            _ => Params { change: Some(self.id), ..address },
        }
    }

    /// `None` once it has succeeded.
    fn notice(&self) -> Option<Html> {
        let what = match self.action.is_setting() {
            true => self.action.verb().to_owned(),
            false => {
                format!("{} {}", self.action.verb(), counted(self.confirmed, self.action.noun()))
            }
        };
        let what = html! { "“" (link(&self.address(), html! { (what) })) "”, begun at " (time(self.began_at)) ", " };
        let so_far = number(self.so_far.load(Relaxed));
        match self.outcome.get() {
            None => Some(
                html! { p.notice role="status" { (what) "is under way: " (so_far) " so far." } },
            ),
            Some(Err(why)) => Some(
                html! { p.notice.bad role="alert" { (what) "failed after " (so_far) ": " (why) } },
            ),
            Some(Ok(_)) => None,
        }
    }
}

/// This process's changes, newest first.
#[derive(Default)]
pub(super) struct Changes(Mutex<VecDeque<Arc<Change>>>);

impl Changes {
    /// Fails, with the earlier change, if this one only repeats that.
    fn add(&self, change: Arc<Change>) -> Result<(), Arc<Change>> {
        let mut changes = self.0.lock();
        if let Some(earlier) = changes.iter().find(|earlier| earlier.is_repeated_by(&change)) {
            return Err(earlier.clone());
        }
        changes.push_front(change);
        if changes.len() > REMEMBERED {
            changes.pop_back_if(|oldest| oldest.outcome.get().is_some());
        }
        Ok(())
    }

    pub(super) fn are_running(&self) -> bool {
        self.0.lock().iter().any(|change| change.outcome.get().is_none())
    }

    /// For the first page: what is under way, and what has failed lately.
    pub(super) fn notices(&self) -> Html {
        let is_news = |change: &&Arc<Change>| {
            change.outcome.get().is_none()
                || change.began_at.elapsed().unwrap_or_default() < FAILURE_SHOWN_FOR
        };
        let notices: Vec<_> =
            self.0.lock().iter().filter(is_news).filter_map(|change| change.notice()).collect();
        html! { @for notice in notices { (notice) } }
    }

    pub(super) fn page(&self, params: &Params) -> Result<Page, Problem> {
        let Some(id) = params.change else { return result_page(params) };
        let unknown = "This process has no record of that change. Another replica of the dashboard may have it, or \
                       this one has restarted. The overview shows what is left.";
        let change = self.0.lock().iter().find(|change| change.id == id).cloned();
        let change = change.ok_or(Problem::Refused(StatusCode::NOT_FOUND, unknown.into()))?;
        let is_running = change.outcome.get().is_none();
        let Some(notice) = change.notice() else { return result_page(&change.address()) };
        let content = html! {
            (notice)
            @if !is_running { p { "Each message is either untouched or fully dealt with." } }
            a.button href="?" { "Back to the overview" }
        };
        Ok(Page::new(if is_running { "Under way" } else { "Failed" }, content)
            .refreshing_if(is_running))
    }
}

fn result_page(params: &Params) -> Result<Page, Problem> {
    let (action, done) =
        (params.action()?, params.done.ok_or_else(|| bad("The address names no change."))?);
    let missed = params.count.unwrap_or(0).saturating_sub(done);
    let undo = Params { discarded_at: params.discarded_at, ..Params::of(View::Messages) }
        .doing(Action::Restore);
    let content = html! {
        @if action.is_setting() {
            @if done > 0 { p.notice.good role="status" { (action.past()) "." } }
            @else { p.notice.warn role="status" { "Nothing changed: that was so already, or someone else has just done it." } }
        } @else {
            @if done > 0 { p.notice.good role="status" { (action.past()) " " (counted(done, action.noun())) "." } }
            @if missed > 0 || done == 0 { p.notice.warn role="status" {
                (counted(missed, action.noun())) " that you confirmed no longer matched: someone else, or a relay or "
                "consumer, got there first."
            } }
        }
        div.row {
            a.button href="?" autofocus { "Back to the overview" }
            @if done > 0 && params.discarded_at.is_some() { (action_button(&undo, "Undo")) }
        }
    };
    Ok(Page::new(if done > 0 { "Done" } else { "Nothing was done" }, content))
}

impl<DB: Database> Dashboard<DB> {
    /// Returns the address of the page that says how it went.
    pub(super) async fn begin_change(self: &Arc<Self>, params: &Params) -> Result<Params, Problem> {
        let confirmed = params.count.ok_or_else(|| bad("The count has not been confirmed."))?;
        let check = || {
            let (outbox, params) = (self.outbox.clone(), params.clone());
            async move {
                let order = Order::check(&outbox, &params).await?;
                // More messages may have begun to retry, and retrying those too does no harm.
                let is_counted = !order.action.is_setting() && order.action != Action::Retry;
                if is_counted && outbox.count(order.filter.clone()).await? > confirmed {
                    let why = "More match than were confirmed, so nothing was done. This is the new count.";
                    return Err(Problem::Refused(StatusCode::CONFLICT, why.into()));
                }
                if params.digest(&outbox, &order.filter).await? != params.digest {
                    let why = "Other messages match than were confirmed, so nothing was done. If they keep changing, \
                               pause them first, or choose them by something other than their state.";
                    return Err(Problem::Refused(StatusCode::CONFLICT, why.into()));
                }
                Ok(order)
            }
        };
        let order = self.reaching_database(check).await?;
        let (id, action, began_at) = (fastrand::u64(..), order.action, SystemTime::now());
        let change = Arc::new(Change {
            id,
            request: params.link(),
            action,
            confirmed,
            began_at,
            so_far: 0.into(),
            outcome: OnceLock::new(),
        });
        if let Err(earlier) = self.changes.add(change.clone()) {
            return Ok(earlier.address());
        }
        let (dashboard, running, watched) = (self.clone(), change.clone(), change.clone());
        let outbox =
            self.outbox.clone().with_progress(move |done| watched.so_far.store(done, Relaxed));
        // A task of its own, so that it does not end half done when the browser gives up.
        let work = tokio::spawn(async move {
            let outcome = order.carry_out(outbox).await.map_err(text::clean);
            match &outcome {
                Ok(done) => info!(
                    action = action.name(),
                    count = done.count,
                    "a change was made from the dashboard"
                ),
                Err(error) => error!(
                    action = action.name(),
                    error, "a change from the dashboard stopped short"
                ),
            }
            dashboard.counter.changed();
            let _ = running.outcome.set(outcome);
        });
        let _ = tokio::time::timeout(PATIENCE, work).await;
        Ok(change.address())
    }
}
