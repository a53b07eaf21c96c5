//! What sets a stream apart from other queues: its offsets.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Connection, Consumer};

use super::connect::refused_argument;

/// The consumer argument that says where to start, and the header with each message's offset.
const STREAM_OFFSET: &str = "x-stream-offset";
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

/// The offset of a message that was delivered from a stream.
pub(crate) fn offset_of(properties: &BasicProperties) -> Option<i64> {
    properties.headers().as_ref()?.inner().get(STREAM_OFFSET)?.as_long_long_int()
}

/// Whether `queue` is a stream. Other queue types refuse the offset, so no message is taken.
pub(super) async fn is_stream(connection: &Connection, queue: &str) -> lapin::Result<bool> {
    match peek(connection, queue, "next").await {
        Ok(_) => Ok(true),
        Err(error) if refused_argument(STREAM_OFFSET, &error) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The offset at which a stream's last chunk starts, unless the stream is empty. A chunk is the
/// batch in which the broker stores and reads messages; AMQP has no way to ask where it ends.
pub(super) async fn last_chunk(
    connection: &Connection,
    stream: &str,
) -> lapin::Result<Option<i64>> {
    let mut deliveries = peek(connection, stream, "last").await?;
    let first = tokio::time::timeout(EMPTY_AFTER, deliveries.next()).await.ok().flatten();
    Ok(first.transpose()?.and_then(|delivery| offset_of(&delivery.properties)))
}

/// Consumes on a channel of its own, which closes when the consumer is dropped.
async fn peek(connection: &Connection, queue: &str, from: &str) -> lapin::Result<Consumer> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(1, Default::default()).await?;
    let arguments = starting_at(AMQPValue::LongString(from.into()));
    channel.basic_consume(queue.into(), "".into(), Default::default(), arguments).await
}

fn starting_at(offset: AMQPValue) -> FieldTable {
    std::collections::BTreeMap::from([(STREAM_OFFSET.into(), offset)]).into()
}
