//! Remembers which of a worker's uses of the database are failing, for its health and its log.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::log::Throttle;
use crate::error::Error;

/// One use of the database. Each fails and recovers by itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Heartbeat,
    Settle,
    Insert,
    Callback,
    Reader,
    Poll,
    Housekeeping,
}

#[derive(Clone, Default)]
pub(crate) struct DatabaseErrors(Arc<(Mutex<BTreeMap<Use, String>>, Throttle)>);

impl DatabaseErrors {
    /// Notes how one use went.
    pub(crate) fn note(&self, which: Use, error: Option<&Error>) {
        let (failing, log) = &*self.0;
        let error = error.map(|error| log.database("use the database", error));
        let mut failing = failing.lock();
        match error {
            Some(error) => drop(failing.insert(which, error)),
            // The other uses may not be tried again for a long time. Those that still fail will say so.
            None if failing.remove(&which).is_some() && which == Use::Heartbeat => failing.clear(),
            None => {}
        }
    }

    /// Notes how one use went, and hands on its value.
    pub(crate) fn check<T>(&self, which: Use, outcome: Result<T, Error>) -> Option<T> {
        self.note(which, outcome.as_ref().err());
        outcome.ok()
    }

    /// The log that these errors go to, which the rest of the worker shares.
    pub(crate) fn log(&self) -> Throttle {
        self.0.1.clone()
    }

    /// Whether the last heartbeat failed.
    pub(crate) fn is_down(&self) -> bool {
        self.0.0.lock().contains_key(&Use::Heartbeat)
    }

    /// Why the database is failing, if it is.
    pub(crate) fn current(&self) -> Option<String> {
        self.0.0.lock().values().next().cloned()
    }
}
