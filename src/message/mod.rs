//! A message, as a plain value.

mod check;
mod deadline;
mod header;
pub(crate) mod json;
pub(crate) mod wire;

use std::fmt;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde::Serialize;

pub(crate) use check::{Checked, DEFAULT_MAX_BODY_SIZE, LONGEST_DELAY, short_string};
pub(crate) use deadline::{DEADLINE_BYTES, DEADLINE_HEADER};
pub use header::HeaderValue;
pub(crate) use header::{count_of, integer_of, text_of};

use crate::error::InvalidMessage;

pub(crate) const REFERENCE_HEADER: &str = "x-outbox-reference";
const JSON_CONTENT_TYPE: &str = "application/json";
const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;

/// An exchange and a routing key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, serde::Deserialize)]
pub struct Destination {
    /// The exchange; `""` is the default exchange, which routes by queue name.
    pub exchange: String,
    /// The routing key.
    pub routing_key: String,
}

impl Destination {
    pub(crate) fn new(exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        Self { exchange: exchange.into(), routing_key: routing_key.into() }
    }
}

/// When a message falls due, or expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Schedule {
    After(Duration),
    At(SystemTime),
}

impl Schedule {
    /// How far off it is, by this machine's clock.
    fn wait(self) -> Duration {
        match self {
            Self::After(delay) => delay,
            Self::At(time) => time.duration_since(SystemTime::now()).unwrap_or_default(),
        }
    }
}

/// A body, where to send it, and how. Persistent and mandatory unless told otherwise.
///
/// Building one never fails. What could never be sent is refused, with an [`InvalidMessage`],
/// when it is given to `enqueue` or `publish`.
///
/// ```
/// use lapin_outbox::Message;
///
/// let message = Message::new("orders", "order.placed", "42")
///     .with_header("tenant", "acme")
///     .with_ordering_key("order-42");
/// assert_eq!(message.routing_key(), "order.placed");
/// ```
#[derive(Clone, PartialEq)]
pub struct Message {
    pub(crate) id: String,
    pub(crate) destination: Destination,
    pub(crate) body: Bytes,
    /// Never holds `message_id`: `id` is added on sending.
    pub(crate) properties: BasicProperties,
    pub(crate) mandatory: bool,
    pub(crate) ordering_key: Option<String>,
    pub(crate) idempotency_key: Option<String>,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) deadline: Option<Schedule>,
    /// A mistake that `properties` cannot even represent, kept until the message is checked.
    pub(crate) flaw: Option<Box<InvalidMessage>>,
}

impl Message {
    /// A message with a fresh UUIDv7 as its id.
    pub fn new(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        body: impl Into<Bytes>,
    ) -> Self {
        let mut id = uuid::Uuid::encode_buffer();
        let id = uuid::Uuid::now_v7().hyphenated().encode_lower(&mut id).to_owned();
        Self::from_parts(id, Destination::new(exchange, routing_key), body.into())
    }

    pub(crate) fn from_parts(id: String, destination: Destination, body: Bytes) -> Self {
        Self {
            id,
            destination,
            body,
            properties: BasicProperties::default().with_delivery_mode(PERSISTENT),
            mandatory: true,
            ordering_key: None,
            idempotency_key: None,
            schedule: None,
            deadline: None,
            flaw: None,
        }
    }

    /// A message whose body is `value` as `serde_json` writes it, of type `application/json`.
    pub fn json<T: Serialize + ?Sized>(
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        value: &T,
    ) -> Result<Self, InvalidMessage> {
        let body =
            serde_json::to_vec(value).map_err(|error| InvalidMessage::Json(error.to_string()))?;
        let mut message = Self::new(exchange, routing_key, body);
        message.properties = message.properties.with_content_type(JSON_CONTENT_TYPE.into());
        Ok(message)
    }

