//! What sets a stream apart from other queues: its offsets.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Connection, Consumer};

use crate::util::hash::stable_hash;

/// The consumer argument that says where to start, and the header with each message's offset.
pub(super) const STREAM_OFFSET: &str = "x-stream-offset";
/// An empty stream sends nothing, so a stream that is silent for this long is taken to be empty.
const EMPTY_AFTER: Duration = Duration::from_secs(2);

/// Where to start reading a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamOffset {
    /// The oldest message that the stream still has.
    First,
    /// The message with this offset.
    At(i64),
}

impl StreamOffset {
    /// No message before this offset will be delivered.
    pub(super) fn lowest(self) -> i64 {
        match self {
            Self::First => 0,
            Self::At(offset) => offset,
        }
    }

    /// The arguments for `basic.consume`.
    pub(super) fn arguments(self) -> FieldTable {
        starting_at(match self {
            Self::First => AMQPValue::LongString("first".into()),
            Self::At(offset) => AMQPValue::LongLongInt(offset),
        })
    }
}

/// How far a stream has been stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamPosition {
    /// The offset of the last message.
    pub(crate) offset: i64,
    /// See [`stream_identity`].
    pub(crate) identity: Option<i64>,
}

impl StreamPosition {
    /// Where a message that was delivered from a stream stands.
    pub(crate) fn of(properties: &BasicProperties, body: &[u8]) -> Option<Self> {
        Some(Self { offset: offset_of(properties)?, identity: stream_identity(properties, body) })
    }
}

/// The offset of a message that was delivered from a stream.
pub(super) fn offset_of(properties: &BasicProperties) -> Option<i64> {
    properties.headers().as_ref()?.inner().get(STREAM_OFFSET)?.as_long_long_int()
}

/// What tells a stream from an earlier one with its name: a hash of the message at offset 0. `None`
/// for any other message. The hash is stored, and so must never change.
fn stream_identity(properties: &BasicProperties, body: &[u8]) -> Option<i64> {
    (offset_of(properties) == Some(0)).then(|| {
        let id = properties.message_id().as_ref().map_or("", |id| id.as_str());
        let timestamp = properties.timestamp().unwrap_or_default().to_le_bytes();
        stable_hash([id.as_bytes(), &timestamp, body]) as i64
    })
}

/// Whether `stream` is surely the one with this identity, or has dropped its first message by now.
pub(super) async fn is_same_stream(
    connection: &Connection,
    stream: &str,
    identity: Option<i64>,
) -> lapin::Result<bool> {
    Ok(first_message(connection, stream, "first").await?.is_some_and(|first| {
        stream_identity(&first.properties, &first.data).is_none_or(|found| Some(found) == identity)
    }))
}

/// The offset at which a stream's last chunk starts, unless the stream is empty. A chunk is the
/// batch in which the broker stores and reads messages; AMQP has no way to ask where it ends.
pub(super) async fn last_chunk(
    connection: &Connection,
    stream: &str,
) -> lapin::Result<Option<i64>> {
    let first = first_message(connection, stream, "last").await?;
    Ok(first.and_then(|delivery| offset_of(&delivery.properties)))
}

async fn first_message(
    connection: &Connection,
    stream: &str,
    from: &str,
) -> lapin::Result<Option<Delivery>> {
    let mut deliveries = peek(connection, stream, from).await?;
    tokio::time::timeout(EMPTY_AFTER, deliveries.next()).await.ok().flatten().transpose()
}

/// Consumes on a channel of its own, which closes when the consumer is dropped.
pub(super) async fn peek(
    connection: &Connection,
    queue: &str,
    from: &str,
) -> lapin::Result<Consumer> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(1, Default::default()).await?;
    let arguments = starting_at(AMQPValue::LongString(from.into()));
    channel.basic_consume(queue.into(), "".into(), Default::default(), arguments).await
}

fn starting_at(offset: AMQPValue) -> FieldTable {
    std::collections::BTreeMap::from([(STREAM_OFFSET.into(), offset)]).into()
}
