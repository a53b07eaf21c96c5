//! Reads why and where a message died from the headers that RabbitMQ adds.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::types::{AMQPValue, FieldTable};

use crate::message::{Checked, Destination, count_of, text_of};
use crate::model::delivery::{Delivery, Received};
use crate::model::failure::{Failure, History, Reason};
use crate::store::settle::{Failed, Write};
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

/// The dead letter for a message from the queue `archive`.
pub(super) fn letter(mut received: Received, archive: &str) -> (Checked, Write) {
    // In the standard net for unrouted messages, an `x-death` is left over from an earlier journey.
    let headers =
        received.properties.headers().as_ref().filter(|_| !archive.ends_with(".unrouted"));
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
            (delivery.copy_for(&queue, None), reason, what, at)
        }
        None if has_record => {
            (delivery.copy_as_published(), Reason::Other, "its x-death is malformed".into(), None)
        }
        None => {
            (delivery.copy_as_published(), Reason::Unroutable, "no binding matched".into(), None)
        }
    };
    let (attempts, destination) = (delivery.attempt(), copy.message.destination.clone());
    let mut history: History = delivery.history;
    history.push(Failure {
        reason,
        detail: text::clean(format_args!("{what}; archived from {archive:?}")),
        attempt: attempts,
        destination: destination.clone(),
        at: at.unwrap_or_else(SystemTime::now),
    });
    (copy, Write::Bury(Box::new(Failed { attempts, destination, history })))
}