    /// Sets the id, which consumers see as `message_id` on every resend and replay.
    ///
    /// The outbox sends messages that share an id one at a time, and drops none. A consumer's inbox
    /// takes them for duplicates, so give different messages different ids.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.id = id.into();
        self
    }

    /// Sets one header. Each call copies the headers so far, so give hundreds of headers at once, to
    /// [`with_properties`](Self::with_properties).
    #[must_use]
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<HeaderValue>) -> Self {
        let name = name.into();
        if let Err(flaw) = check::short_string("header name", &name) {
            self.flaw.get_or_insert(Box::new(flaw));
            return self;
        }
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(ShortString::from(name), value.into().0);
        self.properties = self.properties.with_headers(headers);
        self
    }

    /// Merges in AMQP properties: whatever `properties` leaves unset keeps its value, headers
    /// merge by name, and `message_id` sets the id. Only a `delivery_mode` of 1 is transient.
    #[must_use]
    pub fn with_properties(self, properties: BasicProperties) -> Self {
        let mut message = self.with_plain_properties(&properties, true);
        if let Some(user) = properties.user_id() {
            message.properties = message.properties.with_user_id(user.clone());
        }
        if let Some(added) = properties.headers() {
            let mut headers = message.properties.headers().clone().unwrap_or_default();
            for (name, value) in added {
                headers.insert(name.clone(), value.clone());
            }
            message.properties = message.properties.with_headers(headers);
        }
        properties.message_id().iter().map(ShortString::as_str).fold(message, Self::with_id)
    }

    /// Merges in all but the id, the user and the headers.
    pub(crate) fn with_plain_properties(
        mut self,
        properties: &BasicProperties,
        with_expiration: bool,
    ) -> Self {
        let mut merged = self.properties;
        macro_rules! merge {
            ($($get:ident $set:ident),*) => {$(
                if let Some(value) = properties.$get() {
                    merged = merged.$set(value.to_owned());
                }
            )*};
        }
        merge!(
            content_type with_content_type, content_encoding with_content_encoding,
            priority with_priority, correlation_id with_correlation_id, reply_to with_reply_to,
            timestamp with_timestamp, kind with_type,
            app_id with_app_id, cluster_id with_cluster_id
        );
        if with_expiration {
            merge!(expiration with_expiration);
        }
        if let Some(mode) = *properties.delivery_mode() {
            merged = merged.with_delivery_mode(if mode == TRANSIENT { mode } else { PERSISTENT });
        }
        self.properties = merged;
        self
    }

    /// Messages with one ordering key first reach a queue in order: A precedes B if it was enqueued
    /// earlier in the same transaction, or committed before B's `enqueue` began.
    /// While the earliest is retrying or dead, the rest wait. Cannot be combined with a delay.
    #[must_use]
    pub fn with_ordering_key(mut self, key: impl Into<String>) -> Self {
        self.ordering_key = Some(key.into());
        self
    }

    /// Keeps the message in the outbox for `delay` after it is written, by the database's clock.
    /// Replaces a send time.
    #[must_use]
    pub fn with_delay(mut self, delay: Duration) -> Self {
        self.schedule = Some(Schedule::After(delay));
        self
    }

    /// Keeps the message in the outbox until the database's clock reads `time`. Replaces a delay.
    #[must_use]
    pub fn with_send_at(mut self, time: impl Into<SystemTime>) -> Self {
        self.schedule = Some(Schedule::At(time.into()));
        self
    }

    /// Sets a business reference such as `order-1234`, by which to find and
    /// [cancel](crate::Outbox::cancel_by_reference) the message. Many messages may share one. It
    /// travels in the header `x-outbox-reference`.
    #[must_use]
    pub fn with_reference(self, reference: impl Into<String>) -> Self {
        self.with_header(REFERENCE_HEADER, reference.into())
    }

    /// A later message with the same key is not stored, even after this one is delivered, for
    /// the time set by [`Outbox::with_idempotency_period`](crate::Outbox::with_idempotency_period).
    #[must_use]
    pub fn with_idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.idempotency_key = Some(key.into());
        self
    }

    /// Lets the broker drop the message if no queue is bound: for events that may have no
    /// subscriber.
    #[must_use]
    pub fn allow_unroutable(mut self) -> Self {
        self.mandatory = false;
        self
    }

    /// The id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The exchange.
    pub fn exchange(&self) -> &str {
        &self.destination.exchange
    }

    /// The routing key.
    pub fn routing_key(&self) -> &str {
        &self.destination.routing_key
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The AMQP properties, apart from `message_id`, which is [`id`](Self::id).
    pub fn properties(&self) -> &BasicProperties {
        &self.properties
    }

    /// The properties that are set, by their AMQP names, for display: `headers` loses its types.
    pub fn properties_json(&self) -> serde_json::Map<String, serde_json::Value> {
        let mut all = serde_json::json!(self.properties).as_object().cloned().unwrap_or_default();
        let (kind, headers) = (all.remove("kind"), self.properties.headers().clone());
        all.insert("type".into(), kind.into());
        all.insert("headers".into(), headers.map(|table| header::plain(&table.into())).into());
        all.retain(|_, value| !value.is_null());
        all
    }

    /// One header.
    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    /// One header's text. `None` if the header is missing, is not a string, or is not UTF-8.
    ///
    /// ```
    /// let message = lapin_outbox::Message::new("orders", "", "").with_header("tenant", "acme");
    /// assert_eq!(message.header_text("tenant"), Some("acme"));
    /// ```
    pub fn header_text(&self, name: &str) -> Option<&str> {
        text_of(self.header(name)?)
    }

    /// One header's number, whichever of AMQP's integer types it has. `None` if the header is
    /// missing or is not an integer.
    ///
    /// ```
    /// let message = lapin_outbox::Message::new("orders", "", "").with_header("version", 2_u8);
    /// assert_eq!(message.header_integer("version"), Some(2));
    /// ```
    pub fn header_integer(&self, name: &str) -> Option<i64> {
        integer_of(self.header(name)?)
    }

    /// The ordering key.
    pub fn ordering_key(&self) -> Option<&str> {
        self.ordering_key.as_deref()
    }

    /// The business reference.
    pub fn reference(&self) -> Option<&str> {
        self.header_text(REFERENCE_HEADER)
    }

    /// The reference, unless another producer has sent one that no column could hold.
    pub(crate) fn storable_reference(&self) -> Option<&str> {
        self.reference().filter(|reference| short_string("reference", reference).is_ok())
    }

    /// The delay. One given to a failure handler or a hook, or in a dead letter, has none.
    pub fn delay(&self) -> Option<Duration> {
        match self.schedule? {
            Schedule::After(delay) => Some(delay),
            Schedule::At(_) => None,
        }
    }

    /// The send time. A message read back from the outbox has none.
    pub fn send_at(&self) -> Option<SystemTime> {
        match self.schedule? {
            Schedule::After(_) => None,
            Schedule::At(time) => Some(time),
        }
    }

    /// The idempotency key. A message read back from the outbox has none.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.idempotency_key.as_deref()
    }

    /// Whether the broker may drop the message when no queue is bound.
    pub fn allows_unroutable(&self) -> bool {
        !self.mandatory
    }
}

