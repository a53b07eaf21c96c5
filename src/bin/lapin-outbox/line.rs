//! One line of `lapin-outbox enqueue`'s input.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin_outbox::Message;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub const HELP: &str = r#"Each line is a JSON object with `routing_key`, one of `body` (text), `json` or `body_base64`, and
optionally `exchange`, `id`, `headers`, `properties` (by their AMQP names), `ordering_key`, `delay`
(like "30m"), `send_at` (RFC 3339), `expires_in`, `expires_at`, `idempotency_key`, `reference` and
`allow_unroutable`:

  {"exchange": "orders", "routing_key": "order.placed", "json": {"id": 42}, "ordering_key": "order-42"}

Examples:
  lapin-outbox enqueue orders.jsonl
  echo '{"routing_key": "billing", "body": "42"}' | lapin-outbox enqueue"#;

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
    #[serde(borrow)]
    properties: Option<&'a RawValue>,
    ordering_key: Option<String>,
    delay: Option<String>,
    send_at: Option<String>,
    expires_in: Option<String>,
    expires_at: Option<String>,
    idempotency_key: Option<String>,
    reference: Option<String>,
    allow_unroutable: Option<bool>,
}

/// `"json": null` is a body.
fn even_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(from).map(Some)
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
    message = line.id.iter().fold(message, Message::with_id);
    if let Some(properties) = line.properties {
        message = message.with_properties_json(properties.get())?;
        ensure!(
            line.id.is_none_or(|id| id == message.id()),
            "`id` and `message_id` differ; give one"
        );
    }
    let headers = line.headers.map(RawValue::get);
    message = headers.into_iter().try_fold(message, Message::with_headers_json)?;
    message = match (line.delay, line.send_at) {
        (Some(_), Some(_)) => bail!("give `delay` or `send_at`, not both"),
        (Some(delay), None) => message.with_delay(duration("delay", &delay)?),
        (None, Some(send_at)) => message.with_send_at(time("send_at", &send_at)?),
        (None, None) => message,
    };
    message = match (line.expires_in, line.expires_at) {
        (Some(_), Some(_)) => bail!("give `expires_in` or `expires_at`, not both"),
        (Some(lifetime), None) => message.with_expires_in(duration("expires_in", &lifetime)?),
        (None, Some(deadline)) => message.with_expires_at(time("expires_at", &deadline)?),
        (None, None) => message,
    };
    let message = line.reference.into_iter().fold(message, Message::with_reference);
    let message = line.ordering_key.into_iter().fold(message, Message::with_ordering_key);
    let message = line.idempotency_key.into_iter().fold(message, Message::with_idempotency_key);
    let message =
        if line.allow_unroutable == Some(true) { message.allow_unroutable() } else { message };
    Ok(Parsed { message, header_bytes: headers.map_or(0, str::len) })
}

fn duration(field: &str, text: &str) -> Result<Duration> {
    humantime::parse_duration(text)
        .with_context(|| format!("`{field}` is not a duration like \"30m\""))
}

fn time(field: &str, text: &str) -> Result<SystemTime> {
    rfc3339(text).with_context(|| format!("`{field}` is not a time like \"2030-01-31T09:00:00Z\""))
}

pub fn rfc3339(text: &str) -> Result<SystemTime> {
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
