//! One virtual host's exchanges and queues, with the settings that are in effect.

use std::collections::{BTreeMap, HashMap};

use super::file::{Binding, Resource};
use super::import::VirtualHost;
use super::policy::{Policies, Settings};
use crate::error::ConfigError;

/// The exchanges that every virtual host has without saying so, and their types.
const BUILT_IN_EXCHANGES: [(&str, &str); 6] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.topic", "topic"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
];
/// What RabbitMQ 4 gives a quorum queue that sets no delivery limit.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;
/// A delivery limit this high is how RabbitMQ 3 and 4 can both be told that there is none.
const NO_DELIVERY_LIMIT: i64 = 1_000_000;

pub(super) struct Model<'a> {
    pub(super) exchanges: BTreeMap<&'a str, Exchange<'a>>,
    pub(super) queues: BTreeMap<&'a str, Queue<'a>>,
}

pub(super) struct Exchange<'a> {
    /// `None` for a built-in exchange.
    pub(super) declared: Option<&'a Resource>,
    pub(super) kind: &'a str,
    pub(super) settings: Settings<'a>,
    /// The bindings that have this exchange as their source.
    pub(super) bindings: Vec<&'a Binding>,
}

pub(super) struct Queue<'a> {
    pub(super) declared: &'a Resource,
    pub(super) settings: Settings<'a>,
    /// The bindings that have this queue as their destination.
    pub(super) bindings: Vec<&'a Binding>,
    default_delivery_limit: Option<i64>,
}

/// What a queue does with a new message when it is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overflow {
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

/// Why a queue removes a message that no consumer has rejected.
#[derive(Clone, Copy)]
pub(super) enum Eviction {
    Expired { after_ms: i64 },
    Full,
    DeliveryLimit(i64),
}

impl<'a> Model<'a> {
    pub(super) fn new(
        host: &VirtualHost<'a>,
        limits_deliveries_by_default: bool,
    ) -> Result<Self, ConfigError> {
        let policies = Policies::new(&host.policies)?;
        let operator_policies = Policies::new(&host.operator_policies)?;
        let settings = |name: &str, declared: Option<&'a Resource>, queue_type| {
            Ok::<_, ConfigError>(Settings {
                arguments: declared.map(|resource| &resource.arguments),
                policy: policies.find(name, queue_type)?,
                operator_policy: operator_policies.find(name, queue_type)?,
                queue_type,
            })
        };
        let (mut by_source, mut by_queue) =
            (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for &binding in &host.bindings {
            by_source.entry(&*binding.source).or_default().push(binding);
            if binding.is_to_queue() {
                by_queue.entry(&*binding.destination).or_default().push(binding);
            }
        }

        let mut model = Self { exchanges: BTreeMap::new(), queues: BTreeMap::new() };
        let built_in = BUILT_IN_EXCHANGES.map(|(name, kind)| (name, kind, None));
        let in_file =
            host.exchanges.iter().map(|&entry| (&*entry.name, &*entry.exchange_type, Some(entry)));
        for (name, kind, declared) in in_file.chain(built_in) {
            let settings = settings(name, declared, None)?;
            let bindings = by_source.remove(name).unwrap_or_default();
            model.exchanges.insert(name, Exchange { declared, kind, settings, bindings });
        }
        for &declared in &host.queues {
            let name = &*declared.name;
            let queue_type = host.queue_type(declared).unwrap_or("classic");
            let queue = Queue {
                declared,
                settings: settings(name, Some(declared), Some(queue_type))?,
                bindings: by_queue.remove(name).unwrap_or_default(),
                default_delivery_limit: limits_deliveries_by_default
                    .then_some(DEFAULT_DELIVERY_LIMIT),
            };
            model.queues.insert(name, queue);
        }
        Ok(model)
    }
}

impl<'a> Exchange<'a> {
    pub(super) fn alternate_exchange(&self) -> Option<&'a str> {
        self.settings.text("alternate-exchange")
    }
}

impl<'a> Queue<'a> {
    fn is(&self, queue_type: &str) -> bool {
        self.settings.queue_type == Some(queue_type)
    }

    pub(super) fn dead_letter_exchange(&self) -> Option<&'a str> {
        self.settings.text("dead-letter-exchange")
    }

    /// `None` if the queue is never full.
    pub(super) fn overflow(&self) -> Option<Overflow> {
        self.settings.limit("max-length").or(self.settings.limit("max-length-bytes"))?;
        Some(match self.settings.text("overflow") {
            Some("reject-publish") => Overflow::RejectPublish,
            // A quorum queue does not support this, and falls back to dropping its oldest message.
            Some("reject-publish-dlx") if !self.is("quorum") => Overflow::RejectPublishDlx,
            _ => Overflow::DropHead,
        })
    }

    /// Each way in which the queue dead-letters a message by itself, or drops the message if there
    /// is no dead-letter exchange. A stream has none: its limits are its retention.
    pub(super) fn evictions(&self) -> Vec<Eviction> {
        if self.is("stream") {
            return Vec::new();
        }
        let delivery_limit = (self.settings.limit("delivery-limit"))
            .or(self.default_delivery_limit)
            .filter(|limit| self.is("quorum") && (0..NO_DELIVERY_LIMIT).contains(limit));
        let evictions = [
            self.settings.limit("message-ttl").map(|after_ms| Eviction::Expired { after_ms }),
            (self.overflow() == Some(Overflow::DropHead)).then_some(Eviction::Full),
            delivery_limit.map(Eviction::DeliveryLimit),
        ];
        evictions.into_iter().flatten().collect()
    }
}

impl Eviction {
    /// Ends the sentence "The queue removes a message".
    pub(super) fn when(self) -> String {
        match self {
            Self::Expired { after_ms } => format!("after {after_ms} ms"),
            Self::Full => "when it is full".to_owned(),
            Self::DeliveryLimit(limit) => format!("after {limit} deliveries"),
        }
    }

    /// The change that ends this kind of eviction.
    pub(super) fn remedy(self) -> &'static str {
        match self {
            Self::Expired { .. } => "remove `message-ttl`",
            Self::Full => "set `overflow` to reject-publish",
            Self::DeliveryLimit(_) => "lift `delivery-limit`, to -1",
        }
    }
}
