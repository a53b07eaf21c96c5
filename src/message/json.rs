//! Headers and properties that are given as JSON: in a line for the command, or in `outbox_enqueue`.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{HeaderValue, Message, short_string};
use crate::error::InvalidMessage;
use crate::util::text;

/// Parsed, JSON can take a hundred times its size, so longer text is refused unparsed. Headers must
/// fit a 128 KiB frame, and JSON can take six bytes for one.
const LONGEST_JSON: usize = 6 * (128 << 10);

/// What `outbox_enqueue` stores in place of AMQP's encoding, which SQL cannot produce.
#[derive(Deserialize)]
struct FromSql<'a> {
    is_json: bool,
    reference: Option<String>,
    #[serde(borrow)]
    properties: Option<&'a RawValue>,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
}

/// Whether these stored properties are [`FromSql`]. As AMQP's flags, the first two bytes would set a
/// bit that no property has.
pub(crate) fn is_from_sql(stored: &[u8]) -> bool {
    stored.starts_with(b"{\"")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Properties {
    content_type: Option<String>,
    content_encoding: Option<String>,
    delivery_mode: Option<u8>,
    priority: Option<u8>,
    correlation_id: Option<String>,
    reply_to: Option<String>,
    expiration: Option<String>,
    message_id: Option<String>,
    timestamp: Option<u64>,
    r#type: Option<String>,
    user_id: Option<String>,
    app_id: Option<String>,
    cluster_id: Option<String>,
}

fn bad(field: &'static str, why: impl std::fmt::Display) -> InvalidMessage {
    InvalidMessage::BadJson { field, why: text::clean(why) }
}

fn parse_object<T: DeserializeOwned>(field: &'static str, json: &str) -> Result<T, InvalidMessage> {
    if json.len() > LONGEST_JSON {
        let why = format!(
            "{} bytes of JSON, and must fit in 128 KiB; move the data to the body",
            json.len()
        );
        return Err(bad(field, why));
    }
    // serde would also take an array of the fields.
    if !json.trim_start().starts_with('{') {
        return Err(bad(field, "not an object"));
    }
    serde_json::from_str(json).map_err(|error| bad(field, format_args!("wrong: {error}")))
}

impl Message {
    /// Merges in the headers of a JSON object. Whole numbers become 64-bit integers, and objects tables.
    ///
    /// ```
    /// let message = lapin_outbox::Message::new("orders", "", "").with_headers_json(r#"{"v": 2}"#)?;
    /// assert_eq!(message.header_integer("v"), Some(2));
    /// # Ok::<(), lapin_outbox::InvalidMessage>(())
    /// ```
    pub fn with_headers_json(self, json: &str) -> Result<Self, InvalidMessage> {
        let headers: serde_json::Value = parse_object("headers", json)?;
        let AMQPValue::FieldTable(headers) = HeaderValue::try_from(headers)?.0 else {
            // serde_json reads an object with one of its own reserved names as something else.
            return Err(bad("headers", "not an object"));
        };
        Ok(self.with_properties(BasicProperties::default().with_headers(headers)))
    }

    /// Like [`with_properties`](Self::with_properties), for a JSON object with AMQP's names, such as
    /// `{"type": "order", "priority": 2}`. It takes no `headers`.
    pub fn with_properties_json(self, json: &str) -> Result<Self, InvalidMessage> {
        let given: Properties = parse_object("properties", json)?;
        let mut amqp = BasicProperties::default();
        macro_rules! set {
            ($($field:ident $setter:ident),*) => {$(
                if let Some(text) = given.$field {
                    short_string(stringify!($field).trim_start_matches("r#"), &text)?;
                    amqp = amqp.$setter(ShortString::from(text));
                }
            )*};
        }
        set!(
            content_type with_content_type, content_encoding with_content_encoding,
            correlation_id with_correlation_id, reply_to with_reply_to, expiration with_expiration,
            message_id with_message_id, r#type with_type, user_id with_user_id, app_id with_app_id,
            cluster_id with_cluster_id
        );
        let amqp = given.delivery_mode.into_iter().fold(amqp, BasicProperties::with_delivery_mode);
        let amqp = given.priority.into_iter().fold(amqp, BasicProperties::with_priority);
        Ok(self.with_properties(
            given.timestamp.into_iter().fold(amqp, BasicProperties::with_timestamp),
        ))
    }

    /// Adds the properties that `outbox_enqueue` stored, and makes the checks that SQL could not.
    /// Also returns their size as AMQP encodes them.
    pub(crate) fn with_properties_from_sql(
        mut self,
        stored: &[u8],
    ) -> Result<(Self, usize), InvalidMessage> {
        let given: FromSql =
            serde_json::from_slice(stored).map_err(|error| bad("properties", error))?;
        if given.is_json {
            self.properties = self.properties.with_content_type(super::JSON_CONTENT_TYPE.into());
        }
        if let Some(properties) = given.properties {
            let id = self.id.clone();
            self = self.with_properties_json(properties.get())?;
            if self.id != id {
                return Err(bad("properties", "wrong: its `message_id` differs from `id`"));
            }
        }
        if let Some(headers) = given.headers {
            self = self.with_headers_json(headers.get())?;
        }
        let message = given.reference.into_iter().fold(self, Self::with_reference);
        let size = message.check(usize::MAX)?.len();
        Ok((message, size))
    }
}
