//! Scratch exchanges, queues and users on a broker, and reading what arrived.

use futures_util::{StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};
use parking_lot::Mutex;
use serde_json::{Value, json};

/// Everything that it makes is named after `name`, which is also a topic exchange.
pub struct Rabbit {
    pub url: String,
    pub name: String,
    pub channel: Channel,
    connection: Connection,
    queues: Mutex<Vec<String>>,
    exchanges: Mutex<Vec<String>>,
    virtual_hosts: Mutex<Vec<String>>,
    has_user: Mutex<bool>,
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn id_of(delivery: &Delivery) -> String {
    delivery.properties.message_id().as_ref().expect("every message has an id").to_string()
}

impl Rabbit {
    pub async fn new(url: &str, name: &str) -> Self {
        let connection = Connection::connect(url, Default::default()).await;
        let connection = connection.expect("RabbitMQ must be running");
        let (queues, exchanges, virtual_hosts, has_user) = Default::default();
        let (url, name, channel) =
            (url.into(), name.into(), connection.create_channel().await.unwrap());
        let rabbit =
            Self { url, name, channel, connection, queues, exchanges, virtual_hosts, has_user };
        rabbit.exchange("", false).await;
        rabbit
    }

    pub fn named(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.name).trim_end_matches('.').to_owned()
    }

    pub async fn exchange(&self, suffix: &str, internal: bool) -> String {
        let name = self.named(suffix);
        let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
        let (kind, arguments) = (ExchangeKind::Topic, FieldTable::default());
        self.channel
            .exchange_declare(name.as_str().into(), kind, options, arguments)
            .await
            .unwrap();
        self.exchanges.lock().push(name.clone());
        name
    }

    /// A classic queue, bound to the exchange by `key`.
    pub async fn queue(&self, key: &str) {
        self.queue_with(key, []).await;
    }

    pub async fn quorum_queue(&self, key: &str) {
        self.queue_with(key, [("x-queue-type", text("quorum"))]).await;
    }

    /// `kind` is `classic`, `quorum` or `stream`.
    pub async fn queue_of_kind(&self, key: &str, kind: &str) {
        self.queue_with(key, [("x-queue-type", text(kind))]).await;
    }

    /// A queue that nacks while it holds `length` messages.
    pub async fn short_queue(&self, key: &str, length: i32) {
        let arguments = [("x-max-length", length.into()), ("x-overflow", text("reject-publish"))];
        self.queue_with(key, arguments).await;
    }

    pub async fn queue_with<const N: usize>(&self, key: &str, arguments: [(&str, AMQPValue); N]) {
        let arguments = arguments.map(|(name, value)| (name.into(), value));
        let arguments = std::collections::BTreeMap::from(arguments).into();
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel.queue_declare(self.named(key).into(), durable, arguments).await.unwrap();
        self.queues.lock().push(self.named(key));
        self.bind(key, &self.name, key).await;
    }

    /// Has the exchanges and queues with these suffixes deleted in the end, whoever declares them.
    pub fn own<const N: usize>(&self, suffixes: [&str; N]) {
        for names in [&self.queues, &self.exchanges] {
            names.lock().extend(suffixes.map(|suffix| self.named(suffix)));
        }
    }

    /// Publishes as some other producer would.
    pub async fn send(&self, exchange: &str, key: &str, properties: BasicProperties, body: &str) {
        let (options, body) = (Default::default(), body.as_bytes());
        let sent =
            self.channel.basic_publish(exchange.into(), key.into(), options, body, properties);
        sent.await.unwrap();
    }

    /// Publishes to the exchange as some other producer would, with each id as its body too.
    pub async fn send_ids(&self, key: &str, ids: impl IntoIterator<Item = impl ToString>) {
        for id in ids {
            let id = id.to_string();
            let properties = BasicProperties::default().with_message_id(id.as_str().into());
            self.send(&self.name, key, properties, &id).await;
        }
    }

    pub async fn until_depth(&self, key: &str, depth: usize) {
        let what = format!("the queue {key} holds {depth}");
        super::until(&what, async || self.depth(key).await == depth).await;
    }

    pub async fn remove_queue(&self, key: &str) {
        self.channel.queue_delete(self.named(key).into(), Default::default()).await.unwrap();
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        let (queue, (options, arguments)) = (self.named(queue).into(), Default::default());
        self.channel
            .queue_bind(queue, exchange.into(), key.into(), options, arguments)
            .await
            .unwrap();
    }

    pub async fn depth(&self, key: &str) -> usize {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self.channel.queue_declare(self.named(key).into(), passive, Default::default());
        queue.await.unwrap().message_count() as usize
    }

