//! One suite through every way to enqueue. Each message is described as a line for the command.

use std::time::{Duration, SystemTime};

use lapin::types::AMQPValue;
use lapin_outbox::{Filter, Message, Reason};
use serde_json::{Value, json};

use crate::support::*;

on_both!(
    a_consumer_receives_the_same_from_every_interface,
    ids_are_unique_uuids_from_every_interface,
    a_key_keeps_its_order_across_interfaces,
    an_idempotency_key_holds_across_interfaces,
    delays_deadlines_and_unroutable_messages_end_alike_from_every_interface,
);

#[derive(Clone, Copy, Debug)]
enum Interface {
    Library,
    Command,
    Sql,
    AnyDriver,
}

const INTERFACES: [Interface; 4] =
    [Interface::Library, Interface::Command, Interface::Sql, Interface::AnyDriver];

fn time(from_now: Duration) -> String {
    humantime::format_rfc3339_millis(SystemTime::now() + from_now).to_string()
}

fn message(line: &Value) -> Message {
    let text = |name: &str| line[name].as_str();
    let time = |name| text(name).map(|time| humantime::parse_rfc3339(time).unwrap());
    let (exchange, key) = (text("exchange").unwrap_or_default(), text("routing_key").unwrap());
    let mut message = match (text("body"), text("body_base64")) {
        (Some(body), _) => Message::new(exchange, key, body.to_owned()),
        (_, Some(_)) => Message::new(exchange, key, BYTES),
        _ => Message::json(exchange, key, &line["json"]).unwrap(),
    };
    if let Some(properties) = line.get("properties") {
        message = message.with_properties_json(&properties.to_string()).unwrap();
    }
    if let Some(headers) = line.get("headers") {
        message = message.with_headers_json(&headers.to_string()).unwrap();
    }
    message = text("id").into_iter().fold(message, Message::with_id);
    message = text("ordering_key").into_iter().fold(message, Message::with_ordering_key);
    message = text("idempotency_key").into_iter().fold(message, Message::with_idempotency_key);
    message = text("reference").into_iter().fold(message, Message::with_reference);
    message = time("send_at").into_iter().fold(message, Message::with_send_at);
    message = time("expires_at").into_iter().fold(message, Message::with_expires_at);
    if line["allow_unroutable"] == true { message.allow_unroutable() } else { message }
}

/// The one binary body, and its base64.
const BYTES: &[u8] = &[0, 255, 39];
const BASE64: &str = "AP8n";

fn insert<DB: TestDb>(line: &Value) -> String {
    let column = |(name, value): (&String, &Value)| match (name.as_str(), value) {
        ("body_base64", _) => ("body".to_owned(), DB::blob(BYTES)),
        ("body", Value::String(text)) => ("text".to_owned(), literal(text)),
        ("allow_unroutable", _) => (name.clone(), value.to_string()),
        ("json" | "headers" | "properties", _) => (name.clone(), literal(&value.to_string())),
        _ => (name.clone(), literal(value.as_str().unwrap())),
    };
    let (names, values): (Vec<_>, Vec<_>) = line.as_object().unwrap().iter().map(column).unzip();
    format!("INSERT INTO outbox_enqueue ({}) VALUES ({})", names.join(", "), values.join(", "))
}

async fn enqueue<DB: TestDb>(w: &World<DB>, interface: Interface, line: Value) {
    match interface {
        Interface::Library => w.enqueue([message(&line)]).await,
        Interface::Command => drop(w.cli_with("enqueue", line.to_string()).await.ok()),
        Interface::Sql => w.sql(insert::<DB>(&line)).await,
        Interface::AnyDriver => w.enqueue_by_statement(message(&line)).await,
    }
}

async fn a_consumer_receives_the_same_from_every_interface<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let (queue, hostile) = (w.named("q"), "é \"'\\ {now} outbox_ $1 😀");
    let lines = [
        json!({"routing_key": queue, "id": "text", "body": hostile}),
        json!({"routing_key": queue, "id": "empty", "body": ""}),
        json!({"routing_key": queue, "id": "bytes", "body_base64": BASE64}),
        json!({"routing_key": queue, "id": "null", "json": null}),
        json!({"routing_key": queue, "body": "", "properties": {"message_id": "from properties"}}),
        json!({"exchange": w.name, "routing_key": "q", "id": hostile, "json": {"a": [1, hostile]},
               "ordering_key": hostile, "reference": hostile,
               "headers": {"n": 1, "f": 0.5, "t": true, "v": null, "table": {hostile: [hostile]}},
               "properties": {"type": "t", "priority": 2, "timestamp": 7, "correlation_id": hostile}}),
        json!({"routing_key": queue, "id": "overruled", "json": 1, "reference": "[1]",
               "properties": {"content_type": "text/plain", "delivery_mode": 1}}),
    ];
    let _relay = w.start().await;
    for line in lines {
        let mut received = Vec::new();
        for interface in INTERFACES {
            enqueue(w, interface, line.clone()).await;
            w.drained().await;
            let one =
                w.take("q").await.pop().unwrap_or_else(|| panic!("{interface:?} lost {line}"));
            received.push((one.exchange, one.routing_key, one.properties, one.data));
            assert_eq!(received[0], received[received.len() - 1], "{interface:?}");
        }
        let (expected, (_, _, properties, body)) = (message(&line), &received[0]);
        assert_eq!(body, expected.body());
        assert_eq!(properties.message_id().as_ref().unwrap().as_str(), expected.id());
        assert_eq!(
            *properties.delivery_mode(),
            Some(if line["id"] == "overruled" { 1 } else { 2 })
        );
        let reference =
            properties.headers().iter().find_map(|all| all.inner().get("x-outbox-reference"));
        assert_eq!(reference, line["reference"].as_str().map(text).as_ref());
    }
    // Only a `Message` can have AMQP's other types.
    w.enqueue_by_statement(w.message("q", "typed").with_header("small", 5_u8)).await;
    w.drained().await;
    let headers = w.take("q").await[0].properties.headers().clone().unwrap();
    assert_eq!(headers.inner()["small"], AMQPValue::ShortShortUInt(5));
}

