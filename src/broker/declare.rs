//! Declares a topology.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::{Connection, ErrorKind, ExchangeKind};

use super::Broker;
use super::connect::{Dialer, answer};
use crate::error::Error;
use crate::topology::{Binding, Declaration, Topology, table};
use crate::util::text;

impl Broker {
    /// Connects once and declares `topology`, for a deployment step. What exists already with the
    /// same arguments is left as it is.
    ///
    /// An error, or cancelling, leaves part of it declared; run it again for the rest.
    pub async fn declare(&self, topology: &Topology) -> Result<(), Error> {
        topology.check()?;
        let connected = Dialer::new(self.clone(), Default::default()).dial().await;
        let connected = connected.map_err(Error::Broker)?;
        let declared = declare(&connected.connection, topology).await;
        connected.close().await;
        declared
    }
}

/// One step, whose refusal names `what` it was about.
async fn step<T>(what: String, call: impl Future<Output = lapin::Result<T>>) -> Result<T, Error> {
    answer(async { Ok::<_, lapin::Error>(call.await) }).await.map_err(Error::Broker)?.map_err(
        |error| match error.kind() {
            ErrorKind::ProtocolError(cause) if cause.get_id() != 320 => {
                Error::TopologyRefused { what, detail: text::clean(cause.get_message()) }
            }
            _ => Error::Broker(text::clean(error)),
        },
    )
}

/// `topology` must have passed its check.
pub(super) async fn declare(connection: &Connection, topology: &Topology) -> Result<(), Error> {
    if topology.is_empty() {
        return Ok(());
    }
    let channel = answer(connection.create_channel()).await.map_err(Error::Broker)?;
    for exchange in &topology.exchanges {
        let Declaration { ref name, durable, auto_delete, ref arguments, .. } =
            exchange.declaration;
        let (kind, internal) = (ExchangeKind::Custom(exchange.kind.clone()), exchange.internal);
        let options =
            ExchangeDeclareOptions { durable, auto_delete, internal, ..Default::default() };
        let call = channel.exchange_declare(name.as_str().into(), kind, options, table(arguments));
        step(format!("exchange {name:?}"), call).await?;
    }
    for queue in &topology.queues {
        let Declaration { ref name, durable, auto_delete, ref arguments, .. } = queue.declaration;
        let options = QueueDeclareOptions { durable, auto_delete, ..Default::default() };
        let call = channel.queue_declare(name.as_str().into(), options, table(arguments));
        step(format!("queue {name:?}"), call).await?;
    }
    for Binding { source, destination, to_queue, routing_key, arguments } in &topology.bindings {
        let what = format!("the binding of {destination:?} to {source:?}");
        let [to, from, key] = [destination, source, routing_key].map(|text| text.as_str().into());
        let arguments = table(arguments);
        if *to_queue {
            step(what, channel.queue_bind(to, from, key, Default::default(), arguments)).await?;
        } else {
            step(what, channel.exchange_bind(to, from, key, Default::default(), arguments)).await?;
        }
    }
    answer(channel.close(200, "declared".into())).await.map_err(Error::Broker)
}
