//! Messages that can never be sent.

/// Why a message can never be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidMessage {
    /// A name, key or id is over the 255 bytes that AMQP allows.
    #[error("the {field} is {length} bytes long; shorten it to 255 bytes or fewer")]
    TooLong {
        /// Which one.
        field: &'static str,
        /// Its length in bytes.
        length: usize,
    },
    /// A name, key or id holds a NUL character.
    #[error("the {field} contains a NUL character; remove it")]
    ContainsNul {
        /// Which one.
        field: &'static str,
    },
    /// An id or key is the empty string.
    #[error("the {field} is empty; give it a value or leave it unset")]
    Empty {
        /// Which one.
        field: &'static str,
    },
    /// The body is over [`Outbox::with_max_body_size`](crate::Outbox::with_max_body_size).
    #[error(
        "the body is {size} bytes, over the limit of {limit}; send less, or raise both \
         the outbox's maximum body size and the broker's `max_message_size`"
    )]
    BodyTooLarge {
        /// The body's length in bytes.
        size: usize,
        /// The limit in bytes.
        limit: usize,
    },
    /// The properties and headers do not fit one AMQP frame.
    #[error(
        "the properties and headers take {size} bytes, over the {limit} that fit one frame; \
         move large values into the body"
    )]
    PropertiesTooLarge {
        /// Their encoded length in bytes.
        size: usize,
        /// The limit in bytes.
        limit: usize,
    },
    /// A header holds NaN or infinity, on which RabbitMQ closes the connection.
    #[error("header {header:?} holds NaN or infinity, which RabbitMQ refuses; send it as text")]
    NotFinite {
        /// The header's name.
        header: String,
    },
    /// A header holds a whole number that AMQP cannot hold exactly.
    #[error("the header value {0} is too large for AMQP; put it in quotes")]
    NumberTooLarge(String),
    /// `expiration` is not a number of milliseconds that RabbitMQ accepts.
    #[error("expiration {0:?} is not whole milliseconds up to ten years; write it like \"60000\"")]
    BadExpiration(String),
    /// The `CC` or `BCC` header is not an array.
    #[error("header {0:?} must be an array of routing keys")]
    NotAnArray(&'static str),
    /// The delayed-message plugin returns every mandatory message and also delivers it.
    #[error(
        "an `x-delay` header makes the broker return a message that it also delivers; \
         use the outbox's own `delay` instead, or set `allow_unroutable`"
    )]
    DelayHeader,
    /// A delayed message would hold up everything behind its ordering key.
    #[error("a delay would freeze the ordering key until it is over; use one or the other")]
    DelayWithOrderingKey,
    /// The delay or send time is more than a hundred years away.
    #[error("the delay or send time is more than 100 years away; choose an earlier one")]
    DelayTooLong,
    /// The deadline is more than a hundred years away.
    #[error("the deadline is more than 100 years away; choose an earlier one, or none")]
    DeadlineTooLate,
    /// Headers or properties that were given as JSON cannot be read.
    #[error("`{field}` is {why}")]
    BadJson {
        /// `headers` or `properties`.
        field: &'static str,
        /// What is wrong.
        why: String,
    },
    /// A corrected body is plainly not of the kind that it replaces.
    #[error("the corrected body {0}")]
    BadCorrection(String),
    /// AMQP cannot encode the properties.
    #[error(
        "the properties cannot be encoded; remove NUL characters from them, nest headers \
         less deeply, and use LongString rather than ShortString for header values"
    )]
    Unencodable,
    /// The value given to [`Message::json`](crate::Message::json) cannot be serialized.
    #[error("the body cannot be written as JSON: {0}")]
    Json(String),
}
