//! The conformance suite: every test runs against real servers, most on both databases.
//!
//! Tests marked `ignore` are slow or need servers of their own; `scripts/slow-tests` runs them.

mod bad_input;
mod bad_messages;
mod broker_faults;
mod browser;
mod cancellation;
mod chaos;
mod cli;
mod consumer_faults;
mod consumer_order;
mod consuming;
mod content;
mod dashboard;
mod database_faults;
mod dead_letters;
mod definitions;
mod delays;
mod helpers;
mod holding_back;
mod hook;
mod idempotency;
mod many_relays;
mod memory;
mod ordering;
mod outages;
mod publishing;
mod replays;
mod retries;
mod safe_defaults;
mod schema;
mod secrets;
mod spawning;
mod stalls;
mod support;
mod telemetry;
mod tls;
mod topology;
mod transactions;
mod unreadable;
mod upgrade;
mod verdicts;
