//! Every metric, and how it reaches the `metrics` facade.
//!
//! Labels hold only names from the configuration and words from fixed lists, never from a message.
#![cfg_attr(not(feature = "metrics"), allow(unused))]

use std::time::Duration;

use crate::model::failure::Reason;
use crate::model::health::{BrokerState, ConsumerHealth, Health};
use crate::model::stats::Stats;

#[derive(Clone, Copy)]
pub(crate) struct Metric {
    name: &'static str,
    help: &'static str,
}

macro_rules! define {
    ($($constant:ident $name:literal $help:literal)*) => {
        $(pub(crate) const $constant: Metric =
            Metric { name: concat!("lapin_outbox_", $name), help: $help };)*
        const ALL: &[Metric] = &[$($constant),*];
    };
}

define! {
    CONFIRMED "confirmed_total" "Messages confirmed and settled"
    RETRIED "retried_total" "Failed attempts that will be retried"
    DEAD_LETTERED "dead_lettered_total" "Messages moved to the dead-letter table"
    RESTARTS "relay_restarts_total" "Times that the relay panicked and started again"
    CONFIRM_TIME "confirm_duration_seconds" "From sending a message to its confirm"
    PENDING "pending_messages" "Messages still to send"
    RETRYING "retrying_messages" "Pending messages that have failed at least once"
    SCHEDULED "scheduled_messages" "Pending messages whose delay is not over"
    PARKED "parked_messages" "Pending messages that wait behind a dead letter"
    PARKED_KEYS "parked_keys" "Ordering keys that a dead letter has parked"
    DEAD "dead_letters" "Dead letters that have not been discarded"
    OLDEST "oldest_pending_seconds" "Since the oldest pending message first fell due, or 0"
    HELD "held_messages" "Pending messages whose destination is held back"
    AWAITING_HOOK "awaiting_hook_messages" "Confirmed messages that wait for the confirm hook"
    RECEIVED "received_messages" "Messages that consumers have stored and not yet handled"
    OLDEST_RECEIVED "oldest_received_seconds" "Since the oldest of those was stored, or 0"
    MISCONFIGURED "misconfigured" "1 while the virtual host is wrong, or part of the topology is undeclared"
    IN_FLIGHT "in_flight_messages" "Messages that the relay has claimed and not settled"
    HELD_BACK "held_back_destinations" "Destinations that the relay holds back"
    BROKER "broker_state" "1 for the state of the relay's connection, and 0 for the others"
    DATABASE_UP "database_up" "1 unless the relay's use of the database is failing"
    HOOK_UP "hook_up" "1 unless the confirm hook is failing"
    CONSUMED "consumed_total" "Deliveries, by what became of them"
    WITHOUT_ID "consumed_without_id_total" "Deliveries that the inbox could not check"
    HANDLER_TIME "handler_duration_seconds" "From starting on a delivery to its commit or failure"
    CONSUMER_UP "consumer_up" "1 while a consumer is subscribed and can use the database"
    CONSUMER_PAUSED "consumer_paused" "1 while nearly everything fails, and a consumer only probes"
}

type Label = (&'static str, &'static str);

/// Records metrics under one outbox's name, and perhaps one queue's.
#[derive(Clone)]
pub(crate) struct Meter {
    #[cfg(feature = "metrics")]
    labels: Vec<metrics::Label>,
}

impl Meter {
    pub(crate) fn new(outbox: &str) -> Self {
        #[cfg(feature = "metrics")]
        for &Metric { name, help } in ALL {
            match name {
                _ if name.ends_with("_total") => metrics::describe_counter!(name, help),
                _ if name.ends_with("_duration_seconds") => {
                    metrics::describe_histogram!(name, help)
                }
                _ => metrics::describe_gauge!(name, help),
            }
        }
        let meter = Self {
            #[cfg(feature = "metrics")]
            labels: vec![metrics::Label::new("outbox", outbox.to_owned())],
        };
        // `increase` misses the first step of a counter that was not there at 0.
        for reason in Reason::ALL {
            for metric in [RETRIED, DEAD_LETTERED] {
                meter.count(metric, Some(("reason", reason.as_str())), 0);
            }
        }
        meter
    }