async fn ids_are_unique_uuids_from_every_interface<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let began = now_in_millis();
    for interface in INTERFACES.repeat(3) {
        enqueue(w, interface, json!({"routing_key": w.named("q"), "body": ""})).await;
    }
    w.cli("relay --until-empty").await.ok();
    let ids = w.take_ids("q").await;
    assert_eq!(std::collections::HashSet::<_>::from_iter(&ids).len(), 12);
    for id in ids {
        let uuid: uuid::Uuid = id.parse().unwrap();
        assert_eq!((uuid.to_string(), uuid.get_version_num()), (id, 7));
        assert_eq!(uuid.get_variant(), uuid::Variant::RFC4122);
        assert!((began..=now_in_millis()).contains(&((uuid.as_u128() >> 80) as i64)));
    }
}

async fn a_key_keeps_its_order_across_interfaces<DB: TestDb>(w: &World<DB>) {
    // With no queue yet, the first message is retried while the others wait.
    let _relay = connected(w.builder().retry_policy(quick_retries(99_999))).await;
    for (step, interface) in INTERFACES.repeat(5).into_iter().enumerate() {
        let line = json!({"exchange": w.name, "routing_key": "q", "body": "", "id": step.to_string(), "ordering_key": "k"});
        enqueue(w, interface, line).await;
    }
    w.queue("q").await;
    w.drained().await;
    assert_eq!(w.take_ids("q").await, numbered(0..20));
}

async fn an_idempotency_key_holds_across_interfaces<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let line = |key: Interface, id: &str| json!({"routing_key": w.named("q"), "body": "", "id": id, "idempotency_key": format!("{key:?}")});
    let enqueue_with_each_key = async |id: &str| {
        for key in INTERFACES {
            enqueue(w, key, line(key, id)).await;
            for interface in INTERFACES {
                enqueue(w, interface, line(key, "duplicate")).await;
            }
        }
    };
    let expire_keys = || w.sql("UPDATE outbox_idempotency_keys SET expires_at = 1, stored_at = 0");
    let sent = async || {
        w.cli("relay --until-empty").await.ok();
        w.take_ids("q").await
    };
    enqueue_with_each_key("first").await;
    assert_eq!(sent().await, ["first"; 4]);
    enqueue_with_each_key("within the period").await;
    assert_eq!(w.stats().await.pending, 0);
    expire_keys().await;
    enqueue_with_each_key("after the period").await;
    expire_keys().await;
    enqueue(w, Interface::Sql, line(Interface::Sql, "while the first still waits")).await;
    assert_eq!(sent().await, ["after the period"; 4]);
}

async fn delays_deadlines_and_unroutable_messages_end_alike_from_every_interface<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let (soon, hour) = (time(ms(1500)), time(ms(3_600_000)));
    for interface in INTERFACES {
        for (id, key, more) in [
            ("soon", "q", json!({"send_at": soon})),
            ("later", "q", json!({"send_at": hour})),
            ("overdue", "q", json!({"send_at": "2020-01-01T00:00:00Z"})),
            ("in time", "q", json!({"expires_at": hour})),
            ("late", "q", json!({"expires_at": "2020-01-01T00:00:00Z", "reference": "late"})),
            ("returned", "nowhere", json!({})),
            ("dropped", "nowhere", json!({"allow_unroutable": true})),
        ] {
            let mut line = json!({"exchange": w.name, "routing_key": key, "body": "", "id": id});
            line.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            enqueue(w, interface, line).await;
        }
    }
    let millis = |time: &str| {
        let time = humantime::parse_rfc3339(time).unwrap();
        time.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis() as i64
    };
    let due = w.ints("SELECT due_at FROM outbox_messages WHERE id = 'later'").await;
    assert!(due.iter().all(|due| (0..=1).contains(&(due - millis(&hour)))), "{due:?} for {hour}");
    let _relay = connected(w.builder().retry_policy(quick_retries(1))).await;
    w.until_pending(4).await;
    assert!(now_in_millis() >= millis(&soon));
    let arrived = w.take("q").await;
    let mut ids: Vec<_> = arrived.iter().map(id_of).collect();
    ids.sort();
    assert_eq!(ids, [["in time"; 4], ["overdue"; 4], ["soon"; 4]].concat());
    for one in arrived.iter().filter(|one| id_of(one) == "in time") {
        let left: u64 = one.properties.expiration().as_ref().unwrap().as_str().parse().unwrap();
        assert!((3_000_000..=3_600_000).contains(&left), "{left}");
        let deadline = &one.properties.headers().as_ref().unwrap().inner()["x-outbox-expires-at"];
        assert_eq!(*deadline, AMQPValue::LongLongInt(millis(&hour)));
    }
    let letters = w.outbox.dead_letters();
    let expired = Filter::all().reference("late").reason(Reason::Expired);
    assert_eq!(letters.count(expired).await.unwrap(), 4);
    assert_eq!(letters.count(Filter::all().id("returned")).await.unwrap(), 4);
    assert_eq!(w.stats().await.dead, 8);
}
