//! One line of `lapin-outbox enqueue`'s input.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin_outbox::lapin::BasicProperties;
use lapin_outbox::lapin::types::{AMQPValue, ShortString};
use lapin_outbox::{HeaderValue, Message};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

pub const HELP: &str = r#"Each line is a JSON object with `routing_key`, one of `body` (text), `json` or `body_base64`, and
optionally `exchange`, `id`, `headers`, `properties` (by their AMQP names), `ordering_key`, `delay`
(like "30m"), `send_at` (RFC 3339), `idempotency_key` and `allow_unroutable`:

  {"exchange": "orders", "routing_key": "order.placed", "json": {"id": 42}, "ordering_key": "order-42"}

Examples:
  lapin-outbox enqueue orders.jsonl
  echo '{"routing_key": "billing", "body": "42"}' | lapin-outbox enqueue"#;

/// The most JSON that `headers` may be. Parsed, JSON can take a hundred times its size, so longer
/// text is refused unparsed. Headers must fit a 128 KiB frame, and JSON can take six bytes for one.
const LONGEST_HEADERS: usize = 6 * (128 << 10);

/// The message on one line.
pub struct Parsed {
    pub message: Message,
    /// The length of the JSON of its headers.
    pub header_bytes: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line<'a> {
    #[serde(default)]
    exchange: String,
    routing_key: String,
    body: Option<String>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    json: Option<&'a RawValue>,
    body_base64: Option<String>,
    id: Option<String>,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
    properties: Option<Box<Properties>>,
    ordering_key: Option<String>,
    delay: Option<String>,
    send_at: Option<String>,
    idempotency_key: Option<String>,
    allow_unroutable: Option<bool>,
}

/// `"json": null` is a body.
fn even_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(from).map(Some)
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

pub fn parse(text: &str) -> Result<Parsed> {
    // serde would also take an array of the fields.
    ensure!(text.trim_start().starts_with('{'), "it is not a JSON object; write one object a line");
    let line: Line = serde_json::from_str(text).map_err(|error| explain(&error))?;
    let (exchange, key) = (line.exchange, line.routing_key);
    let mut message = match (line.body, line.json, line.body_base64) {
        (Some(body), None, None) => Message::new(exchange, key, body),
        (None, Some(json), None) => Message::json(exchange, key, json)?,
        (None, None, Some(encoded)) => {
            let body = BASE64_STANDARD.decode(encoded).context("`body_base64` is not base64")?;
            Message::new(exchange, key, body)
        }
        _ => bail!("give exactly one of `body`, `json` and `body_base64`"),
    };
    if let Some(properties) = line.properties {
        let ids = line.id.as_ref().zip(properties.message_id.as_ref());
        ensure!(
            ids.is_none_or(|(id, other)| id == other),
            "`id` and `message_id` differ; give one"
        );
        message = message.with_properties(properties.into_amqp()?);
    }
    let headers = line.headers.map(RawValue::get);
    if let Some(AMQPValue::FieldTable(headers)) = headers.map(parse_headers).transpose()? {
        message = message.with_properties(BasicProperties::default().with_headers(headers));
    }
    message = match (line.delay, line.send_at) {
        (Some(_), Some(_)) => bail!("give `delay` or `send_at`, not both"),
        (Some(delay), None) => message.with_delay(
            humantime::parse_duration(&delay).context("`delay` is not a duration like \"30m\"")?,
        ),
        (None, Some(time)) => message.with_send_at(
            rfc3339(&time).context("`send_at` is not a time like \"2030-01-31T09:00:00Z\"")?,
        ),
        (None, None) => message,
    };
    let message = line.id.into_iter().fold(message, Message::with_id);
    let message = line.ordering_key.into_iter().fold(message, Message::with_ordering_key);
    let message = line.idempotency_key.into_iter().fold(message, Message::with_idempotency_key);
    let message =
        if line.allow_unroutable == Some(true) { message.allow_unroutable() } else { message };
    Ok(Parsed { message, header_bytes: headers.map_or(0, str::len) })
}

fn parse_headers(json: &str) -> Result<AMQPValue> {
    ensure!(json.starts_with('{'), "`headers` is not an object");
    ensure!(
        json.len() <= LONGEST_HEADERS,
        "`headers` is {} bytes of JSON, and headers must fit in 128 KiB; move the data to the body",
        json.len()
    );
    let headers: Value =
        serde_json::from_str(json).map_err(|error| anyhow!("{} of `headers`", explain(&error)))?;
    Ok(HeaderValue::try_from(headers)?.into())
}

pub fn rfc3339(text: &str) -> Result<std::time::SystemTime> {
    Ok(text.parse::<jiff::Timestamp>()?.try_into()?)
}

/// serde counts lines within the one that it was given.
fn explain(error: &serde_json::Error) -> anyhow::Error {
    let said = error.to_string();
    let cause = said.rsplit_once(" at line ").map_or(&*said, |(cause, _)| cause);
    let split_wrongly = error.is_eof() || cause == "trailing characters";
    let hint =
        if split_wrongly { "; write each message on one line, ending in LF or CRLF" } else { "" };
    anyhow!("{cause:.500} at column {}{hint}", error.column())
}

fn short(what: &str, text: String) -> Result<ShortString> {
    ShortString::try_new(text).map_err(|_| anyhow!("{what} must be at most 255 bytes, with no NUL"))
}

impl Properties {
    fn into_amqp(self) -> Result<BasicProperties> {
        let mut amqp = BasicProperties::default();
        macro_rules! set {
            ($($field:ident $setter:ident),*) => {$(
                if let Some(text) = self.$field {
                    amqp = amqp.$setter(short(stringify!($field).trim_start_matches("r#"), text)?);
                }
            )*};
        }
        set!(
            content_type with_content_type, content_encoding with_content_encoding,
            correlation_id with_correlation_id, reply_to with_reply_to, expiration with_expiration,
            message_id with_message_id, r#type with_type, user_id with_user_id, app_id with_app_id,
            cluster_id with_cluster_id
        );
        let amqp = self.delivery_mode.into_iter().fold(amqp, BasicProperties::with_delivery_mode);
        let amqp = self.priority.into_iter().fold(amqp, BasicProperties::with_priority);
        Ok(self.timestamp.into_iter().fold(amqp, BasicProperties::with_timestamp))
    }
}
