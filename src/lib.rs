//! Reliable publishing to RabbitMQ, through an outbox in your own Postgres or SQLite database.
//!
//! **Every message that you commit reaches a queue at least once, or a dead-letter table with the
//! reason. One that you roll back is never sent.** With a [`Consumer`] at the other end, it takes
//! effect once, and in its ordering key's order.
//!
//! ```no_run
//! # #[cfg(feature = "postgres")]
//! # async fn example(pool: lapin_outbox::sqlx::PgPool) -> Result<(), lapin_outbox::BoxError> {
//! use lapin_outbox::{Broker, Exchange, Message, Outbox, Queue, ReliablePublisher, Topology, sqlx};
//!
//! let outbox = Outbox::new(pool);
//! outbox.migrate().await?;
//! let topology = Topology::new()
//!     .exchange(Exchange::topic("orders"))
//!     .queue(Queue::new("billing").bind("orders", "order.*"));
//! let publisher = ReliablePublisher::builder(outbox.clone(), Broker::url("amqp://localhost")?)
//!     .topology(topology)
//!     .start() // relays in the background; the broker need not be up
//!     .await?;
//!
//! let mut tx = outbox.begin().await?;
//! sqlx::query("INSERT INTO orders (id) VALUES (42)").execute(&mut *tx).await?;
//! outbox.enqueue(&mut tx, Message::json("orders", "order.placed", &42)?).await?;
//! tx.commit().await?; // sent if and only if this commits
//!
//! publisher.shutdown(std::time::Duration::from_secs(10)).await?; // once, at exit
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | store a [`Message`] in your transaction | [`Outbox::enqueue`] |
//! | do that with another driver, or in plain SQL | [`SqlOutbox`], and the view `outbox_enqueue` |
//! | store one by itself, and get a [`Receipt`] | [`ReliablePublisher::publish`] |
//! | keep order, delay, or drop duplicates | [`Message::with_ordering_key`], [`Message::with_delay`], [`Message::with_idempotency_key`] |
//! | cancel by a business reference, or set a deadline | [`Message::with_reference`], [`Message::with_expires_in`] |
//! | decide what follows a failure | [`RetryPolicy`], [`FailureHandler`] |
//! | ask where a message is, or what is running | [`Outbox::find`], [`Outbox::relays`] |
//! | steer a running outbox | [`Outbox::pause`], [`Outbox::retry`], [`Outbox::redirect`], [`Outbox::resend`], [`Outbox::erase`] |
//! | see and replay what was given up on | [`DeadLetters`] |
//! | declare queues, with their safety nets | [`Topology`], [`Archiver`] |
//! | handle each message once, in its key's order | [`Consumer`], [`ConsumerBuilder::start_batch`] |
//! | see or change what all processes share | [`Outbox::settings`], [`Outbox::set`] |
//!
//! # Limits
//!
//! - A fault can deliver a message twice, with the same id. A [`Consumer`] drops the duplicate.
//! - A confirm is as durable as the queue: use quorum queues for what must survive a power cut.
//! - Messages have an order only if they share an ordering key.
//! - A [`Consumer`] acks a message once it has stored it, so its database must be durable.
//! - One outbox serves one virtual host, and refuses any other.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `postgres`, `sqlite`, `rustls` | The databases, and TLS. On by default |
//! | `metrics`, `opentelemetry` | Metrics through the `metrics` facade; trace context in headers |
//! | `dashboard` | The module `dashboard`: web pages on which to follow messages and steer the outbox |
//! | `testing` | The module `testing`: assertions and a fake broker, for your own tests |
//! | `cli` | The `lapin-outbox` command, and the module `definitions`, which reads RabbitMQ's exports |
//!
//! It needs Rust 1.100 and tokio, and re-exports [`lapin`] 4 and [`sqlx`] 0.9. In the crate's source,
//! the manual is in `docs`, and `examples/order_service.rs` is a whole axum service.

#![cfg_attr(docsrs, feature(doc_cfg))]
// With no database, it builds but can store nothing.
#![cfg_attr(not(any(feature = "postgres", feature = "sqlite")), allow(unused))]

#[cfg(all(doctest, feature = "cli", feature = "testing"))]
mod manual {
    macro_rules! pages {
        ($($name:ident $path:literal)*) => { $(#[doc = include_str!($path)] mod $name {})* };
    }
    pages! {
        readme "../README.md"
        any_program "../docs/any-program.md"
        consuming "../docs/consuming.md"
        from_lapin "../docs/from-lapin.md"
        operations "../docs/operations.md"
        testing "../docs/testing.md"
    }
}

mod broker;
mod claims;
mod consumer;
#[cfg(feature = "dashboard")]
pub mod dashboard;
mod dead_letters;
mod error;
mod message;
mod model;
mod operations;
mod outbox;
mod publisher;
mod relay;
#[cfg(test)]
mod simulation;
mod sql_outbox;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod topology;
mod tuning;
mod util;

pub use {lapin, sqlx};

pub use broker::Broker;
pub use consumer::{Archiver, AsyncHandler, Consumer, ConsumerBuilder, async_handler};
pub use dead_letters::DeadLetters;
pub use error::{BoxError, ConfigError, Error, HandlerError, InvalidMessage, PublishError};
pub use message::{Destination, HeaderValue, Message};
pub use model::delivery::Delivery;
pub use model::event::{Event, Events, MessageInfo};
pub use model::failure::{Failure, Reason};
pub use model::filter::Filter;
pub use model::found::{Ahead, Found, FoundPage};
pub use model::health::{BrokerState, ConsumerHealth, Health, HeldBack};
pub use model::letter::{DeadLetter, DeadLetterPage, Discard};
pub use model::outcome::{Cancellation, ConsumerShutdownReport, Enqueued, Outcome, ShutdownReport};
pub use model::policy::{Decision, FailureHandler, RetryPolicy};
pub use model::settings::{Pause, Setting, Settings};
pub use model::state::State;
pub use model::stats::{FailureGroup, ParkedKey, Stats, Stuck};
pub use model::worker::{LastError, Totals, Worker};
pub use outbox::Outbox;
pub use publisher::{PublisherBuilder, Receipt, ReliablePublisher};
pub use sql_outbox::{SqlOutbox, Statement};
pub use store::Database;
#[cfg(feature = "cli")]
pub use topology::definitions;
pub use topology::{Exchange, Queue, Topology};
