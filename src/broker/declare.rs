//! Declares one part of a topology, or the whole of it up to the first refusal.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, ExchangeKind};

use super::Broker;
use super::connect::{ANSWER_DEADLINE, connect, refusal, refused_argument};
use crate::error::Error;
use crate::topology::part::Part;
use crate::topology::{Binding, DELIVERY_LIMIT, Declaration, Exchange, Queue, Topology, table};
use crate::util::text;
use crate::util::user_code::guarded;

impl Broker {
    /// Connects once and declares `topology`, for a deployment step. What exists already with the
    /// same arguments is left as it is.
    ///
    /// An error, or cancelling, leaves part of it declared; run it again for the rest.
    pub async fn declare(&self, topology: &Topology) -> Result<(), Error> {
        topology.check()?;
        let connected = connect(self, 0).await.map_err(Error::Broker)?;
        let declared = declare_all(&connected.connection, topology).await;
        connected.close().await;
        declared
    }
}

async fn declare_all(connection: &Connection, topology: &Topology) -> Result<(), Error> {
    let mut channel = None;
    for part in topology.parts() {
        let declared = guarded(ANSWER_DEADLINE, declare(connection, channel, topology, part)).await;
        let declared = declared.map_err(|mishap| {
            Error::Broker(text::clean(format_args!("{}: {mishap}", topology.describe(part))))
        })?;
        channel = Some(declared.map_err(|error| explain(topology, part, &error))?);
    }
    Ok(())
}

/// The error for a part that could not be declared.
pub(super) fn explain(topology: &Topology, part: Part, error: &lapin::Error) -> Error {
    match refusal(error) {
        Some((_, said)) => {
            Error::TopologyRefused { what: topology.describe(part), detail: text::clean(said) }
        }
        None => Error::Broker(text::clean(error)),
    }
}

/// Declares one part of a topology that has passed its check, with no deadline. Uses `channel`, or
/// opens one, and returns a channel for the next part. A refusal closes the channel.
pub(super) async fn declare(
    connection: &Connection,
    channel: Option<Channel>,
    topology: &Topology,
    part: Part,
) -> lapin::Result<Channel> {
    let channel = match channel {
        Some(channel) => channel,
        None => connection.create_channel().await?,
    };
    match part {
        Part::Exchange(index) => declare_exchange(&channel, &topology.exchanges[index]).await?,
        Part::Queue(index) => {
            return declare_queue(connection, channel, &topology.queues[index]).await;
        }
        Part::Binding(index) => bind(&channel, &topology.bindings[index]).await?,
    }
    Ok(channel)
}

async fn declare_exchange(channel: &Channel, exchange: &Exchange) -> lapin::Result<()> {
    let Declaration { ref name, durable, auto_delete, ref arguments } = exchange.declaration;
    let (kind, internal) = (ExchangeKind::Custom(exchange.kind.clone()), exchange.internal);
    let options = ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
    channel.exchange_declare(name.as_str().into(), kind, options, table(arguments)).await
}

async fn declare_queue(
    connection: &Connection,
    mut channel: Channel,
    queue: &Queue,
) -> lapin::Result<Channel> {
    let Declaration { ref name, durable, auto_delete, ref arguments } = queue.declaration;
    let options = QueueDeclareOptions { durable, auto_delete, ..Default::default() };
    if let Some(preferred) = queue.arguments_if_new() {
        match channel.queue_declare(name.as_str().into(), options, table(&preferred)).await {
            // The queue exists without the argument. The caller never asked for the argument, so
            // that is no clash.
            Err(error) if refused_argument(DELIVERY_LIMIT, &error) => {
                channel = connection.create_channel().await?;
            }
            declared => return declared.map(|_| channel),
        }
    }
    channel.queue_declare(name.as_str().into(), options, table(arguments)).await?;
    Ok(channel)
}

async fn bind(channel: &Channel, binding: &Binding) -> lapin::Result<()> {
    let Binding { source, destination, to_queue, routing_key, arguments } = binding;
    let [to, from, key] = [destination, source, routing_key].map(|text| text.as_str().into());
    if *to_queue {
        channel.queue_bind(to, from, key, Default::default(), table(arguments)).await
    } else {
        channel.exchange_bind(to, from, key, Default::default(), table(arguments)).await
    }
}
