//! Refuses what could never be sent, before anything is stored.

use std::sync::Arc;
use std::time::Duration;

use lapin::types::AMQPValue;

use super::{DEADLINE_BYTES, Destination, JSON_CONTENT_TYPE, Message, wire};
use crate::error::{Error, InvalidMessage};
use crate::util::text;

/// Keeps every time far inside what milliseconds in an `i64` can hold.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_hours(100 * 366 * 24);
/// RabbitMQ's default `max_message_size`.
pub(crate) const DEFAULT_MAX_BODY_SIZE: usize = 16 << 20;
/// RabbitMQ's own limit: ten years.
pub(super) const LONGEST_EXPIRATION_MS: u64 = 315_360_000_000;

/// A message that passed every check, with its properties as they will be stored.
#[derive(Clone)]
pub(crate) struct Checked {
    pub(crate) message: Arc<Message>,
    pub(crate) properties: Vec<u8>,
}

impl Checked {
    /// Checks a whole batch, and names the first message that fails.
    pub(crate) fn all(messages: Vec<Arc<Message>>, max_body: usize) -> Result<Vec<Self>, Error> {
        let checked = messages.into_iter().enumerate().map(|(index, message)| {
            match message.check(max_body) {
                Ok(properties) => Ok(Self { message, properties }),
                Err(cause) => {
                    let id = text::cut(&message.id, 255).to_owned();
                    Err(Error::InvalidMessage { index, id, cause })
                }
            }
        });
        checked.collect()
    }

    /// For a message that a broker has accepted once: it only has to be storable.
    pub(crate) fn trusted(message: Message) -> Option<Self> {
        let properties = wire::encode(&message.properties).ok()?;
        Some(Self { message: Arc::new(message), properties })
    }

    /// The bytes that count against a window or a batch.
    pub(crate) fn size(&self) -> usize {
        self.message.body.len() + self.properties.len()
    }
}

impl Message {
    /// Refuses `body` in place of this message's own if it has an editor's slip that no consumer expects.
    pub(crate) fn check_correction(&self, body: &[u8], limit: usize) -> Result<(), InvalidMessage> {
        const BYTE_ORDER_MARKS: [&[u8]; 3] = [b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"];
        if body.len() > limit {
            return Err(InvalidMessage::BodyTooLarge { size: body.len(), limit });
        }
        let is_new = |mark: &&[u8]| body.starts_with(mark) && !self.body.starts_with(mark);
        if str::from_utf8(&self.body).is_ok() && BYTE_ORDER_MARKS.iter().any(is_new) {
            let why = "begins with a byte order mark (BOM); save it as UTF-8 with none";
            return Err(InvalidMessage::BadCorrection(why.to_owned()));
        }
        if body.is_empty() {
            return Err(InvalidMessage::BadCorrection("is empty".to_owned()));
        }
        if body.contains(&0) && str::from_utf8(&self.body).is_ok_and(|text| !text.contains('\0')) {
            let why = "has NUL bytes, as UTF-16 does, where the original is text; save it as UTF-8";
            return Err(InvalidMessage::BadCorrection(why.to_owned()));
        }
        let content_type = self.properties.content_type().as_ref().map(|name| name.as_str());
        if content_type == Some(JSON_CONTENT_TYPE) && self.properties.content_encoding().is_none() {
            serde_json::from_slice::<serde::de::IgnoredAny>(body).map_err(|error| {
                InvalidMessage::BadCorrection(format!(
                    "must be JSON, like its content type: {error}"
                ))
            })?;
        }
        Ok(())
    }
}

pub(crate) fn short_string(field: &'static str, value: &str) -> Result<(), InvalidMessage> {
    if value.len() > 255 {
        Err(InvalidMessage::TooLong { field, length: value.len() })
    } else if value.contains('\0') {
        Err(InvalidMessage::ContainsNul { field })
    } else {
        Ok(())
    }
}

fn identifier(field: &'static str, value: Option<&str>) -> Result<(), InvalidMessage> {
    match value {
        Some("") => Err(InvalidMessage::Empty { field }),
        Some(value) => short_string(field, value),
        None => Ok(()),
    }
}

fn is_finite(value: &AMQPValue) -> bool {
    match value {
        AMQPValue::Float(number) => number.is_finite(),
        AMQPValue::Double(number) => number.is_finite(),
        AMQPValue::FieldArray(items) => items.into_iter().all(is_finite),
        AMQPValue::FieldTable(table) => table.inner().values().all(is_finite),
        _ => true,
    }
}

impl Destination {
    /// Checks the parts that a replay is given.
    pub(crate) fn check_replay(exchange: Option<&str>, key: Option<&str>) -> Result<(), Error> {
        let given = Self::new(exchange.unwrap_or_default(), key.unwrap_or_default());
        given.check().map_err(Error::InvalidDestination)
    }

