//! A message that has come from a queue, and the copies of it that are stored.
//!
//! An archived copy is stored for the default exchange, with the queue's name as its routing key, so that it
//! reaches that queue alone. Headers carry the original exchange and routing key.

use std::fmt;
use std::time::SystemTime;

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde::de::DeserializeOwned;

use crate::error::HandlerError;
use crate::message::wire::{self, ORDERING_KEY_HEADER};
use crate::message::{
    Checked, DEADLINE_HEADER, Destination, HeaderValue, Message, REFERENCE_HEADER, count_of,
    integer_of, short_string, text_of,
};
use crate::model::failure::{Failure, History};
use crate::util::millis;

/// The headers exchange through which a copy reaches its queue with its original routing key.
pub(crate) const REPLAY_EXCHANGE: &str = "lapin-outbox.replay";
/// The header by which that exchange routes: the queue's name. It is added on sending.
pub(crate) const REPLAY_QUEUE: &str = "x-outbox-queue";
const EXCHANGE: &str = "x-outbox-exchange";
const ROUTING_KEY: &str = "x-outbox-routing-key";
/// These two are on retries that schema 1 sent through the broker.
const ATTEMPTS: &str = "x-outbox-attempts";
const HISTORY: &str = "x-outbox-history";
/// The broker refuses a `user_id` from anyone but that user.
const USER_ID: &str = "x-outbox-user-id";
/// Holds, as JSON, properties that RabbitMQ passes on but lapin will not send.
const UNSENDABLE: &str = "x-outbox-properties";
/// A quorum queue's count of earlier deliveries.
const DELIVERY_COUNT: &str = "x-delivery-count";

/// A message as the broker delivered it.
pub(crate) struct Received {
    pub(crate) routed: Destination,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Bytes,
    /// Whether the queue has delivered it before, with no ack.
    pub(crate) redelivered: bool,
    /// Set if lapin could not parse the message. The body is still whole, and the other fields hold
    /// what could be read.
    pub(crate) unreadable: Option<Unreadable>,
}

impl Received {
    pub(crate) fn has_deadline(&self) -> bool {
        self.properties
            .headers()
            .as_ref()
            .is_some_and(|headers| headers.contains_key(DEADLINE_HEADER))
    }

    /// The queue that this message was meant for, if it came through the replay exchange.
    pub(crate) fn replayed_to(&self) -> Option<&str> {
        let queue = text_of(self.properties.headers().as_ref()?.inner().get(REPLAY_QUEUE)?)?;
        let storable = short_string("queue", queue).is_ok();
        (self.routed.exchange == REPLAY_EXCHANGE && storable).then_some(queue)
    }
}

/// What is wrong with a message that the broker accepted but lapin cannot parse.
pub(crate) struct Unreadable {
    /// The properties, as the bytes that came from the broker.
    pub(crate) properties: Vec<u8>,
    /// Names what could not be parsed.
    pub(crate) detail: String,
}

/// The routing key that a stored copy for one queue was first published with. `None` for any other
/// message.
pub(crate) fn original_routing_key(copy: &Message) -> Option<&str> {
    if !copy.exchange().is_empty() || copy.header(EXCHANGE).is_none() {
        return None;
    }
    text_of(copy.header(ROUTING_KEY)?).filter(|key| short_string("routing key", key).is_ok())
}

/// A consumer's dead letter, made fit to send to a new destination.
pub(crate) fn resendable(stored: &Message) -> Checked {
    let delivery = Delivery::restored(stored, 0, History::default());
    // Whoever replays it names one destination, and `CC` would add others.
    let mut copy = delivery.copy(stored.destination.clone(), &["CC", "BCC"], Vec::new());
    let message = std::sync::Arc::make_mut(&mut copy.message);
    (message.id, message.ordering_key) = (stored.id.clone(), stored.ordering_key.clone());
    copy
}

/// A kept message, addressed to `queue` alone. It arrives there with its own routing key.
pub(crate) fn for_queue(kept: &Message, queue: &str) -> Checked {
    let mut copy = Delivery::restored(kept, 0, History::default()).copy_for(queue);
    let message = std::sync::Arc::make_mut(&mut copy.message);
    (message.id, message.ordering_key) = (kept.id.clone(), kept.ordering_key.clone());
    message.deadline = kept.deadline;
    copy
}

/// What a [`Consumer`](crate::Consumer) gives its handler. A retry or a replay looks like the
/// first delivery, apart from [`attempt`](Self::attempt).
#[derive(Clone)]
pub struct Delivery {
    destination: Destination,
    properties: BasicProperties,
    body: Bytes,
    pub(crate) ordering_key: Option<String>,
    /// The attempts that have failed.
    attempts: u32,
    pub(crate) history: History,
}

