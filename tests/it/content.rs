//! Every resend carries the same id, body and properties.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue};
use lapin_outbox::{Filter, Message, Outcome};

use crate::support::*;

on_both!(
    every_field_type_survives_retry_dead_letter_and_replay,
    the_ordering_key_goes_out_as_a_header_unless_the_frame_has_no_room,
);

async fn every_field_type_survives_retry_dead_letter_and_replay<DB: TestDb>(w: &World<DB>) {
    let bytes = [0xff, 0, 0xc3, 0x28];
    let mut values = vec![
        AMQPValue::Boolean(true),
        AMQPValue::ShortShortInt(i8::MIN),
        AMQPValue::ShortShortUInt(u8::MAX),
        AMQPValue::ShortInt(i16::MIN),
        AMQPValue::ShortUInt(u16::MAX),
        AMQPValue::LongInt(i32::MIN),
        AMQPValue::LongUInt(u32::MAX),
        AMQPValue::LongLongInt(i64::MIN),
        AMQPValue::Float(0.1),
        AMQPValue::Double(f64::MIN_POSITIVE),
        AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }),
        AMQPValue::LongString(bytes.into()),
        AMQPValue::Timestamp(u64::MAX),
        AMQPValue::ByteArray(bytes[..].into()),
        AMQPValue::Void,
    ];
    let table = |values: &[AMQPValue]| {
        let named =
            values.iter().enumerate().map(|(n, value)| (format!("é{n}").into(), value.clone()));
        named.collect::<BTreeMap<_, _>>().into()
    };
    for _ in 0..2 {
        values.extend([
            AMQPValue::FieldArray(values.clone().into()),
            AMQPValue::FieldTable(table(&values)),
        ]);
    }
    let user = w.url.parse::<lapin::uri::AMQPUri>().unwrap().authority.userinfo.username;
    let properties = BasicProperties::default()
        .with_headers(table(&values))
        .with_content_type("a/b".into())
        .with_content_encoding("gzip".into())
        .with_delivery_mode(2)
        .with_priority(3)
        .with_correlation_id("c".into())
        .with_reply_to("r".into())
        .with_expiration("600000".into())
        .with_message_id("the id".into())
        .with_timestamp(1_234_567_890)
        .with_type("t".into())
        .with_user_id(user.into())
        .with_app_id("a".into())
        .with_cluster_id("c".into());
    let message = Message::new(&w.name, "q", bytes.to_vec()).with_properties(properties.clone());

    let publisher = connected(w.builder().retry_policy(quick_retries(3))).await;
    let receipt = publisher.publish(message.clone()).await.unwrap();
    let Outcome::Dead(letter) = receipt.wait(PATIENCE).await else { panic!() };
    assert_eq!((&letter.message, letter.attempts), (&message, 3));
    w.queue("q").await;
    w.outbox.dead_letters().replay(Filter::all()).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, Outcome::Confirmed);

    let (exchange, key) = (w.name.as_str().into(), "q".into());
    w.channel.basic_publish(exchange, key, Default::default(), &bytes, properties).await.unwrap();
    until("both are there", async || w.depth("q").await == 2).await;
    let [replayed, direct] = &w.take("q").await[..] else { panic!() };
    assert_eq!((&replayed.properties, &replayed.data), (&direct.properties, &direct.data));
}

async fn the_ordering_key_goes_out_as_a_header_unless_the_frame_has_no_room<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    // The frame's overhead is 20 bytes, and the other properties take 16.
    let fills_the_frame = "x".repeat(8192 - 20 - 16);
    w.enqueue([
        w.message("q", 1).with_ordering_key("k"),
        w.message("q", 2).with_ordering_key("k").with_header("h", fills_the_frame),
        w.message("q", 3),
    ])
    .await;
    let _publisher = connected(w.builder_at(&format!("{}?frame_max=8192", w.url))).await;
    w.drained().await;
    let mut arrived = w.take("q").await;
    arrived.sort_by_key(id_of);
    let keys = arrived.iter().map(|delivery| {
        delivery.properties.headers().as_ref()?.inner().get("x-outbox-ordering-key").cloned()
    });
    assert_eq!(Vec::from_iter(keys), [Some(AMQPValue::LongString("k".into())), None, None]);
}
