//! Answers a browser at once, although some pages must read a whole table. The browser gets an interim page
//! that loads itself again, while the work goes on.

use std::collections::HashMap;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::Response;
use maud::html;
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::layout::Page;

/// Leaves a margin below 200 ms.
const PATIENCE: Duration = Duration::from_millis(150);
/// A page that nobody has come back for within this time is out of date.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// Beyond this many, pages that were finished but never fetched are dropped.
const MOST_KEPT: usize = 32;

/// The pages that are being made, by their queries, each with when it was finished.
#[derive(Default)]
pub(super) struct SlowPages(Mutex<HashMap<String, JoinHandle<(Response, Instant)>>>);

impl SlowPages {
    /// Waits for the work that an earlier request began for `query`, or else for `work`.
    pub(super) async fn if_ready_in_time(
        &self,
        query: &str,
        work: impl Future<Output = Response> + Send + 'static,
    ) -> Option<Response> {
        let begun = self.0.lock().remove(query);
        let mut task =
            begun.unwrap_or_else(|| tokio::spawn(async { (work.await, Instant::now()) }));
        if let Ok(done) = timeout(PATIENCE, &mut task).await {
            return done
                .ok()
                .filter(|(_, at)| at.elapsed() < FRESH_FOR)
                .map(|(response, _)| response);
        }
        let mut pages = self.0.lock();
        if pages.len() >= MOST_KEPT {
            pages.retain(|_, task| !task.is_finished());
        }
        pages.insert(query.to_owned(), task);
        None
    }

    pub(super) fn interim() -> Page {
        let content = html! { p.notice role="status" { "Waiting for the database…" } };
        Page { status: StatusCode::ACCEPTED, refresh: Some(0), ..Page::new("Looking", content) }
    }
}
