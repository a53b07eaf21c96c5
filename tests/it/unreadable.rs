//! Messages that RabbitMQ accepts but lapin cannot parse.

use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Connection};
use lapin_outbox::{Archiver, Broker, Consumer, Reason, ReliablePublisher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

on_both!(
    the_archiver_keeps_each_unreadable_message_once_with_its_raw_bytes,
    a_consumer_dead_letters_each_unreadable_message_and_handles_the_rest_once,
    on_the_callers_own_connection_an_unreadable_message_takes_no_other_with_it,
);

const HEADERS: u16 = 1 << 13;
const CORRELATION_ID: u16 = 1 << 10;
const MESSAGE_ID: u16 = 1 << 7;

fn short(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Wire properties with a message id, after the properties that `flags` announces.
fn properties(flags: u16, before_id: &[u8], id: &[u8]) -> Vec<u8> {
    [&(flags | MESSAGE_ID).to_be_bytes(), before_id, &short(id)].concat()
}

/// An AMQP client that sends any bytes, which lapin would refuse to.
struct RawClient(TcpStream);

impl RawClient {
    async fn connect(url: &str) -> Self {
        let AMQPUri { authority, vhost, .. } = url.parse().unwrap();
        let mut client = Self(TcpStream::connect((authority.host, authority.port)).await.unwrap());
        client.0.write_all(b"AMQP\0\0\x09\x01").await.unwrap();
        client.read_frame().await;
        let login = format!("\0{}\0{}", authority.userinfo.username, authority.userinfo.password);
        let start_ok = [long(b""), short(b"PLAIN"), long(login.as_bytes()), short(b"en_US")];
        client.method(0, [10, 11], &start_ok.concat()).await;
        let tune = client.read_frame().await;
        client.method(0, [10, 31], &tune[4..]).await;
        client.method(0, [10, 40], &[short(vhost.as_bytes()), vec![0, 0]].concat()).await;
        client.read_frame().await;
        client.method(1, [20, 10], &[0]).await;
        client.read_frame().await;
        client.method(1, [85, 10], &[0]).await;
        client.read_frame().await;
        client
    }

    async fn read_frame(&mut self) -> Vec<u8> {
        self.0.read_exact(&mut [0; 3]).await.unwrap();
        let mut payload = vec![0; self.0.read_u32().await.unwrap() as usize + 1];
        self.0.read_exact(&mut payload).await.unwrap();
        payload.pop();
        payload
    }

    async fn frame(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        let frame = [&[kind, 0, channel], &long(payload)[..], &[0xce]].concat();
        self.0.write_all(&frame).await.unwrap();
    }

    async fn method(&mut self, channel: u8, [class, method]: [u8; 2], arguments: &[u8]) {
        self.frame(1, channel, &[&[0, class, 0, method], arguments].concat()).await;
    }

    /// Returns once the broker has confirmed the message.
    async fn publish(&mut self, exchange: &str, key: &[u8], properties: &[u8], body: &[u8]) {
        let publish = [vec![0, 0], short(exchange.as_bytes()), short(key), vec![0]];
        self.method(1, [60, 40], &publish.concat()).await;
        let size = (body.len() as u64).to_be_bytes();
        self.frame(2, 1, &[&[0, 60, 0, 0], &size[..], properties].concat()).await;
        for chunk in body.chunks(100_000) {
            self.frame(3, 1, chunk).await;
        }
        assert_eq!(self.read_frame().await[..4], [0, 60, 0, 80], "the broker did not ack");
    }
}

/// Each is its message id, its routing key and its wire properties.
fn unreadable_messages() -> [(&'static str, &'static [u8], Vec<u8>); 5] {
    let field = |name: &[u8], table: &[u8]| [&short(name)[..], b"F", &long(table)].concat();
    let deep = (0..100).fold(Vec::new(), |inner, _| field(b"deeper", &inner));
    [
        ("property", b"k", properties(CORRELATION_ID, &short(b"\xff"), b"property")),
        ("name", b"k", properties(HEADERS, &long(&field(b"\xff", b"")), b"name")),
        ("deep", b"k", properties(HEADERS, &long(&deep), b"deep")),
        ("key", b"k\xff", properties(0, b"", b"key")),
        ("", b"k", properties(0, b"", b"\xff")),
    ]
}

/// Spans several frames.
fn large_body() -> Vec<u8> {
    (0..300_000_u32).map(|n| n as u8).collect()
}

/// Fills the queue `q` with the good messages 0 to 59, and the unreadable messages among them.
pub async fn fill(w: &Rabbit) {
    w.bind("q", &w.name, "#").await;
    let mut client = RawClient::connect(&w.url).await;
    let mut unreadable = unreadable_messages().into_iter();
    for id in 0..60 {
        if id % 10 == 5
            && let Some((_, key, properties)) = unreadable.next()
        {
            client.publish(&w.name, key, &properties, &large_body()).await;
        }
        let good = properties(0, b"", id.to_string().as_bytes());
        client.publish(&w.name, b"k", &good, b"good").await;
    }
}

/// Checks the dead letters for what [`fill`] sent, and returns the ids of any other dead letters.
pub async fn check_letters<DB: TestDb>(w: &World<DB>) -> Vec<String> {
    let (invalid, others): (Vec<_>, Vec<_>) =
        w.dead().await.into_iter().partition(|letter| letter.reason == Reason::Invalid);
    assert_eq!(invalid.len(), unreadable_messages().len());
    for (letter, (id, key, properties)) in invalid.iter().zip(unreadable_messages()) {
        assert!(letter.message.body() == large_body(), "the body of {id:?} changed");
        assert!(id.is_empty() || letter.message.id() == id, "{letter:?}");
        if key == b"k" {
            // A quorum queue may add a header of its own, so only the end is sure to be the same.
            let stored = letter.unreadable_properties.as_ref().expect(id);
            assert!(stored.ends_with(&properties[properties.len().saturating_sub(2)..]));
            assert!(stored.len() >= properties.len());
        } else {
            assert!(letter.detail.contains("6bff"), "{}", letter.detail);
        }
    }
    others.iter().map(|letter| letter.message.id().to_owned()).collect()
}

async fn the_archiver_keeps_each_unreadable_message_once_with_its_raw_bytes<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    fill(w).await;
    let archiver = Archiver::new(w.outbox.clone(), Broker::url(&w.url).unwrap(), w.named("q"));
    archiver.run_until_empty().await.unwrap();
    assert_each_once(&check_letters(w).await, &numbered(0..60));
    let stored: Vec<_> =
        w.dead().await.into_iter().filter_map(|letter| letter.unreadable_properties).collect();
    let sent = unreadable_messages().into_iter().filter(|(id, ..)| *id != "key");
    assert_eq!(stored, sent.map(|(.., properties)| properties).collect::<Vec<_>>());
    assert_eq!(w.depth("q").await, 0);
}

async fn a_consumer_dead_letters_each_unreadable_message_and_handles_the_rest_once<DB: TestDb>(
    w: &World<DB>,
) {
    w.quorum_queue("q").await;
    fill(w).await;
    let builder = Consumer::builder(w.start().await, w.named("q")).concurrency(1);
    let consumer = builder.start_without_inbox(async |_| Ok(())).await.unwrap();
    until("all are settled", async || w.stats().await.dead == 5 && consumer.health().handled >= 60)
        .await;
    assert_eq!((check_letters(w).await, consumer.health().handled), (vec![], 60));
}

async fn on_the_callers_own_connection_an_unreadable_message_takes_no_other_with_it<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue_with("q", [("x-queue-type", text("quorum")), ("x-delivery-limit", 3.into())]).await;
    let proxy = w.proxy().await;
    proxy.set(|faults| faults.garble = true);
    let unreadable = BasicProperties::default().with_correlation_id("GARBLED".into());
    let messages = [w.message("q", 999).with_properties(unreadable)]
        .into_iter()
        .chain(w.messages("q", 0..100));
    w.enqueue(messages.map(|message| message.with_ordering_key("in order"))).await;
    let broker = Broker::connect_with({
        let url = proxy.url.clone();
        move || {
            let url = url.clone();
            async move { Connection::connect(&url, Default::default()).await }
        }
    });
    let relay = connected(ReliablePublisher::builder(w.outbox.clone(), broker)).await;
    w.drained().await;
    let consumer = Consumer::builder(relay, w.named("q")).start(|_, _| Box::pin(async { Ok(()) }));
    let consumer = consumer.await.unwrap();
    until("the rest is handled", async || consumer.health().handled == 100).await;
}
