//! Configures and starts a publisher.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::Pool;

use crate::broker::Broker;
use crate::error::{BoxError, ConfigError, Error};
use crate::message::{Destination, Message};
use crate::model::policy::{FailureHandler, RetryPolicy};
use crate::model::settings::Setting;
use crate::outbox::Outbox;
use crate::publisher::ReliablePublisher;
use crate::relay::hook::Hook;
use crate::relay::{Context, RelayConfig};
use crate::store::Database;
use crate::store::job::Budget;
use crate::topology::Topology;
use crate::tuning::HOOK_DEADLINE;

/// The settings of a [`ReliablePublisher`]. The defaults are safe and fast.
#[must_use]
pub struct PublisherBuilder<DB: Database> {
    outbox: Outbox<DB>,
    broker: Broker,
    topology: Topology,
    config: RelayConfig,
    pool: Option<Pool<DB>>,
    hook: Option<Box<Hook<DB>>>,
}

impl<DB: Database> PublisherBuilder<DB> {
    pub(crate) fn new(outbox: Outbox<DB>, broker: Broker) -> Self {
        let config = RelayConfig {
            window: Budget { rows: 4096, bytes: 32 << 20 },
            lease: Duration::from_secs(10),
            confirm_timeout: Duration::from_secs(20),
            rules: Default::default(),
            has_hook: false,
        };
        Self { outbox, broker, topology: Topology::new(), config, pool: None, hook: None }
    }

