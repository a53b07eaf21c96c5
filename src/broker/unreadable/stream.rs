//! Puts the frame filter between a socket and lapin.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::{DummyIO, RuntimeParts};
use async_rs::{Runtime, Tokio};
use bytes::{Buf, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;
use lapin::AsyncTcpStream;
use lapin::protocol::constants::{FRAME_END, FRAME_HEARTBEAT};

use super::Replaced;
use super::filter::FrameFilter;
use crate::broker::byte_budget::ByteBudget;

/// A heartbeat frame: its type, channel 0, and an empty payload.
const HEARTBEAT: [u8; 8] = [FRAME_HEARTBEAT, 0, 0, 0, 0, 0, 0, FRAME_END];

/// A TCP or TLS stream.
type Transport = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

/// A stream whose incoming frames lapin can always parse, and which stalls while the
/// [`ByteBudget`] is exceeded. Writes go straight through.
pub(crate) struct FilteredStream {
    transport: Transport,
    filter: FrameFilter,
    /// Filtered bytes that lapin has yet to read.
    output: BytesMut,
    stall: Option<Stall>,
}

/// The state of a stream that is not reading from its socket.
struct Stall {
    /// Bytes from the last read that the filter has not taken.
    unfiltered: Vec<u8>,
    /// Wakes lapin's reading side.
    reader: Waker,
}

impl FilteredStream {
    pub(in crate::broker) fn new(
        transport: Transport,
        replaced: Replaced,
        budget: ByteBudget,
    ) -> Self {
        let filter = FrameFilter::new(replaced, budget);
        Self { transport, filter, output: BytesMut::new(), stall: None }
    }

    /// During a stall the broker's heartbeats are out of reach, so answers each write with one.
    /// lapin writes at least twice per heartbeat interval, so no timer is needed. A connection that
    /// the broker has closed still shows, as a write that fails.
    fn answer_with_heartbeat(&mut self, written: &Poll<io::Result<usize>>) {
        if let (Some(stall), Poll::Ready(Ok(1..))) = (&self.stall, written) {
            self.output.extend_from_slice(&HEARTBEAT);
            stall.reader.wake_by_ref();
        }
    }
}

impl AsyncRead for FilteredStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { transport, filter, output, stall } = self.get_mut();
        let mut feed = |input: &[u8], output: &mut BytesMut, reader: &Waker| {
            let rest = filter.feed(input, output, reader)?;
            Some(Stall { unfiltered: rest.to_vec(), reader: reader.clone() })
        };
        while output.is_empty() {
            if let Some(Stall { unfiltered, .. }) = stall.take() {
                *stall = feed(&unfiltered, output, cx.waker());
                if stall.is_some() && output.is_empty() {
                    return Poll::Pending;
                }
                continue;
            }
            let read = ready!(Pin::new(&mut *transport).poll_read(cx, buffer))?;
            if read == 0 {
                return Poll::Ready(Ok(0));
            }
            *stall = feed(&buffer[..read], output, cx.waker());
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
        let written = Pin::new(&mut self.transport).poll_write(cx, bytes);
        self.answer_with_heartbeat(&written);
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.transport).poll_write_vectored(cx, slices);
        self.answer_with_heartbeat(&written);
        written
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
