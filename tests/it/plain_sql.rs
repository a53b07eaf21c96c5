//! What is particular to the views `outbox_enqueue` and `outbox_cancel`.

use std::assert_matches;

use lapin_outbox::{Error, Message, Reason, SqlOutbox};
use sqlx::Postgres;

use crate::support::*;

on_both!(
    what_sql_can_check_fails_the_statement_and_names_the_column,
    what_only_the_relay_can_check_becomes_an_invalid_letter,
    one_statement_keeps_its_rows_order_and_a_rollback_sends_nothing,
    cancelling_in_sql_withdraws_by_id_or_reference_and_frees_the_key,
    a_statement_for_any_driver_has_relative_times_and_follows_the_outboxs_name,
);

async fn try_sql<DB: TestDb>(w: &World<DB>, sql: String) -> Result<(), String> {
    let mut conn = w.outbox.pool().acquire().await.unwrap();
    DB::run(&mut conn, sql).await.map_err(|error| error.to_string())
}

async fn what_sql_can_check_fails_the_statement_and_names_the_column<DB: TestDb>(w: &World<DB>) {
    // 128 characters, but 256 bytes.
    let long = literal(&"é".repeat(128));
    let huge =
        if DB::POSTGRES { "CAST(repeat('x', 16777217) AS bytea)" } else { "zeroblob(16777217)" };
    let mut cases = vec![
        ("text", "''".to_owned(), "routing_key is required"),
        ("routing_key", "'q'".into(), "exactly one of body, text and json"),
        ("routing_key, text, json", "'q', '', '1'".into(), "exactly one of body, text and json"),
        ("routing_key, json", "'q', '{secret'".into(), "json is not valid JSON"),
        ("routing_key, body", format!("'q', {huge}"), "over 16 MiB"),
        ("routing_key, text", format!("{long}, ''"), ": routing_key "),
        ("routing_key, text, exchange", format!("'q', '', {long}"), ": exchange "),
        ("routing_key, text, headers", "'q', '', '[1]'".into(), "headers must be a JSON object"),
        (
            "routing_key, text, headers",
            "'q', '', '{secret'".into(),
            "headers must be a JSON object",
        ),
        (
            "routing_key, text, properties",
            "'q', '', '1'".into(),
            "properties must be a JSON object",
        ),
        ("routing_key, text, send_at", "'q', '', '2999-01-01T00:00:00Z'".into(), ": send_at "),
        (
            "routing_key, text, expires_at",
            "'q', '', '2999-01-01T00:00:00Z'".into(),
            ": expires_at ",
        ),
        (
            "routing_key, text, send_at, ordering_key",
            "'q', '', '2030-01-01T00:00:00Z', 'k'".into(),
            "freeze",
        ),
    ];
    for (columns, said) in [
        ("routing_key, text, id", ": id "),
        ("routing_key, text, ordering_key", ": ordering_key "),
        ("routing_key, text, idempotency_key", ": idempotency_key "),
        ("routing_key, text, reference", ": reference "),
    ] {
        cases.extend(["''", &long].map(|bad| (columns, format!("'q', '', {bad}"), said)));
    }
    if !DB::POSTGRES {
        cases.extend([
            ("routing_key, text, send_at", "'q', '', 'soon'".into(), ": send_at "),
            ("routing_key, text, send_at", "'q', '', julianday('now')".into(), ": send_at "),
            ("routing_key, text, ordering_key", "'q', '', x'ff'".into(), ": ordering_key "),
            (
                "routing_key, text, ordering_key",
                "'q', '', CAST(x'636166e9' AS TEXT)".into(),
                "not UTF-8",
            ),
            ("routing_key, text, id", "'q', '', 'a' || char(0)".into(), ": id "),
            ("routing_key, text, allow_unroutable", "'q', '', 'no'".into(), ": allow_unroutable "),
        ]);
    }
    for (columns, values, said) in cases {
        let sql = format!("INSERT INTO outbox_enqueue ({columns}) VALUES ({values})");
        let error = try_sql(w, sql).await.expect_err(columns);
        assert!(error.contains(said) && !error.contains("secret"), "{columns}: {error}");
    }
    let good_then_bad =
        "INSERT INTO outbox_enqueue (routing_key, text) VALUES ('q', ''), (NULL, '')";
    try_sql(w, good_then_bad.into()).await.unwrap_err();
    assert_eq!(w.stats().await.pending, 0);
}

