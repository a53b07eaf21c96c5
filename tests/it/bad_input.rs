//! What can never work is refused with a typed error, before anything is stored.

use std::assert_matches;
use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldArray};
use lapin_outbox::InvalidMessage::*;
use lapin_outbox::{Broker, ConfigError, Error, Message, PublishError, RetryPolicy};

use crate::support::*;

on_both!(
    bad_messages_are_refused_and_leave_the_transaction_usable,
    messages_at_the_limits_are_delivered,
    settings_out_of_range_are_refused,
);

async fn bad_messages_are_refused_and_leave_the_transaction_usable<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let ok = || w.message("q", "bad");
    let expiring =
        |text: &str| ok().with_properties(BasicProperties::default().with_expiration(text.into()));
    let nest = |value| AMQPValue::FieldArray(FieldArray::from(vec![value]));
    let mut cases = vec![
        (ok().with_id(""), Empty { field: "id" }),
        (ok().with_ordering_key(""), Empty { field: "ordering key" }),
        (w.message("a\0b", 1), ContainsNul { field: "routing key" }),
        (
            ok().with_header("h", "x".repeat(200 << 10)),
            PropertiesTooLarge { size: 204_818, limit: 131_052 },
        ),
        (
            Message::new("", "", vec![0; (16 << 20) + 1]),
            BodyTooLarge { size: (16 << 20) + 1, limit: 16 << 20 },
        ),
        (ok().with_header("h", f64::NAN), NotFinite { header: "h".into() }),
        (ok().with_header("h", nest(f32::INFINITY.into())), NotFinite { header: "h".into() }),
        (
            ok().with_header("h", (0..500).fold(AMQPValue::Void, |inner, _| nest(inner))),
            Unencodable,
        ),
        (expiring("soon"), BadExpiration("soon".into())),
        (expiring("-1"), BadExpiration("-1".into())),
        (expiring("315360000001"), BadExpiration("315360000001".into())),
        (ok().with_header("CC", "q"), NotAnArray("CC")),
        (ok().with_header("x-delay", 5000), DelayHeader),
        (
            // Fits exactly, but for the 28 bytes of the ordering key's header.
            w.message("q", 1).with_header("h", "x".repeat(131_052 - 16)).with_ordering_key("k"),
            PropertiesTooLarge { size: 131_052 + 28, limit: 131_052 },
        ),
        (ok().with_delay(ms(1)).with_ordering_key("k"), DelayWithOrderingKey),
        (ok().with_delay(Duration::MAX), DelayTooLong),
        (ok().with_send_at(SystemTime::now() + Duration::from_secs(1 << 40)), DelayTooLong),
    ];
    for long in ["x".repeat(256), "é".repeat(128)] {
        let too_long = |field| TooLong { field, length: 256 };
        cases.extend([
            (w.message(&long, 1), too_long("routing key")),
            (Message::new(&long, "q", ""), too_long("exchange")),
            (ok().with_id(&long), too_long("id")),
            (ok().with_header(&long, 1), too_long("header name")),
            (ok().with_ordering_key(&long), too_long("ordering key")),
            (ok().with_idempotency_key(&long), too_long("idempotency key")),
        ]);
    }

    let publisher = w.start().await;
    let mut tx = w.outbox.begin().await.unwrap();
    for (bad, expected) in cases {
        let is_expected = |error: &Error, at| matches!(error, Error::InvalidMessage { index, cause, .. } if (*index, cause) == (at, &expected));
        let error = w.outbox.enqueue_all(&mut tx, [ok(), bad.clone()]).await.unwrap_err();
        assert!(is_expected(&error, 1), "{error}, not {expected}");
        let error = publisher.publish(bad.clone()).await.unwrap_err();
        assert!(matches!(error, PublishError::NotStored { .. }) && is_expected(error.cause(), 0));
        assert_eq!(error.id(), bad.id());
    }
    w.outbox.enqueue(&mut tx, w.message("q", "good")).await.unwrap();
    tx.commit().await.unwrap();
    w.drained().await;
    assert_eq!(w.take_ids("q").await, ["good"]);
}

