//! A background task that ends, by a deadline, when it is asked to or its handle is dropped.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::error::Error;
use crate::message::LONGEST_DELAY;

/// How long a task whose handle is dropped has to finish.
const DROP_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) fn after(wait: Duration) -> Instant {
    Instant::now() + wait.min(LONGEST_DELAY)
}

/// The deadline that the task has been given, if any. Later calls can only bring it forward.
pub(crate) type Stop = watch::Receiver<Option<Instant>>;

pub(crate) struct Handle<T> {
    stop: watch::Sender<Option<Instant>>,
    report: watch::Receiver<Option<T>>,
}

impl<T: Copy + Send + Sync + 'static> Handle<T> {
    pub(crate) fn spawn<F>(span: Span, task: impl FnOnce(Stop) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let ((stop, asked), (done, report)) = (watch::channel(None), watch::channel(None));
        let task = task(asked);
        tokio::spawn(async move { done.send_replace(Some(task.await)) }.instrument(span));
        Self { stop, report }
    }

    /// Fails if the task ended without a report.
    pub(crate) async fn stop(&self, deadline: Instant) -> Result<T, Error> {
        self.ask(deadline);
        let report = self.report.clone().wait_for(Option::is_some).await.map(|report| *report);
        report.ok().flatten().ok_or(Error::ShutDown)
    }
}

impl<T> Handle<T> {
    fn ask(&self, deadline: Instant) {
        self.stop.send_modify(|set| *set = Some(set.map_or(deadline, |set| set.min(deadline))));
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.stop.borrow().is_none() {
            self.ask(after(DROP_DEADLINE));
        }
    }
}
