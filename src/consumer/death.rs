//! Makes the dead letter for a received message, using the headers in which RabbitMQ records why and
//! where the message died.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::types::{AMQPValue, FieldTable};

use crate::message::{Checked, Destination, count_of, text_of, wire};
use crate::model::delivery::{Delivery, Received, Unreadable};
use crate::model::failure::{ARCHIVED_FROM, Failure, History, Reason};
use crate::store::inbox::{Fate, Incoming};
use crate::store::job::{Failed, Lane};
use crate::topology::Topology;
use crate::util::text;

struct Death {
    queue: String,
    reason: Reason,
    /// How it had reached that queue.
    routed: Option<Destination>,
    count: Option<u32>,
    at: Option<SystemTime>,
}

impl Death {
    /// Needs only a queue to replay to. Whatever else is malformed is left out.
    fn read<'a>(field: impl Fn(&str) -> Option<&'a AMQPValue>) -> Option<Self> {
        let text = |name| field(name).and_then(text_of);
        let queue = text("queue").filter(|queue| !queue.is_empty())?;
        Destination::new("", queue).check().ok()?;
        let key =
            field("routing-keys").and_then(|keys| text_of(keys.as_array()?.as_slice().first()?));
        let seconds = field("time").and_then(AMQPValue::as_timestamp);
        Some(Self {
            queue: queue.to_owned(),
            reason: match text("reason") {
                Some("rejected") => Reason::Rejected,
                Some("expired") => Reason::Expired,
                Some("maxlen") => Reason::Maxlen,
                Some("delivery_limit") => Reason::DeliveryLimit,
                _ => Reason::Other,
            },
            routed: text("exchange")
                .zip(key)
                .map(|(exchange, key)| Destination::new(exchange, key)),
            count: field("count").and_then(count_of),
            at: seconds.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds))),
        })
    }

    /// `x-death` has the latest first. RabbitMQ repeats part of it in plain headers.
    fn latest(headers: &FieldTable) -> Option<Self> {
        let headers = headers.inner();
        let latest = headers.get("x-death").and_then(|all| all.as_array()?.as_slice().first());
        let plain = |prefix: &str| Self::read(|name| headers.get(&*format!("{prefix}-{name}")));
        (latest.and_then(AMQPValue::as_field_table))
            .and_then(|table| Self::read(|name| table.inner().get(name)))
            .or_else(|| plain("x-last-death"))
            .or_else(|| plain("x-first-death"))
    }
}

/// Why a message is a dead letter.
struct Cause {
    reason: Reason,
    detail: String,
    at: Option<SystemTime>,
}

/// The dead letter for a message, readable or not, that an archiver took from the queue `archive`.
/// `topology` shows whether an alternate exchange feeds that queue.
pub(super) fn letter(mut received: Received, archive: &str, topology: &Topology) -> Incoming {
    let unreadable = received.unreadable.take();
    let unrouted = topology.is_unrouted(&received.routed.exchange, archive);
    let replayed_to = received.replayed_to().map(str::to_owned);
    // On a message that was unrouted, an `x-death` is left over from an earlier journey.
    let headers = received.properties.headers().as_ref().filter(|_| !unrouted);
    let has_record = headers.is_some_and(|headers| headers.contains_key("x-death"));
    let mut death = headers.and_then(Death::latest);
    if let Some(routed) = death.as_mut().and_then(|death| death.routed.take()) {
        received.routed = routed;
    }
    let delivery = Delivery::new(received);
    let (copy, reason, what, at) = match death {
        Some(Death { queue, reason, count, at, .. }) => {
            let again = count.filter(|count| *count > 1).map(|count| format!(" {count} times"));
            let what = format!("died in {queue:?}{}", again.unwrap_or_default());
            (delivery.copy_for(&queue), reason, what, at)
        }
        None if unrouted => {
            // A policy can give the replay exchange an alternate exchange. A replay that ends up
            // there is still meant for one queue alone.
            let copy = match replayed_to {
                Some(queue) => delivery.copy_for(&queue),
                None => delivery.copy_as_published(),
            };
            (copy, Reason::Unroutable, "no binding matched".into(), None)
        }
        // Sending the message as it was published would only put it back in `archive`.
        None => {
            let (reason, record) =
                if has_record { (Reason::Other, "a malformed") } else { (Reason::Archived, "no") };
            let (exchange, key) = (delivery.exchange(), delivery.routing_key());
            let what =
                format!("published to {exchange:?} with key {key:?}, and has {record} x-death");
            (delivery.copy_with_no_destination(), reason, what, None)
        }
    };
    let cause = Cause { reason, detail: format!("{what}{ARCHIVED_FROM}{archive:?}"), at };
    bury(delivery, copy, cause, unreadable)
}

/// The `invalid` dead letter for a message from `queue` that lapin could not parse. The letter is
/// addressed to `queue`.
pub(super) fn unreadable_letter(mut received: Received, queue: &str) -> Incoming {
    let unreadable = received.unreadable.take();
    let delivery = Delivery::new(received);
    let copy = delivery.copy_for(queue);
    let cause =
        Cause { reason: Reason::Invalid, detail: format!("taken from {queue:?}"), at: None };
    bury(delivery, copy, cause, unreadable)
}

/// Adds `cause` to the delivery's history. Being unreadable outranks any other reason.
fn bury(
    delivery: Delivery,
    mut copy: Checked,
    mut cause: Cause,
    unreadable: Option<Unreadable>,
) -> Incoming {
    if let Some(Unreadable { properties, detail }) = unreadable {
        (cause.reason, cause.detail) = (Reason::Invalid, format!("{detail}; {}", cause.detail));
        // If only the exchange or routing key was unreadable, the copy has all of the properties
        // and is safe to replay. The raw bytes could hold a `CC` that sends it to other queues.
        if wire::decode(&properties).is_none() {
            copy.properties = properties;
        }
    }
    let (attempts, destination) = (delivery.attempt(), copy.message.destination.clone());
    let origin = (destination.exchange.is_empty() && !destination.routing_key.is_empty())
        .then(|| delivery.storable_destination());
    let mut history: History = delivery.history;
    history.push(Failure {
        reason: cause.reason,
        detail: text::clean(cause.detail),
        attempt: attempts,
        destination: destination.clone(),
        at: cause.at.unwrap_or_else(SystemTime::now),
    });
    let fate = Fate::Dead {
        failed: Failed { attempts, destination, history },
        origin,
        lane: Lane::OUTGOING,
    };
    Incoming { checked: copy, in_stream: None, fingerprint: None, fate }
}