async fn messages_at_the_limits_are_delivered<DB: TestDb>(w: &World<DB>) {
    w.queue("#").await;
    let mut messages = vec![
        Message::new(&w.name, "empty", ""),
        Message::new(&w.name, "large", vec![7; 16 << 20]),
        w.message("q", 1).with_header("h", "x".repeat(131_052 - 16)),
        w.message("q", 2).with_header("h", "x".repeat(131_052 - 16 - 28)).with_ordering_key("k"),
        w.message("'; DROP TABLE outbox_messages; --", "\"\\\n😀"),
    ];
    for longest in ["x".repeat(255), "é".repeat(127) + "x"] {
        let message = w.message(&longest, &longest).with_header(&longest, 1);
        messages.push(message.with_ordering_key(&longest).with_idempotency_key(&longest));
        let exchange = w.exchange(&longest[..longest.floor_char_boundary(217)], false).await;
        w.bind("#", &exchange, "#").await;
        messages.push(Message::new(exchange, "", ""));
    }
    w.enqueue(messages.clone()).await;
    let _publisher = w.start().await;
    w.drained().await;
    let arrived = w.take("#").await;
    assert_eq!(arrived.len(), messages.len());
    for message in messages {
        let delivery = arrived.iter().find(|delivery| id_of(delivery) == message.id()).unwrap();
        assert!(
            delivery.data == message.body()
                && delivery.routing_key.as_str() == message.routing_key()
        );
        let expected = match message.ordering_key() {
            Some(key) => message.clone().with_header("x-outbox-ordering-key", key),
            None => message,
        };
        assert_eq!(delivery.properties.headers(), expected.properties().headers());
    }
}

async fn settings_out_of_range_are_refused<DB: TestDb>(w: &World<DB>) {
    let cases = [
        ("window", w.builder().window(0, 1)),
        ("window", w.builder().window(usize::MAX, usize::MAX)),
        ("lease", w.builder().lease(Duration::MAX)),
        ("confirm_timeout", w.builder().confirm_timeout(Duration::ZERO)),
        ("jitter", w.builder().retry_policy(RetryPolicy::default().with_jitter(f64::NAN))),
        ("max_attempts", w.builder().retry_policy_for_exchange("x", quick_retries(0))),
    ];
    for (name, builder) in cases {
        let error = builder.start().await.unwrap_err();
        assert!(
            matches!(error, Error::Config(ConfigError::OutOfRange { setting, .. }) if setting == name)
        );
    }
    for name in ["", "Outbox", "1st", "a-b", "x; DROP TABLE y", &"x".repeat(33)] {
        assert_matches!(w.outbox.clone().with_name(name), Err(ConfigError::BadName(_)));
    }
}

#[test]
fn bad_broker_urls_are_refused_with_the_cause() {
    for url in ["", "localhost", "http://localhost", "amqp://host:port", "amqp://h?heartbeat=x"] {
        assert!(matches!(Broker::url(url), Err(ConfigError::BadUrl(_))), "{url}");
    }
    assert!(Broker::urls([""; 0]).is_err());
}

#[test]
fn the_urls_of_a_cluster_must_name_one_virtual_host() {
    let same = Broker::urls(["amqp://a", "amqp://b/", "amqp://c/%2f"]).unwrap();
    assert_eq!(same.virtual_host(), Some("/"));
    assert_eq!(
        Broker::urls(["amqp://a/east", "amqp://b/east", "amqp://c/west"]).unwrap_err(),
        ConfigError::VirtualHostsDiffer { first: "east".into(), other: "west".into() }
    );
    let custom = Broker::connect_with(|| async { Err("never called") });
    assert_eq!(custom.virtual_host(), None);
}

#[test]
fn a_broker_url_with_a_trailing_slash_names_the_default_virtual_host() {
    let described = |url| format!("{:?}", Broker::url(url).unwrap());
    for url in ["amqp://localhost:5672/", "amqp://localhost/?heartbeat=5", "amqp://localhost"] {
        assert_eq!(described(url), described("amqp://localhost:5672/%2f"));
    }
}
