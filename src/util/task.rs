//! A background task that ends, by a deadline, when it is asked to or its handle is dropped.

use std::pin::Pin;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep};
use tracing::{Instrument, Span};

use crate::error::Error;
use crate::message::LONGEST_DELAY;

/// How long a task whose handle is dropped has to finish.
pub(crate) const DROP_DEADLINE: Duration = Duration::from_secs(5);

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

/// The output of the next of `tasks` to end. It waits for ever if there are none, and passes a
/// task's panic on. Dropping this future loses no output.
pub(crate) async fn joined<T: 'static>(tasks: &mut JoinSet<T>) -> T {
    match tasks.join_next().await {
        Some(Ok(output)) => output,
        Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // A task is cancelled only when its runtime is ending.
        Some(Err(_)) | None => std::future::pending().await,
    }
}

/// A timer that a busy loop can set on every turn.
pub(crate) struct Alarm(Pin<Box<Sleep>>);

impl Alarm {
    pub(crate) fn new() -> Self {
        Self(Box::pin(tokio::time::sleep(Duration::ZERO)))
    }

    /// Waits until `moment`, or less: moving a timer later costs more than waking once for nothing.
    pub(crate) async fn by(&mut self, moment: Instant) {
        if self.0.is_elapsed() || moment < self.0.deadline() {
            self.0.as_mut().reset(moment);
        }
        self.0.as_mut().await;
    }
}

/// When a shutdown stops waiting for the work in hand, and when for the database too.
#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    pub(crate) work: Instant,
    pub(crate) database: Instant,
}

impl Deadlines {
    /// The deadlines that `stop` has been given, if any.
    pub(crate) fn of(stop: &mut Stop) -> Option<Self> {
        /// Enough for one settle on a slow day.
        const FOR_SETTLING: Duration = Duration::from_secs(2);
        let database = (*stop.borrow_and_update())?;
        let left = database.saturating_duration_since(Instant::now());
        Some(Self { work: database - (left / 3).min(FOR_SETTLING), database })
    }
}