impl Delivery {
    pub(crate) fn new(Received { routed, mut properties, body, .. }: Received) -> Self {
        let (mut destination, mut attempts, mut history) = (routed, 0, History::default());
        if let Some(headers) = properties.headers().as_ref().filter(|h| h.contains_key(EXCHANGE)) {
            let mut headers = headers.inner().clone();
            let [exchange, key, count, failures] =
                [EXCHANGE, ROUTING_KEY, ATTEMPTS, HISTORY].map(|name| headers.remove(name));
            let [exchange, key, failures] =
                [&exchange, &key, &failures].map(|value| value.as_ref().and_then(text_of));
            headers.remove(REPLAY_QUEUE);
            // Through any other exchange, the copy has since been replayed to somewhere new.
            let sent_to_queue = matches!(&*destination.exchange, "" | REPLAY_EXCHANGE);
            if let (Some(exchange), Some(key), true) = (exchange, key, sent_to_queue) {
                destination = Destination::new(exchange, key);
                attempts = count.as_ref().and_then(count_of).unwrap_or(0);
                history = History::decode(failures.map(str::as_bytes));
            }
            properties = properties.with_headers(headers.into());
        }
        let mut delivery =
            Self { destination, properties, body, ordering_key: None, attempts, history };
        delivery.ordering_key = delivery.header_text(ORDERING_KEY_HEADER).map(str::to_owned);
        delivery
    }

    /// The delivery that [`to_store`](Self::to_store) made `stored` of.
    pub(crate) fn restored(stored: &Message, attempts: u32, history: History) -> Self {
        let Message { destination, properties, body, ordering_key, .. } = stored.clone();
        let mut delivery = Self { destination, properties, body, ordering_key, attempts, history };
        if delivery.ordering_key.is_none() {
            delivery.ordering_key = delivery.header_text(ORDERING_KEY_HEADER).map(str::to_owned);
        }
        delivery
    }

    /// The message to store for a handler. Its properties stay as they came, `message_id` included.
    pub(crate) fn to_store(&self) -> Checked {
        let (to, id) = (self.storable_destination(), self.id());
        let Ok(properties) = wire::encode(&self.properties) else {
            let mut salvaged = self.copy(to, &[], Vec::new());
            let message = std::sync::Arc::make_mut(&mut salvaged.message);
            message.deadline = self.expires_at().map(crate::message::Schedule::At);
            if id.is_some() {
                message.properties = message.wire_properties();
            }
            return Checked::trusted(message.clone()).unwrap_or(salvaged);
        };
        let message = match id {
            Some(id) => Message::from_parts(id.to_owned(), to, self.body.clone()),
            None => Message::new(to.exchange, to.routing_key, self.body.clone()),
        };
        let message = self.properties.kind().iter().fold(message, |message, kind| {
            message.with_properties(BasicProperties::default().with_type(kind.clone()))
        });
        let message = self.reference().into_iter().fold(message, Message::with_reference);
        let message = self.expires_at().into_iter().fold(message, Message::with_expires_at);
        Checked { message: message.into(), properties }
    }

    /// The deadline that its producer set.
    fn expires_at(&self) -> Option<SystemTime> {
        self.header_integer(DEADLINE_HEADER).map(millis::to_time)
    }

    /// Where it was first published, as text that a database can hold.
    pub(crate) fn storable_destination(&self) -> Destination {
        let storable = |name: &str| crate::util::text::cut(name, 255).replace('\0', " ");
        Destination::new(storable(self.exchange()), storable(self.routing_key()))
    }

    /// The key whose messages are handled in order: the producer's, or what
    /// [`ordering_key_from`](crate::ConsumerBuilder::ordering_key_from) gave.
    pub fn ordering_key(&self) -> Option<&str> {
        self.ordering_key.as_deref()
    }

    /// The business reference in the header `x-outbox-reference`, if its producer set one.
    pub fn reference(&self) -> Option<&str> {
        self.header_text(REFERENCE_HEADER)
    }

    /// One header, if it is text.
    pub fn header_text(&self, name: &str) -> Option<&str> {
        text_of(self.header(name)?)
    }

    /// One header, if it is a whole number of any AMQP type.
    pub fn header_integer(&self, name: &str) -> Option<i64> {
        integer_of(self.header(name)?)
    }

    /// Its `message_id`, unless that is missing or empty.
    pub fn id(&self) -> Option<&str> {
        let id = self.properties.message_id().as_ref()?.as_str();
        Some(id).filter(|id| !id.is_empty() && !id.contains('\0'))
    }

    /// The exchange that it was first published to.
    pub fn exchange(&self) -> &str {
        &self.destination.exchange
    }

