//! A loopback proxy that cuts, silences and delays connections, and tampers with confirms.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

#[derive(Clone, Default)]
pub struct Faults {
    /// Hangs up on everyone, now and when they connect.
    pub down: bool,
    /// Passes nothing on, and closes nothing.
    pub silent: bool,
    /// Drops whatever the client sends.
    pub swallow: bool,
    /// Drops whatever the server sends.
    pub lose_answers: bool,
    /// Drops only the messages that the client publishes.
    pub swallow_messages: bool,
    /// Holds the confirms for routing keys that start so. They follow, in reverse, once it is
    /// unset or no longer matches them.
    pub withhold: Option<&'static str>,
    /// Makes each `GARBLED` that the client sends invalid UTF-8.
    pub garble: bool,
    /// In each direction.
    pub delay: Duration,
}

#[derive(Clone, Default)]
pub struct Seen {
    pub connections: usize,
    pub open_connections: usize,
    pub channels: usize,
    pub publishes: usize,
    pub withheld: usize,
}

pub struct Proxy {
    /// The target's URL, with the proxy's address in it.
    pub url: String,
    shared: Arc<Shared>,
    listening: AbortHandle,
}

struct Shared {
    target: String,
    amqp: bool,
    faults: watch::Sender<Faults>,
    cuts: watch::Sender<()>,
    seen: Mutex<Seen>,
}

/// The `host:port` in a URL, which must name its port.
pub fn address_in(url: &str) -> &str {
    let authority = url.split_once("://").unwrap().1.split(['/', '?']).next().unwrap();
    authority.rsplit('@').next().unwrap()
}

impl Proxy {
    pub async fn amqp(url: &str) -> Self {
        Self::new(&url.parse::<lapin::uri::AMQPUri>().unwrap().to_string(), true).await
    }

    /// For any protocol. It sees no channels or messages.
    pub async fn tcp(url: &str) -> Self {
        Self::new(url, false).await
    }

    async fn new(url: &str, amqp: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (target, (faults, cuts, seen)) = (address_in(url).to_owned(), Default::default());
        let url = url.replace(&target, &listener.local_addr().unwrap().to_string());
        let shared = Arc::new(Shared { target, amqp, faults, cuts, seen });
        let listening = tokio::spawn(shared.clone().listen(listener)).abort_handle();
        Self { url, shared, listening }
    }

    pub fn set(&self, change: impl FnOnce(&mut Faults)) {
        self.shared.faults.send_modify(change);
        if self.shared.faults.borrow().down {
            self.cut();
        }
    }

    pub fn heal(&self) {
        self.set(|faults| *faults = Faults::default());
    }

    /// Hangs up on everyone, once.
    pub fn cut(&self) {
        self.shared.cuts.send_replace(());
    }

