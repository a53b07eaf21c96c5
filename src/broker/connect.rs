//! Opens connections that can be aborted.

use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_rs::Runtime;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties, ErrorKind};
use parking_lot::Mutex;
use socket2::SockRef;

use super::byte_budget::ByteBudget;
use super::unreadable::{self, FilteredStream, Replaced};
use super::{Broker, Source, address};
use crate::error::BoxError;
use crate::util::backoff::doubling;
use crate::util::text;
use crate::util::user_code::guarded;

/// How long the broker has to answer a request; lapin sets no limit. For a connect, this covers the
/// AMQP handshake too.
pub(super) const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
/// How long the broker has to answer `connection.close`. Short, because a shutdown waits for it.
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);

/// AMQP reply code: the broker is shutting down, or an operator closed the connection.
pub(super) const CONNECTION_FORCED: u16 = 320;
/// AMQP reply code: the user lacks a permission.
pub(super) const ACCESS_REFUSED: u16 = 403;
/// AMQP reply code: there is no such exchange or queue.
pub(super) const NOT_FOUND: u16 = 404;
/// AMQP reply code: an argument is invalid, or differs from what exists.
pub(super) const PRECONDITION_FAILED: u16 = 406;

/// A connection that ends when it is dropped.
pub(super) struct Connected {
    pub(super) connection: Connection,
    /// Always empty for [`Broker::connect_with`], whose bytes this crate never sees.
    pub(super) replaced: Replaced,
    /// Has no effect for [`Broker::connect_with`], for the same reason.
    pub(super) budget: ByteBudget,
    _socket: Arc<Socket>,
}

impl Drop for Connected {
    fn drop(&mut self) {
        // A stalled stream would not see that its socket has been shut down.
        self.budget.discard_deliveries();
    }
}

impl Connected {
    /// Closes with AMQP's handshake, and returns whether the broker answered. If so, the broker has
    /// read all that was sent. Dropping the connection instead only closes the socket.
    pub(super) async fn close(&self) -> bool {
        self.budget.discard_deliveries();
        let closing = self.connection.close(REPLY_SUCCESS, "shut down".into());
        matches!(tokio::time::timeout(CLOSE_DEADLINE, closing).await, Ok(Ok(())))
    }

    pub(super) fn virtual_host(&self) -> String {
        self.connection.status().vhost().to_string()
    }
}

/// A second handle on a connection's socket, which shuts the socket down when dropped. lapin has no
/// abort: a connection dropped while the broker is silent or blocked would keep its thread, and
/// send its queued messages much later.
#[derive(Default)]
struct Socket(Mutex<Option<socket2::Socket>>);

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(socket) = self.0.get_mut() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Waits before asking the broker again, after this many failures in a row.
pub(super) async fn back_off(failures: usize) {
    // From 50 ms, so that a blip costs little, to 2 s, so that a recovery is soon noticed.
    const WAITS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
    if failures > 0 {
        let wait = doubling(WAITS, failures.try_into().unwrap_or(u32::MAX));
        // Jitter keeps many processes from coming back at the same moment.
        tokio::time::sleep(wait.mul_f64(1.0 + fastrand::f64())).await;
    }
}

/// Tries each URL once, beginning with number `first_url`. The error is fit for logs and health.
pub(super) async fn connect(broker: &Broker, first_url: usize) -> Result<Connected, String> {
    match &broker.0 {
        Source::Custom(connect) => {
            let connection = answer(async { connect().await }).await?;
            let (replaced, budget, _socket) = Default::default();
            Ok(Connected { connection, replaced, budget, _socket })
        }
        Source::Urls(uris, tls) => {
            let mut failures = Vec::new();
            for uri in uris.iter().cycle().skip(first_url % uris.len()).take(uris.len()) {
                match answer(open(uri.clone(), tls.clone())).await {
                    Ok(connected) => return Ok(connected),
                    Err(why) => failures.push(format!("{}: {why}", address(uri))),
                }
            }
            failures.sort();
            Err(text::clean(failures.join("; ")))
        }
    }
}

/// The broker's answer to `call`, within the deadline, or a line that says why there is none.
pub(super) async fn answer<T, E: std::fmt::Display>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, String> {
    guarded(ANSWER_DEADLINE, call).await.map_err(text::clean)?.map_err(text::clean)
}

/// The reply code and text with which the broker refused a request. `None` if the request failed
/// for a reason that has nothing to do with the request, such as a lost connection.
pub(super) fn refusal(error: &lapin::Error) -> Option<(u16, &str)> {
    let ErrorKind::ProtocolError(cause) = error.kind() else { return None };
    (cause.get_id() != CONNECTION_FORCED).then(|| (cause.get_id(), cause.get_message().as_str()))
}

/// Whether the broker refused a request with this reply code.
pub(super) fn refused_with(code: u16, error: &lapin::Error) -> bool {
    refusal(error).is_some_and(|(refused, _)| refused == code)
}

/// Whether the broker refused a request because of this argument.
pub(super) fn refused_argument(name: &str, error: &lapin::Error) -> bool {
    let named = |said: &str| said.contains(&format!("arg '{name}'"));
    refusal(error).is_some_and(|(code, said)| code == PRECONDITION_FAILED && named(said))
}

async fn open(uri: AMQPUri, tls: Arc<OwnedTLSConfig>) -> Result<Connected, BoxError> {
    let (socket, replaced) = (Arc::<Socket>::default(), Replaced::default());
    let (slot, for_filter) = (Arc::downgrade(&socket), replaced.clone());
    let budget = ByteBudget::default();
    let filter_budget = budget.clone();
    let properties = ConnectionProperties::default().with_connection_name("lapin-outbox".into());
    let runtime = Runtime::tokio_current();
    let connection = Connection::connector(
        uri,
        unreadable::runtime(),
        async move |uri, _| {
            let host = &uri.authority.host;
            let address = runtime.to_socket_addrs((host.clone(), uri.authority.port));
            let stream = AsyncTcpStream::connect(&runtime, address).await?;
            if let (AsyncTcpStream::Plain(tcp), Some(socket)) = (&stream, Weak::upgrade(&slot)) {
                *socket.0.lock() = Some(SockRef::from(tcp.get_ref()).try_clone()?);
            }
            let transport = match uri.scheme {
                AMQPScheme::AMQP => stream,
                AMQPScheme::AMQPS => stream.into_tls(host, OwnedTLSConfig::as_ref(&tls)).await?,
            };
            // `Plain` means only that lapin adds no TLS of its own on top.
            let filtered =
                FilteredStream::new(transport, for_filter.clone(), filter_budget.clone());
            Ok(AsyncTcpStream::Plain(filtered))
        },
        properties,
    );
    Ok(Connected { connection: connection.await?, replaced, budget, _socket: socket })
}