    /// What to declare on every connect, before anything is sent. By default, nothing.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.topology = topology;
        self
    }

    /// The policy for messages that no more specific one covers.
    pub fn retry_policy(mut self, policy: RetryPolicy) -> Self {
        self.config.rules.fallback = policy;
        self
    }

    /// The policy for one exchange.
    pub fn retry_policy_for_exchange(mut self, exchange: &str, policy: RetryPolicy) -> Self {
        self.config.rules.by_exchange.insert(exchange.to_owned(), policy);
        self
    }

    /// The policy for exactly one routing key on one exchange.
    pub fn retry_policy_for_destination(
        mut self,
        exchange: &str,
        routing_key: &str,
        policy: RetryPolicy,
    ) -> Self {
        self.config.rules.by_destination.insert(Destination::new(exchange, routing_key), policy);
        self
    }

    /// Has the last word on each failed attempt.
    ///
    /// ```
    /// # use lapin_outbox::*;
    /// # fn example<DB: Database>(builder: PublisherBuilder<DB>) -> PublisherBuilder<DB> {
    /// builder.failure_handler(|failure: &Failure, message: &Message, default| {
    ///     match (failure.reason, message.routing_key()) {
    ///         (Reason::Unroutable, "order.created") => {
    ///             Decision::Reroute("orders".into(), "order.placed".into())
    ///         }
    ///         _ => default,
    ///     }
    /// })
    /// # }
    /// ```
    pub fn failure_handler(mut self, handler: impl FailureHandler) -> Self {
        self.config.rules.handler = Some(Arc::new(handler));
        self
    }

    /// Calls `hook` with each batch of confirmed messages, inside the transaction that deletes
    /// them, so that its writes commit exactly when they are settled.
    ///
    /// If it fails, panics or takes over 5 s, its writes are rolled back and it is called again,
    /// with smaller batches and then with backoff. The messages are not sent again. It must not
    /// begin or end transactions.
    ///
    /// Starting a publisher with a hook turns the outbox's setting `confirm-hook` on. Relays without
    /// a hook then leave what they have sent to one that has it.
    ///
    /// ```
    /// # #[cfg(feature = "postgres")] {
    /// # use lapin_outbox::{PublisherBuilder, sqlx};
    /// # fn example(builder: PublisherBuilder<sqlx::Postgres>) -> PublisherBuilder<sqlx::Postgres> {
    /// builder.on_confirmed(|tx, messages| {
    ///     Box::pin(async move {
    ///         let ids: Vec<&str> = messages.iter().map(|message| message.id()).collect();
    ///         let sql = "UPDATE orders SET notified = true WHERE event_id = ANY($1)";
    ///         sqlx::query(sql).bind(ids).execute(tx).await?;
    ///         Ok(())
    ///     })
    /// })
    /// # } }
    /// ```
    pub fn on_confirmed<F>(mut self, hook: F) -> Self
    where
        F: for<'a> Fn(
                &'a mut DB::Connection,
                &'a [&'a Message],
            ) -> BoxFuture<'a, Result<(), BoxError>>
            + Send
            + Sync
            + 'static,
    {
        self.hook = Some(Box::new(hook));
        self
    }

    /// Gives the relay, and `publish`, a pool of their own to the same database, so that they and
    /// the application never wait for each other's connections. Four are plenty. On SQLite this
    /// separates only reads: all writes still share one connection.
    pub fn relay_pool(mut self, pool: Pool<DB>) -> Self {
        self.pool = Some(pool);
        self
    }

    /// The most messages, and bytes, that the relay holds between claiming and settling: 4,096 and
    /// 32 MiB by default. It bounds memory, and how many messages one fault can duplicate.
    pub fn window(mut self, messages: usize, bytes: usize) -> Self {
        self.config.window = Budget { rows: messages, bytes };
        self
    }

    /// How long the relay may go without a heartbeat, and so how long a dead relay's messages wait
    /// for another. Consumers built on this publisher use it too. 10 s by default; from 100 ms to an hour.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.config.lease = lease;
        self
    }

    /// How long to wait for a confirm on a live connection before sending again. 20 s by default;
    /// from 100 ms to an hour.
    pub fn confirm_timeout(mut self, timeout: Duration) -> Self {
        self.config.confirm_timeout = timeout;
        self
    }

    /// Checks the settings and the schema, and starts the relay on the current tokio runtime. The
    /// broker need not be up. It fails if the outbox serves another virtual host than the URL's.
    ///
    /// Cancelling it starts nothing.
    pub async fn start(self) -> Result<ReliablePublisher<DB>, Error> {
        let Self { outbox, broker, topology, mut config, pool, hook } = self;
        topology.check()?;
        let Budget { rows, bytes } = config.window;
        let fits = (1..=1_000_000).contains(&rows) && (1..=usize::MAX / 4).contains(&bytes);
        ConfigError::unless(fits, "window", "1 to 1,000,000 messages, and at least 1 byte")?;
        let sensible = Duration::from_millis(100)..=Duration::from_hours(1);
        for (name, value) in [("lease", config.lease), ("confirm_timeout", config.confirm_timeout)]
        {
            ConfigError::unless(sensible.contains(&value), name, "from 100 ms to 1 hour")?;
        }
        config.rules.check()?;
        outbox.store.check_schema().await?;
        let store = pool
            .map_or_else(|| outbox.store.clone(), |pool| Arc::new(outbox.store.with_pool(pool)));
        let settings = store.settings().await?;
        settings.check_virtual_host(broker.virtual_host())?;
        config.has_hook = hook.is_some();
        if config.has_hook && !settings.confirm_hook {
            store.set(&Setting::ConfirmHook(true)).await?;
        }
        if config.has_hook && store.callbacks_block_heartbeats() {
            config.lease += HOOK_DEADLINE;
        }
        // Before the first claim, which could send misnumbered rows out of order. If this fails, the
        // relay tries again and reports why.
        let _ = store.repair_sequence(&[]).await;
        let (config, topology, notifier) =
            (Arc::new(config), Arc::new(topology), outbox.notifier.clone());
        let context = Context { store, broker, topology, config, hook, notifier };
        Ok(ReliablePublisher::spawn(outbox, context))
    }
}

impl<DB: Database> fmt::Debug for PublisherBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("PublisherBuilder");
        debug.field("outbox", &self.outbox).field("broker", &self.broker).finish_non_exhaustive()
    }
}
