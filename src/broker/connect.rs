//! Opens connections that can be aborted.

use std::net::Shutdown;
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use parking_lot::Mutex;
use socket2::SockRef;

use super::declare::declare;
use super::{Broker, Source, address};
use crate::error::BoxError;
use crate::topology::Topology;
use crate::util::text;
use crate::util::user_code::guarded;

/// For a connect, it covers the AMQP handshake too, which lapin's own timeout leaves out.
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);
/// A connection that lasted this long was not flapping.
pub(super) const STEADY: Duration = Duration::from_secs(5);
/// How long the broker has to answer a goodbye.
const GOODBYE: Duration = Duration::from_secs(1);

/// A connection that ends when it is dropped.
pub(crate) struct Connected {
    pub(crate) connection: Connection,
    _socket: Arc<Socket>,
}

impl Connected {
    /// Says goodbye, so that the broker reads all that was sent. Dropping it just hangs up.
    pub(super) async fn close(&self) {
        let _ = tokio::time::timeout(GOODBYE, self.connection.close(200, "shut down".into())).await;
    }
}

/// A second handle on a connection's socket. lapin has no abort: a connection dropped while the
/// broker is silent or blocked would keep its thread, and send its queued messages much later.
#[derive(Default)]
struct Socket(Mutex<Option<socket2::Socket>>);

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(socket) = self.0.get_mut() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Connects again and again, to each URL in turn, and waits longer while that does not help.
pub(crate) struct Dialer {
    broker: Broker,
    topology: Arc<Topology>,
    next_url: usize,
    /// Tries since a connection last proved itself.
    tries: usize,
}

impl Dialer {
    pub(crate) fn new(broker: Broker, topology: Arc<Topology>) -> Self {
        Self { broker, topology, next_url: 0, tries: 0 }
    }

    /// The last connection did some good, so the next try need not wait.
    pub(crate) fn reset(&mut self) {
        self.tries = 0;
    }

    /// The next try, which also declares the topology. It fails with a line fit for logs and health.
    pub(crate) fn dial(&mut self) -> impl Future<Output = Result<Connected, String>> + use<> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(2))
            .with_jitter()
            .without_max_times();
        let wait = self.tries.checked_sub(1).and_then(|tries| backoff.build().nth(tries.min(16)));
        let (source, topology, first) =
            (self.broker.0.clone(), self.topology.clone(), self.next_url);
        self.tries += 1;
        self.next_url += 1;
        async move {
            if let Some(wait) = wait {
                tokio::time::sleep(wait).await;
            }
            let connected = connect(source, first).await?;
            if let Err(error) = declare(&connected.connection, &topology).await {
                connected.close().await;
                return Err(text::clean(error));
            }
            Ok(connected)
        }
    }
}

/// Tries each URL once, beginning with number `first`.
async fn connect(source: Source, first: usize) -> Result<Connected, String> {
    match source {
        Source::Custom(connect) => {
            let connection = answer(async { connect().await }).await?;
            Ok(Connected { connection, _socket: Arc::default() })
        }
        Source::Urls(uris, tls) => {
            let mut failures = Vec::new();
            for uri in uris.iter().cycle().skip(first % uris.len()).take(uris.len()) {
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

/// The broker's answer to `call`, in time, or a line that says why there is none.
pub(super) async fn answer<T, E: std::fmt::Display>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, String> {
    guarded(ANSWER_DEADLINE, call).await.map_err(text::clean)?.map_err(text::clean)
}

async fn open(uri: AMQPUri, tls: Arc<OwnedTLSConfig>) -> Result<Connected, BoxError> {
    let socket = Arc::<Socket>::default();
    let slot = Arc::downgrade(&socket);
    let properties = ConnectionProperties::default().with_connection_name("lapin-outbox".into());
    let connection = Connection::connector(
        uri,
        lapin::runtime::default_runtime()?,
        async move |uri, runtime| {
            let host = &uri.authority.host;
            let address = runtime.to_socket_addrs((host.clone(), uri.authority.port));
            let stream = AsyncTcpStream::connect(&runtime, address).await?;
            if let (AsyncTcpStream::Plain(tcp), Some(socket)) = (&stream, Weak::upgrade(&slot)) {
                *socket.0.lock() = Some(SockRef::from(tcp.get_ref()).try_clone()?);
            }
            Ok(match uri.scheme {
                AMQPScheme::AMQP => stream,
                AMQPScheme::AMQPS => stream.into_tls(host, OwnedTLSConfig::as_ref(&tls)).await?,
            })
        },
        properties,
    );
    Ok(Connected { connection: connection.await?, _socket: socket })
}
