//! Puts the frame filter between a socket and lapin.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::{DummyIO, RuntimeParts};
use async_rs::{Runtime, Tokio};
use bytes::{Buf, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::AsyncTcpStream;

use super::Replaced;
use super::filter::FrameFilter;

/// A TCP or TLS stream.
type Transport = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

/// A stream whose incoming frames lapin can always parse. Writes go straight through.
pub(crate) struct FilteredStream {
    transport: Transport,
    filter: FrameFilter,
    /// Filtered bytes that lapin has yet to read.
    output: BytesMut,
}

impl FilteredStream {
    pub(in crate::broker) fn new(transport: Transport, replaced: Replaced) -> Self {
        Self { transport, filter: FrameFilter::new(replaced), output: BytesMut::new() }
    }
}

impl AsyncRead for FilteredStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { transport, filter, output } = self.get_mut();
        while output.is_empty() {
            let read = ready!(Pin::new(&mut *transport).poll_read(cx, buffer))?;
            if read == 0 {
                return Poll::Ready(Ok(0));
            }
            filter.feed(&buffer[..read], output);
        }
        let length = output.len().min(buffer.len());
        output.copy_to_slice(&mut buffer[..length]);
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for FilteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write_vectored(cx, slices)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_close(cx)
    }
}

/// The current tokio runtime, in a form that lets lapin accept a [`FilteredStream`].
pub(crate) fn runtime() -> Runtime<RuntimeParts<Tokio, FilteredReactor>> {
    Runtime::new(RuntimeParts::new(Tokio::current(), FilteredReactor(Tokio::current())))
}

/// lapin takes only the stream type that its reactor names. This reactor names [`FilteredStream`]
/// and provides timers. It opens no sockets: the connector does that, since TLS must come first.
#[derive(Clone, Debug)]
pub(crate) struct FilteredReactor(Tokio);

impl Reactor for FilteredReactor {
    type TcpStream = FilteredStream;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<DummyIO, _>(io::ErrorKind::Unsupported.into())
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<FilteredStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