    /// Asks on a new connection, which also works after the broker has restarted.
    pub async fn consumers(url: &str, queue: &str) -> u32 {
        let connection = Connection::connect(url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = channel.queue_declare(queue.into(), passive, Default::default()).await;
        queue.map_or(0, |queue| queue.consumer_count())
    }

    pub async fn consume(&self, key: &str) -> lapin::Consumer {
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let queue = self.named(key).into();
        self.channel.basic_consume(queue, "".into(), no_ack, Default::default()).await.unwrap()
    }

    /// Empties a queue that nothing is publishing to.
    pub async fn take(&self, key: &str) -> Vec<Delivery> {
        let depth = self.depth(key).await;
        let mut consumer = self.consume(key).await;
        let deliveries = consumer.by_ref().take(depth).try_collect().await.unwrap();
        self.channel.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        deliveries
    }

    /// Takes what is in a queue that is still being published to.
    pub async fn poll_ids(&self, key: &str) -> Vec<String> {
        let (mut ids, no_ack) = (Vec::new(), lapin::options::BasicGetOptions { no_ack: true });
        while let Some(got) = self.channel.basic_get(self.named(key).into(), no_ack).await.unwrap()
        {
            ids.push(id_of(&got.delivery));
        }
        ids
    }

    pub async fn take_ids(&self, key: &str) -> Vec<String> {
        self.take(key).await.iter().map(id_of).collect()
    }

    /// The same exchange in a new virtual host, which is named with `suffix`.
    pub async fn in_virtual_host(&self, suffix: &str) -> Rabbit {
        let mut uri: AMQPUri = self.url.parse().unwrap();
        uri.vhost = self.named(suffix);
        self.manage("PUT", &format!("vhosts/{}", uri.vhost), json!({})).await;
        self.virtual_hosts.lock().push(uri.vhost.clone());
        let path = format!("permissions/{}/{}", uri.vhost, uri.authority.userinfo.username);
        self.manage("PUT", &path, json!({"configure": ".*", "write": ".*", "read": ".*"})).await;
        Rabbit::new(&uri.to_string(), &self.name).await
    }

    /// The URL of a user who may publish only to the exchanges that match `pattern`.
    pub async fn user_who_may_write(&self, pattern: &str) -> String {
        self.user_with(json!({"configure": "", "write": pattern, "read": ""})).await
    }

    /// The URL of a user who may consume from one queue, and do nothing else.
    pub async fn user_who_may_read(&self, key: &str) -> String {
        let pattern = format!("^{}$", self.named(key));
        self.user_with(json!({"configure": "", "write": "", "read": pattern})).await
    }

    async fn user_with(&self, permissions: Value) -> String {
        let mut uri: AMQPUri = self.url.parse().unwrap();
        let (name, vhost) = (&self.name, uri.vhost.replace('/', "%2f"));
        if !std::mem::replace(&mut *self.has_user.lock(), true) {
            self.manage("PUT", &format!("users/{name}"), json!({"password": name, "tags": ""}))
                .await;
        }
        self.manage("PUT", &format!("permissions/{vhost}/{name}"), permissions).await;
        (uri.authority.userinfo.username, uri.authority.userinfo.password) =
            (name.clone(), name.clone());
        uri.to_string()
    }

    pub async fn manage(&self, method: &str, path: &str, body: Value) -> String {
        let url = format!("{}/api/{path}", super::setting("RABBITMQ_MANAGEMENT_URL"));
        let mut curl = tokio::process::Command::new("curl");
        curl.args(["-sSf", "--noproxy", "*", "-X", method, "-H", "content-type: application/json"]);
        super::output_of(curl.args(["-d", &body.to_string(), &url])).await
    }

    pub async fn destroy(self) {
        if *self.has_user.lock() {
            self.manage("DELETE", &format!("users/{}", self.name), Value::Null).await;
        }
        let virtual_hosts = std::mem::take(&mut *self.virtual_hosts.lock());
        for name in virtual_hosts {
            self.manage("DELETE", &format!("vhosts/{name}"), Value::Null).await;
        }
        // RabbitMQ can crash a channel that deletes a quorum queue which it is still consuming from.
        // And lapin can fail a connection whose channel closes while a dropped consumer is cancelled.
        let _ = self.connection.close(200, "done".into()).await;
        let connection = Connection::connect(&self.url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        for queue in self.queues.into_inner() {
            channel.queue_delete(queue.into(), Default::default()).await.unwrap();
        }
        for exchange in self.exchanges.into_inner() {
            channel.exchange_delete(exchange.into(), Default::default()).await.unwrap();
        }
    }
}