    /// The routing key that it was first published with.
    pub fn routing_key(&self) -> &str {
        &self.destination.routing_key
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The body, read as JSON. The failure is permanent, since a retry would bring the same body. The
    /// error quotes no value, because it is logged.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, HandlerError> {
        serde_json::from_slice(&self.body).map_err(|error| {
            let (said, line, column) = (error.to_string(), error.line(), error.column());
            let cause = if !error.is_data() || said.starts_with("missing field") {
                said
            } else {
                format!("a value that does not fit, at line {line} column {column}")
            };
            let wanted = std::any::type_name::<T>();
            HandlerError::permanent(format!("the body is not JSON for {wanted}: {cause}"))
        })
    }

    /// The AMQP properties. A replay that came through the broker has its `user_id` in the header
    /// `x-outbox-user-id`, which the broker does not vouch for.
    pub fn properties(&self) -> &BasicProperties {
        &self.properties
    }

    /// One header.
    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    /// Which attempt at handling it this is, from 1. A replay starts again at 1.
    pub fn attempt(&self) -> u32 {
        self.attempts.saturating_add(1)
    }

    /// How the attempt before this one failed.
    pub fn last_failure(&self) -> Option<&Failure> {
        self.history.0.last()
    }

    /// A copy for `queue` alone.
    pub(crate) fn copy_for(&self, queue: &str) -> Checked {
        let added =
            vec![(EXCHANGE, self.exchange().into()), (ROUTING_KEY, self.routing_key().into())];
        // The default exchange would take `CC` for more queues.
        self.copy(Destination::new("", queue), &["CC", "BCC"], added)
    }

    /// A copy with an empty exchange and routing key, which means that no destination is known.
    pub(crate) fn copy_with_no_destination(&self) -> Checked {
        // Whoever replays the copy names one destination, and `CC` would add others.
        self.copy(Destination::new("", ""), &["CC", "BCC"], Vec::new())
    }

    /// A copy for where it was first published.
    pub(crate) fn copy_as_published(&self) -> Checked {
        self.copy(self.storable_destination(), &[], Vec::new())
    }

    /// Never fails: the broker has accepted this message, so it must be kept whatever it holds.
    fn copy(&self, to: Destination, dropped: &[&str], added: Vec<(&str, HeaderValue)>) -> Checked {
        let mut headers = self.properties.headers().clone().unwrap_or_default().inner().clone();
        for name in dropped.iter().chain(&[DELIVERY_COUNT, "x-acquired-count"]) {
            headers.remove(*name);
        }
        // A replay clears the deadline, and with it the `expiration` that stood for the time left.
        let keeps_expiration = headers.remove(DEADLINE_HEADER).is_none();
        let user = self.properties.user_id().as_ref().map(|user| (USER_ID, user.as_str().into()));
        let added = added.into_iter().chain(user).map(|(name, value)| (name.into(), value.0));
        let added: std::collections::BTreeMap<_, _> = added.collect();
        headers.extend(added.clone());

        let bare = Message::new(to.exchange, to.routing_key, self.body.clone());
        let bare = self.id().into_iter().fold(bare, Message::with_id);
        let with_headers = |mut message: Message, headers: FieldTable| {
            if !headers.inner().is_empty() {
                message.properties = message.properties.with_headers(headers);
            }
            message
        };
        let whole = with_headers(
            bare.clone().with_plain_properties(&self.properties, keeps_expiration),
            headers.into(),
        );
        Checked::trusted(whole).unwrap_or_else(|| {
            let json = serde_json::to_string(&self.properties).unwrap_or_default();
            let salvaged = with_headers(bare, added.into()).with_header(UNSENDABLE, json);
            Checked::trusted(salvaged).expect("text headers with fixed names can be encoded")
        })
    }
}

// Not derived: bodies and headers stay out of logs.
impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("id", &self.id())
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("attempt", &self.attempt())
            .field("body_size", &self.body.len())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use lapin::types::ShortString;

    use super::*;

    fn delivered(properties: BasicProperties, body: &'static str) -> Delivery {
        let routed = Destination::new("orders", "placed");
        Delivery::new(Received {
            routed,
            properties,
            body: body.into(),
            redelivered: false,
            unreadable: None,
        })
    }

    #[test]
    fn properties_that_lapin_will_not_send_are_kept_as_text() {
        let with_nul: ShortString = serde_json::from_str(r#""a\u0000b""#).unwrap();
        let properties = BasicProperties::default().with_correlation_id(with_nul);
        let copy = delivered(properties, "body").copy_for("q").message;
        assert!(text_of(copy.header(UNSENDABLE).unwrap()).unwrap().contains(r"a\u0000b"));
        assert_eq!(
            (copy.body(), text_of(copy.header(EXCHANGE).unwrap())),
            (&b"body"[..], Some("orders"))
        );
    }

    #[test]
    fn a_json_error_names_the_place_but_not_the_value() {
        let error = delivered(BasicProperties::default(), r#"["secret"]"#).json::<Vec<u8>>();
        let said = error.unwrap_err().to_string();
        assert!(said.contains("column 9") && !said.contains("secret"), "{said}");
    }
}
