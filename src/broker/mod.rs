//! The only code that drives lapin.

mod byte_budget;
mod channel;
mod connect;
mod declare;
mod declarer;
mod dialer;
pub(crate) mod link;
pub(crate) mod queue_kind;
mod replay;
mod returns;
pub(crate) mod stream_offset;
pub(crate) mod subscription;
#[cfg(feature = "rustls")]
mod tls;
mod unreadable;
pub(crate) mod verdict;

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use lapin::Connection;
use lapin::tcp::OwnedTLSConfig;
use lapin::uri::{AMQPScheme, AMQPUri};

use crate::error::{BoxError, ConfigError};

/// In seconds. With the broker's default, noticing a dead peer takes over two minutes.
const HEARTBEAT: u16 = 10;

type Connect = dyn Fn() -> BoxFuture<'static, Result<Connection, BoxError>> + Send + Sync;

/// How to reach RabbitMQ. Making one does not connect.
///
/// ```
/// use lapin_outbox::Broker;
///
/// let one = Broker::url("amqp://app:secret@localhost:5672/%2f")?;
/// let cluster = Broker::urls(["amqp://rabbit-1", "amqp://rabbit-2", "amqp://rabbit-3"])?;
/// # Ok::<(), lapin_outbox::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Broker(Source);

#[derive(Clone)]
enum Source {
    Urls(Arc<[AMQPUri]>, Arc<OwnedTLSConfig>),
    Custom(Arc<Connect>),
}

impl Broker {
    /// One broker, by its `amqp://` or `amqps://` URL. The heartbeat is 10 s unless the URL sets
    /// `?heartbeat=`. With no path, or only a slash, the virtual host is `/`.
    pub fn url(url: impl AsRef<str>) -> Result<Self, ConfigError> {
        Self::urls([url])
    }

    /// The nodes of one cluster, tried in turn until one answers. Every URL must name the same
    /// virtual host.
    pub fn urls(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let uris = urls.into_iter().map(|url| parse(url.as_ref()));
        let uris = uris.collect::<Result<Arc<[_]>, _>>()?;
        ConfigError::unless(!uris.is_empty(), "urls", "at least one URL")?;
        if let Some([first, other]) = uris.array_windows().find(|[a, b]| a.vhost != b.vhost) {
            let (first, other) = (first.vhost.clone(), other.vhost.clone());
            return Err(ConfigError::VirtualHostsDiffer { first, other });
        }
        Ok(Self(Source::Urls(uris, Arc::default())))
    }

    /// Calls `connect` for each new connection: for your own TLS, or a token that expires.
    ///
    /// Ask for a heartbeat of about 10 s, and leave lapin's auto-recovery off. lapin cannot abort
    /// a connection, so one made this way keeps its thread for as long as a silent or blocked
    /// broker keeps the socket open.
    ///
    /// A message that lapin cannot parse closes such a connection, and so cannot be made a dead
    /// letter. Prefer [`url`](Self::url) for consuming what other clients publish.
    ///
    /// ```
    /// use lapin_outbox::Broker;
    /// use lapin_outbox::lapin::{Connection, ConnectionProperties};
    ///
    /// let broker = Broker::connect_with(|| async {
    ///     Connection::connect("amqp://localhost?heartbeat=10", ConnectionProperties::default()).await
    /// });
    /// ```
    pub fn connect_with<F, E>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Connection, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Source::Custom(Arc::new(move || {
            let connecting = connect();
            Box::pin(async { connecting.await.map_err(Into::into) })
        })))
    }

    /// The virtual host that the URL names. `None` for [`connect_with`](Self::connect_with).
    ///
    /// ```
    /// let broker = lapin_outbox::Broker::url("amqp://localhost/orders")?;
    /// assert_eq!(broker.virtual_host(), Some("orders"));
    /// # Ok::<(), lapin_outbox::ConfigError>(())
    /// ```
    pub fn virtual_host(&self) -> Option<&str> {
        Some(&self.uris().first()?.vhost)
    }

    fn uris(&self) -> &[AMQPUri] {
        match &self.0 {
            Source::Urls(uris, _) => uris,
            Source::Custom(_) => &[],
        }
    }
}

fn parse(url: &str) -> Result<AMQPUri, ConfigError> {
    let bad = |why: &str| ConfigError::BadUrl(why.to_owned());
    let (_, rest) = url.split_once("://").ok_or(bad("it must start with amqp:// or amqps://"))?;
    // Otherwise the end of such a password would be read, and logged, as the virtual host.
    if rest.split_once(['/', '?', '#']).is_some_and(|(_, path)| path.contains('@')) {
        return Err(bad("percent-encode any / ? or # in the password, and any @ after the host"));
    }
    let mut uri: AMQPUri = url.parse().map_err(ConfigError::BadUrl)?;
    // To lapin a trailing slash names the virtual host "". People who type one mean the default.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    if uri.scheme == AMQPScheme::AMQPS && !cfg!(feature = "rustls") {
        return Err(bad("amqps:// needs the `rustls` feature, or `Broker::connect_with`"));
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT);
    Ok(uri)
}

/// A URL without its credentials.
fn address(uri: &AMQPUri) -> String {
    let (host, port) = (&uri.authority.host, uri.authority.port);
    format!("{}://{host}:{port} (virtual host {:?})", uri.scheme, uri.vhost)
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Urls(uris, _) => {
                let addresses: Vec<_> = uris.iter().map(address).collect();
                write!(f, "Broker({})", addresses.join(", "))
            }
            Source::Custom(_) => f.write_str("Broker(custom)"),
        }
    }
}