async fn what_only_the_relay_can_check_becomes_an_invalid_letter<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let too_large = format!(r#"{{"h": "{}"}}"#, "x".repeat(200_000));
    let cases = [
        ("properties", r#"{"priority": "high"}"#, "`properties` is wrong"),
        ("properties", r#"{"prority": 1}"#, "unknown field `prority`"),
        ("properties", r#"{"expiration": "soon"}"#, "expiration \"soon\""),
        ("properties", r#"{"message_id": "another"}"#, "differs from `id`"),
        ("headers", r#"{"CC": "q"}"#, "must be an array"),
        ("headers", r#"{"x-delay": 1}"#, "x-delay"),
        ("headers", &too_large, "fit one frame"),
        ("headers", r#"{"$serde_json::private::RawValue": "1"}"#, "RawValue"),
        ("headers", "{}", ""),
    ];
    for (id, (column, value, _)) in cases.iter().enumerate() {
        let values = format!("'{}', 'the body', '{id}', '{value}'", w.named("q"));
        w.sql(format!(
            "INSERT INTO outbox_enqueue (routing_key, text, id, {column}) VALUES ({values})"
        ))
        .await;
    }
    assert_eq!(w.cli("relay --until-empty").await.code, 3);
    assert_eq!(w.take_ids("q").await, ["8"]);
    let dead = w.dead().await;
    assert_eq!(dead.len(), 8);
    for (letter, (_, value, said)) in dead.iter().zip(cases) {
        assert_eq!((letter.reason, letter.message.body()), (Reason::Invalid, &b"the body"[..]));
        assert!(letter.detail.contains(said), "{}", letter.detail);
        let kept = String::from_utf8(letter.unreadable_properties.clone().unwrap()).unwrap();
        assert!(kept.contains(value));
    }
}

async fn one_statement_keeps_its_rows_order_and_a_rollback_sends_nothing<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let _relay = w.start().await;
    let insert = |prefix: &str| {
        format!(
            "WITH RECURSIVE steps (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM steps WHERE n < 499)
             INSERT INTO outbox_enqueue (routing_key, json, id, ordering_key)
             SELECT '{}', n, '{prefix}' || n, 7 FROM steps ORDER BY n",
            w.named("q")
        )
    };
    let mut tx = w.outbox.begin().await.unwrap();
    DB::run(&mut tx, insert("rolled back")).await.unwrap();
    tx.rollback().await.unwrap();
    w.sql(insert("")).await;
    w.drained().await;
    assert_eq!(w.take_ids("q").await, numbered(0..500));
}

async fn cancelling_in_sql_withdraws_by_id_or_reference_and_frees_the_key<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    let later = |id: &str| w.message("q", id).with_delay(ms(3_600_000));
    w.kill([w.step("nowhere", "key", 0).with_reference("order-1")]).await;
    w.enqueue([
        w.step("q", "key", 1).with_reference("order-1"),
        w.step("q", "key", 2),
        w.step("q", "key", 3),
    ])
    .await;
    w.enqueue([later("by id"), later("by reference").with_reference("order-1"), later("kept")])
        .await;
    let _relay = w.start().await;
    until("the key's rows are set aside", async || {
        w.count("outbox_messages WHERE place = 2").await == 3
    })
    .await;
    for values in ["(NULL, NULL)", "('kept', 'order-1')"] {
        let error =
            try_sql(w, format!("INSERT INTO outbox_cancel (id, reference) VALUES {values}")).await;
        assert!(error.unwrap_err().contains("exactly one"));
    }
    w.sql("INSERT INTO outbox_cancel (id, reference) VALUES ('by id', NULL), (NULL, 'order-1'), ('unknown', NULL)").await;
    assert_eq!(w.count("outbox_messages WHERE id = 'key 2' AND place = 2").await, 0);
    w.until_pending(1).await;
    assert_eq!(w.take_ids("q").await, ["key 2", "key 3"]);
    assert_eq!((w.count("outbox_messages WHERE id = 'kept'").await, w.stats().await.dead), (1, 0));
    assert_eq!(w.count("outbox_withdrawn").await, 3);
}

async fn a_statement_for_any_driver_has_relative_times_and_follows_the_outboxs_name<DB: TestDb>(
    w: &World<DB>,
) {
    w.outbox.clone().with_name("other").unwrap().migrate().await.unwrap();
    let outbox =
        if DB::POSTGRES { SqlOutbox::postgres_in(&w.name).unwrap() } else { SqlOutbox::sqlite() };
    let outbox = outbox.with_name("other").unwrap();
    let refused = outbox.statement(Message::new("", "k".repeat(256), ""));
    assert_matches!(refused, Err(Error::InvalidMessage { .. }));
    let message = w.message("q", "timed").with_delay(ms(60_000)).with_expires_in(ms(90_000));
    DB::run_statement(
        &mut w.outbox.pool().acquire().await.unwrap(),
        outbox.statement(message).unwrap(),
    )
    .await;
    for (column, offset) in [("due_at", 60_000), ("expires_at", 90_000)] {
        let stored = w.ints(format!("SELECT {column} - enqueued_at FROM other_messages")).await;
        assert!((offset..=offset + 1).contains(&stored[0]), "{column}: {stored:?}");
    }
    assert_eq!(w.stats().await.pending, 0);
}

#[test]
fn a_role_needs_only_the_right_to_insert_and_gains_no_other() {
    run(async |w: &World<Postgres>| {
        w.queue("q").await;
        let (role, queue) = (&w.name, w.named("q"));
        // The role is rolled back, so that it does not outlast the test.
        let mut tx = w.outbox.begin().await.unwrap();
        let mut attempt = async |sql: String| {
            let outcome = Postgres::run(&mut tx, format!("SAVEPOINT attempt; {sql}")).await;
            if outcome.is_err() {
                Postgres::run(&mut tx, "ROLLBACK TO attempt".into()).await.unwrap();
            }
            outcome.map_err(|error| error.to_string())
        };
        let grant = format!(
            "GRANT USAGE ON SCHEMA {role} TO {role}; GRANT INSERT ON outbox_enqueue TO {role}"
        );
        attempt(format!("CREATE ROLE {role}; {grant}; SET LOCAL ROLE {role}")).await.unwrap();
        // Neither a temporary table nor the search path decides where the message goes.
        attempt("CREATE TEMP TABLE outbox_messages (); SET LOCAL search_path = pg_temp".into())
            .await
            .unwrap();
        let values = format!("('{queue}', '1', 'once'), ('{queue}', '2', 'once')");
        attempt(format!(
            "INSERT INTO {role}.outbox_enqueue (routing_key, json, idempotency_key) VALUES {values}"
        ))
        .await
        .unwrap();
        for sql in [
            format!("SELECT * FROM {role}.outbox_messages"),
            format!("INSERT INTO {role}.outbox_cancel (id) VALUES ('any')"),
            format!(
                "CREATE TEMP VIEW mine AS SELECT ''::text AS id, ''::text AS reference;
                 CREATE TRIGGER mine INSTEAD OF INSERT ON mine FOR EACH ROW EXECUTE FUNCTION {role}.outbox_cancel_row()"
            ),
        ] {
            assert!(attempt(sql).await.unwrap_err().contains("permission denied"));
        }
        attempt("RESET ROLE".into()).await.unwrap();
        let count = format!("SELECT count(*) FROM {role}.outbox_messages");
        assert_eq!(Postgres::ints(&mut tx, count).await, [1]);
    });
}
