//! Reconnects with backoff, and declares the topology on each new connection.

use std::sync::Arc;
use std::time::Duration;

use super::Broker;
use super::connect::{Connected, back_off};
use super::declarer::Declarer;
use crate::topology::Topology;

/// A connection that lasted this long was not flapping, so the backoff starts again.
pub(super) const STEADY: Duration = Duration::from_secs(5);

/// A new connection, and the declarer that holds whatever could not be declared on it.
pub(super) type Dialed = (Arc<Connected>, Declarer);

/// Connects to each URL in turn, and waits longer after each attempt that does not help.
pub(super) struct Dialer {
    broker: Broker,
    topology: Arc<Topology>,
    next_url: usize,
    /// Attempts since the last [`reset`](Self::reset).
    attempts: usize,
}

impl Dialer {
    pub(super) fn new(broker: Broker, topology: Arc<Topology>) -> Self {
        Self { broker, topology, next_url: 0, attempts: 0 }
    }

    /// The last connection worked, so the next attempt need not wait.
    pub(super) fn reset(&mut self) {
        self.attempts = 0;
    }

    /// Makes the next attempt. The error is fit for logs and health.
    pub(super) fn dial(&mut self) -> impl Future<Output = Result<Dialed, String>> + use<> {
        let mut declarer = Declarer::new(self.broker.clone(), self.next_url, self.topology.clone());
        let failures = self.attempts;
        self.attempts += 1;
        self.next_url += 1;
        async move {
            back_off(failures).await;
            declarer.declare_remaining().await?;
            Ok((declarer.take_connection().await?, declarer))
        }
    }
}