    pub fn seen(&self) -> Seen {
        self.shared.seen.lock().clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

/// The routing key of each unconfirmed message, by channel and delivery tag, and the last tag.
type Unconfirmed = Mutex<HashMap<u16, (BTreeMap<u64, String>, u64)>>;
type Queue = mpsc::UnboundedSender<(Instant, Bytes)>;

impl Shared {
    async fn listen(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let (shared, mut cuts) = (self.clone(), self.cuts.subscribe());
            self.seen.lock().connections += 1;
            connections.spawn(async move {
                shared.seen.lock().open_connections += 1;
                if !shared.faults.borrow().down {
                    tokio::select! {
                        _ = shared.serve(client) => {}
                        _ = cuts.changed() => {}
                    }
                }
                shared.seen.lock().open_connections -= 1;
            });
        }
    }

    async fn serve(&self, client: TcpStream) -> io::Result<()> {
        let server = TcpStream::connect(&self.target).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((from_client, to_client), (from_server, to_server)) =
            (client.into_split(), server.into_split());
        let ((up, going_up), (down, going_down)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let unconfirmed = Unconfirmed::default();
        tokio::select! {
            (_, sent) = async { tokio::join!(self.upstream(from_client, up, &unconfirmed), self.write(going_up, to_server)) } => sent,
            (_, sent) = async { tokio::join!(self.downstream(from_server, down, &unconfirmed), self.write(going_down, to_client)) } => sent,
        }
    }

    async fn write(
        &self,
        mut queue: mpsc::UnboundedReceiver<(Instant, Bytes)>,
        to: OwnedWriteHalf,
    ) -> io::Result<()> {
        let (mut faults, mut to) = (self.faults.subscribe(), tokio::io::BufWriter::new(to));
        loop {
            let next = queue.recv().await;
            let delay = faults.wait_for(|faults| !faults.silent).await.unwrap().delay;
            let Some((read_at, bytes)) = next else { return to.flush().await };
            if read_at + delay > Instant::now() {
                to.flush().await?;
                sleep_until(read_at + delay).await;
            }
            to.write_all(&bytes).await?;
            if queue.is_empty() {
                to.flush().await?;
            }
        }
    }

    /// The next frame, or for other protocols whatever has arrived.
    async fn read(&self, from: &mut OwnedReadHalf, buffer: &mut BytesMut) -> Option<Bytes> {
        loop {
            let length = match &buffer[..] {
                any if !self.amqp => any.len().max(1),
                [b'A', ..] => 8,
                [_, _, _, a, b, c, d, ..] => u32::from_be_bytes([*a, *b, *c, *d]) as usize + 8,
                _ => 8,
            };
            if buffer.len() >= length {
                return Some(buffer.split_to(length).freeze());
            }
            buffer.reserve(1 << 16);
            from.read_buf(buffer).await.ok().filter(|read| *read > 0)?;
        }
    }

    /// A method frame's channel, class and method, and its arguments.
    fn method(&self, frame: &Bytes) -> Option<(u16, (u16, u16), Bytes)> {
        let mut rest = (self.amqp && frame[0] == 1).then(|| frame.slice(1..))?;
        let (channel, _size) = (rest.get_u16(), rest.get_u32());
        Some((channel, (rest.get_u16(), rest.get_u16()), rest))
    }

    async fn upstream(&self, mut from: OwnedReadHalf, to: Queue, unconfirmed: &Unconfirmed) {
        let (mut buffer, mut swallowing) = (BytesMut::new(), false);
        while let Some(frame) = self.read(&mut from, &mut buffer).await {
            let faults = self.faults.borrow().clone();
            if let Some((channel, method, mut arguments)) = self.method(&frame) {
                swallowing = method == PUBLISH && faults.swallow_messages;
                self.seen.lock().publishes += usize::from(method == PUBLISH);
                if method == OPEN_CHANNEL {
                    self.seen.lock().channels += 1;
                    unconfirmed.lock().remove(&channel);
                } else if method == PUBLISH && !swallowing {
                    arguments.advance(3 + usize::from(arguments[2]));
                    let key = String::from_utf8_lossy(&arguments[1..=usize::from(arguments[0])]);
                    let mut unconfirmed = unconfirmed.lock();
                    let (keys, tag) = unconfirmed.entry(channel).or_default();
                    *tag += 1;
                    keys.insert(*tag, key.into_owned());
                }
            }
            let marker =
                faults.garble.then(|| frame.windows(7).position(|word| word == b"GARBLED"));
            let frame = match marker.flatten() {
                Some(at) => [&frame[..at], b"\xff", &frame[at + 1..]].concat().into(),
                None => frame,
            };
            if !faults.swallow && (!swallowing || frame[0] == HEARTBEAT) {
                let _ = to.send((Instant::now(), frame));
            }
        }
    }

    async fn downstream(&self, mut from: OwnedReadHalf, to: Queue, unconfirmed: &Unconfirmed) {
        let (mut buffer, mut faults) = (BytesMut::new(), self.faults.subscribe());
        let mut held: Vec<(u16, String, Bytes)> = Vec::new();
        let pass = |frame| drop(to.send((Instant::now(), frame)));
        loop {
            let frame = tokio::select! {
                frame = self.read(&mut from, &mut buffer) => frame,
                _ = faults.changed() => {
                    let withhold = faults.borrow().withhold;
                    let is_free = |key: &str| withhold.is_none_or(|start| !key.starts_with(start));
                    let free: Vec<_> = held.extract_if(.., |(_, key, _)| is_free(key)).collect();
                    free.into_iter().rev().for_each(|(.., confirm)| pass(confirm));
                    continue;
                }
            };
            let Some(frame) = frame else { return };
            match self.method(&frame) {
                _ if faults.borrow().lose_answers => {}
                // One confirm for each message, so that some can be held.
                Some((channel, ACK | NACK, mut arguments)) => {
                    let (last, multiple) = (arguments.get_u64(), arguments[0] & 1 == 1);
                    let mut unconfirmed = unconfirmed.lock();
                    let keys = &mut unconfirmed.entry(channel).or_default().0;
                    let tags = if multiple { 0 } else { last }..=last;
                    for (tag, key) in keys.extract_if(tags, |_, _| true) {
                        let single = [&frame[..11], &tag.to_be_bytes(), &[0, 0xce]].concat().into();
                        if faults.borrow().withhold.is_some_and(|start| key.starts_with(start)) {
                            self.seen.lock().withheld += 1;
                            held.push((channel, key, single));
                        } else {
                            pass(single);
                        }
                    }
                }
                Some((closed, CLOSE_CHANNEL | CHANNEL_CLOSED, _)) => {
                    held.retain(|(channel, ..)| *channel != closed);
                    pass(frame);
                }
                _ => pass(frame),
            }
        }
    }
}

const HEARTBEAT: u8 = 8;
const OPEN_CHANNEL: (u16, u16) = (20, 10);
const CLOSE_CHANNEL: (u16, u16) = (20, 40);
const CHANNEL_CLOSED: (u16, u16) = (20, 41);
const PUBLISH: (u16, u16) = (60, 40);
const ACK: (u16, u16) = (60, 80);
const NACK: (u16, u16) = (60, 120);
