//! Sends claimed messages to the broker. `engine` decides, with no I/O, and `driver` acts.

pub(crate) mod driver;
pub(crate) mod engine;
mod held;
pub(crate) mod hook;
mod isolation;
pub(crate) mod observer;

use std::sync::Arc;
use std::time::Duration;

use crate::broker::Broker;
use crate::model::policy::Rules;
use crate::store::job::Budget;
use crate::store::notify::Notifier;
use crate::store::{Database, Store};
use crate::topology::Topology;
use hook::Hook;

/// What a publisher's builder sets.
#[derive(Clone)]
pub(crate) struct RelayConfig {
    pub(crate) window: Budget,
    pub(crate) lease: Duration,
    pub(crate) confirm_timeout: Duration,
    pub(crate) rules: Rules,
    pub(crate) has_hook: bool,
}

/// What a relay's tasks share.
pub(crate) struct Context<DB: Database> {
    pub(crate) store: Arc<Store<DB>>,
    pub(crate) broker: Broker,
    pub(crate) topology: Arc<Topology>,
    pub(crate) config: Arc<RelayConfig>,
    pub(crate) hook: Option<Box<Hook<DB>>>,
    pub(crate) notifier: Arc<Notifier>,
}