// Not derived: bodies and headers stay out of logs.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id)
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("ordering_key", &self.ordering_key)
            .field("body_size", &self.body.len())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn properties_merge_and_keep_what_they_leave_unset() {
        let other = Message::new("", "", "").with_header("b", 2).properties;
        let message = Message::json("x", "k", &1)
            .unwrap()
            .with_header("a", 1)
            .with_properties(other.with_message_id("chosen".into()).with_priority(3));
        assert_eq!(message.id(), "chosen");
        assert_eq!(message.header("a"), Some(&AMQPValue::LongInt(1)));
        assert_eq!(message.header("b"), Some(&AMQPValue::LongInt(2)));
        assert_eq!(message.properties().content_type(), &Some("application/json".into()));
        assert_eq!(message.properties().priority(), &Some(3));
    }

    #[test]
    fn a_header_is_read_in_every_integer_type_and_text_stays_text() {
        let with = |value: HeaderValue| Message::new("", "", "").with_header("h", value);
        let fives = [
            5_i8.into(),
            5_u8.into(),
            5_i16.into(),
            5_u16.into(),
            5_i32.into(),
            5_u32.into(),
            5_i64.into(),
        ];
        for message in fives.map(with) {
            assert_eq!((message.header_integer("h"), message.header_text("h")), (Some(5), None));
            assert_eq!(message.header("h").and_then(count_of), Some(5));
        }
        let text = with("5".into());
        assert_eq!((text.header_integer("h"), text.header_text("h")), (None, Some("5")));
        assert_eq!(with(u32::MAX.into()).header_integer("h"), Some(u32::MAX.into()));
    }

    #[test]
    fn only_a_delivery_mode_of_one_is_transient() {
        for (given, sent) in [(0, 2), (1, 1), (2, 2), (7, 2)] {
            let properties = BasicProperties::default().with_delivery_mode(given);
            let message = Message::new("", "", "").with_properties(properties);
            assert_eq!(message.properties().delivery_mode(), &Some(sent));
        }
    }
}