    pub(crate) fn check(&self) -> Result<(), InvalidMessage> {
        short_string("exchange", &self.exchange)?;
        short_string("routing key", &self.routing_key)
    }
}

impl Message {
    /// Checks the names that lapin would panic on.
    pub(crate) fn check_names(&self) -> Result<(), InvalidMessage> {
        self.destination.check()?;
        identifier("id", Some(&self.id))
    }

    /// Returns the encoded properties of a message that can be sent.
    pub(super) fn check(&self, max_body: usize) -> Result<Vec<u8>, InvalidMessage> {
        if let Some(flaw) = &self.flaw {
            return Err(InvalidMessage::clone(flaw));
        }
        self.check_names()?;
        identifier("ordering key", self.ordering_key())?;
        identifier("idempotency key", self.idempotency_key())?;
        identifier("reference", self.reference())?;
        if self.body.len() > max_body {
            return Err(InvalidMessage::BodyTooLarge { size: self.body.len(), limit: max_body });
        }
        self.check_schedule()?;
        // Encoding comes first: it bounds the nesting that `check_headers` walks.
        let encoded = wire::encode(&self.properties)?;
        let size = encoded.len()
            + self.ordering_key_header_size()
            + self.deadline.map_or(0, |_| DEADLINE_BYTES);
        wire::fit(size, &self.id, wire::DEFAULT_FRAME_MAX)?;
        self.check_headers()?;
        if let Some(expiration) = self.properties.expiration()
            && !expiration.as_str().parse().is_ok_and(|ms: u64| ms <= LONGEST_EXPIRATION_MS)
        {
            return Err(InvalidMessage::BadExpiration(expiration.to_string()));
        }
        Ok(encoded)
    }

    fn check_schedule(&self) -> Result<(), InvalidMessage> {
        if self.deadline.is_some_and(|deadline| deadline.wait() > LONGEST_DELAY) {
            return Err(InvalidMessage::DeadlineTooLate);
        }
        let Some(wait) = self.schedule.map(super::Schedule::wait) else { return Ok(()) };
        if self.ordering_key.is_some() {
            Err(InvalidMessage::DelayWithOrderingKey)
        } else if wait > LONGEST_DELAY {
            Err(InvalidMessage::DelayTooLong)
        } else {
            Ok(())
        }
    }

    fn check_headers(&self) -> Result<(), InvalidMessage> {
        for (name, value) in self.properties.headers().iter().flatten() {
            let is_array = matches!(value, AMQPValue::FieldArray(_));
            match name.as_str() {
                "CC" if !is_array => return Err(InvalidMessage::NotAnArray("CC")),
                "BCC" if !is_array => return Err(InvalidMessage::NotAnArray("BCC")),
                "x-delay" if self.mandatory => return Err(InvalidMessage::DelayHeader),
                name if !is_finite(value) => {
                    return Err(InvalidMessage::NotFinite { header: name.to_owned() });
                }
                _ => {}
            }
        }
        Ok(())
    }
}