    pub(crate) fn for_queue(&self, queue: &str) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            labels: [&self.labels[..], &[metrics::Label::new("queue", queue.to_owned())]].concat(),
        }
    }

    #[cfg(feature = "metrics")]
    fn labels(&self, more: Option<Label>) -> Vec<metrics::Label> {
        self.labels.iter().cloned().chain(more.iter().map(Into::into)).collect()
    }

    pub(crate) fn count(&self, metric: Metric, label: Option<Label>, by: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(metric.name, self.labels(label)).increment(by);
    }

    fn set(&self, metric: Metric, label: Option<Label>, value: impl Into<f64>) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(metric.name, self.labels(label)).set(value.into());
    }

    pub(crate) fn time(&self, metric: Metric, times: impl IntoIterator<Item = Duration>) {
        #[cfg(feature = "metrics")]
        {
            let histogram = metrics::histogram!(metric.name, self.labels(None));
            times.into_iter().for_each(|time| histogram.record(time));
        }
    }

    pub(crate) fn failed(&self, reason: Reason, retried: bool) {
        self.count(
            if retried { RETRIED } else { DEAD_LETTERED },
            Some(("reason", reason.as_str())),
            1,
        );
    }

    /// Whether anything would record a gauge. The facade does not say, but its default recorder has
    /// no size, unlike any that stores values.
    pub(crate) fn has_recorder(&self) -> bool {
        #[cfg(feature = "metrics")]
        return metrics::with_recorder(|recorder| size_of_val(recorder) > 0);
        #[cfg(not(feature = "metrics"))]
        false
    }

    pub(crate) fn table(&self, stats: &Stats) {
        for (metric, count) in [
            (PENDING, stats.pending),
            (RETRYING, stats.retrying),
            (SCHEDULED, stats.scheduled),
            (PARKED, stats.parked),
            (PARKED_KEYS, stats.parked_keys),
            (DEAD, stats.dead),
            (HELD, stats.held),
            (AWAITING_HOOK, stats.awaiting_hook),
            (RECEIVED, stats.received),
        ] {
            self.set(metric, None, count as f64);
        }
        self.set(OLDEST, None, stats.oldest_pending.unwrap_or_default().as_secs_f64());
        self.set(OLDEST_RECEIVED, None, stats.oldest_received.unwrap_or_default().as_secs_f64());
    }

    pub(crate) fn relay(&self, health: &Health) {
        for (state, holds) in [
            ("connecting", health.broker == BrokerState::Connecting),
            ("connected", health.broker == BrokerState::Connected),
            ("blocked", matches!(health.broker, BrokerState::Blocked(_))),
            ("down", matches!(health.broker, BrokerState::Down(_))),
            ("closed", health.broker == BrokerState::Closed),
        ] {
            self.set(BROKER, Some(("state", state)), holds);
        }
        self.set(IN_FLIGHT, None, health.in_flight as f64);
        self.set(HELD_BACK, None, health.held_back.len() as f64);
        self.set(DATABASE_UP, None, health.database_error.is_none());
        self.set(
            MISCONFIGURED,
            None,
            health.wrong_virtual_host.is_some() || !health.undeclared.is_empty(),
        );
        self.set(HOOK_UP, None, health.hook_error.is_none());
    }

    pub(crate) fn consumer(&self, health: &ConsumerHealth) {
        let subscribed = matches!(health.broker, BrokerState::Connected);
        self.set(CONSUMER_UP, None, subscribed && health.database_error.is_none());
        self.set(CONSUMER_PAUSED, None, health.paused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_metric_and_the_alerts_use_no_other() {
        let (manual, rules) =
            (include_str!("../../docs/operations.md"), include_str!("../../prometheus/alerts.yml"));
        for Metric { name, .. } in ALL {
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
        let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        for name in words.filter(|word| word.starts_with("lapin_outbox_")) {
            assert!(ALL.iter().any(|metric| metric.name == name), "{name}");
        }
    }
}
