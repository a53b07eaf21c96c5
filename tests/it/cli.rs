//! The command line.

use std::process::Stdio;

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use crate::support::*;

on_both!(
    lines_are_enqueued_and_relayed_as_written,
    a_bad_line_is_named_and_nothing_is_stored,
    a_line_with_millions_of_headers_is_refused_in_bounded_memory,
    a_count_in_a_header_is_read_in_every_integer_type,
    an_operator_can_see_and_replay_what_died,
    status_and_summary_say_what_is_stuck_in_aligned_tables_and_in_json,
    a_closed_pipe_is_a_clean_exit,
    a_signal_stops_the_relay_cleanly,
    wrong_calls_exit_with_2_and_failures_with_1,
);

pub async fn status<DB: TestDb>(w: &World<DB>) -> Value {
    serde_json::from_str(&w.cli("status --json").await.ok()).unwrap()
}

async fn lines_are_enqueued_and_relayed_as_written<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    let big = r#"{"n": 123456789012345678901234567890, "price": 1.10}"#;
    let lines = [
        format!(r#"{{"exchange": "{}", "routing_key": "q", "json": {big}}}"#, w.name),
        json!({"routing_key": w.named("q"), "json": null}).to_string(),
        String::new(),
        json!({"routing_key": w.named("q"), "body_base64": "/wA="}).to_string(),
        json!({"routing_key": w.named("q"), "body": "é", "id": "chosen", "headers": {"n": [1]},
               "properties": {"type": "t", "priority": 2}})
        .to_string(),
    ];
    let as_windows_saves_it = format!("\u{feff}{}", lines.join("\r\n"));
    assert_eq!(w.cli_with("enqueue", as_windows_saves_it).await.ok(), "enqueued 4 messages\n");
    let status = status(w).await;
    assert!(status["pending"] == 4 && status["oldest_pending_seconds"].is_number());
    assert_eq!(
        w.cli("relay --until-empty").await.ok(),
        "4 confirmed, 0 dead-lettered, 0 pending\n"
    );

    let mut arrived = w.take("q").await;
    arrived.sort_by_key(id_of);
    let bodies: Vec<_> = arrived.iter().map(|delivery| &delivery.data[..]).collect();
    assert_eq!(bodies, [big.as_bytes(), b"null", b"\xff\0", "é".as_bytes()]);
    assert_eq!(arrived[0].properties.content_type(), &Some("application/json".into()));
    let last = &arrived[3].properties;
    assert_eq!((last.kind(), last.priority()), (&Some("t".into()), &Some(2)));
    let list = AMQPValue::FieldArray(vec![1_i64.into()].into());
    assert_eq!(last.headers().as_ref().unwrap().inner()["n"], list);
}

async fn a_bad_line_is_named_and_nothing_is_stored<DB: TestDb>(w: &World<DB>) {
    let good = "{\"routing_key\": \"q\", \"body\": \"\"}\n";
    let with = |field: &str| format!(r#"{{"routing_key": "q", "body": "", {field}}}"#);
    let cases = [
        (with(r#""routingkey": "q""#), "unknown field `routingkey`"),
        (with(r#""json": 1"#), "exactly one of"),
        (with(r#""delay": "soon""#), "`delay` is not a duration"),
        (with(r#""send_at": "2030-01-01""#), "`send_at` is not a time"),
        (with(r#""properties": {"expiration": "soon"}"#), "expiration \"soon\""),
        (with(r#""headers": {"n": 18446744073709551616}"#), "too large for AMQP"),
        (with(&format!(r#""id": "{}""#, "x".repeat(256))), "the id is 256 bytes long"),
        (r#"{"body": ""}"#.to_owned(), "missing field `routing_key`"),
        ("{".to_owned(), "on one line"),
        ("[]".to_owned(), "not a JSON object"),
    ];
    for (line, cause) in cases {
        let ran = w.cli_with("enqueue", format!("{good}\n{line}\n{good}")).await;
        ran.fails(1, "line 3: ");
        ran.fails(1, cause);
    }
    w.cli_with("enqueue", good.repeat(5000) + "oops").await.fails(1, "line 5001: ");
    w.cli_with("enqueue", b"\xff\xfe{\0").await.fails(1, "UTF-8");
    w.cli_with("enqueue --max-body-size 1", "x".repeat(2 << 20))
        .await
        .fails(1, "one message a line");
    assert_eq!(w.stats().await.pending, 0);
}

async fn a_line_with_millions_of_headers_is_refused_in_bounded_memory<DB: TestDb>(w: &World<DB>) {
    let objects = vec![r#"{"":0}"#; 3_000_000].join(",");
    let line = format!(r#"{{"routing_key": "q", "body": "", "headers": {{"h": [{objects}]}}}}"#);
    // 512 MiB of data, in KiB. Parsed, these headers would take four times as much.
    let script = r#"ulimit -d 524288; exec "$0" enqueue"#;
    let mut limited = tokio::process::Command::new("sh");
    limited.args(["-c", script, env!("CARGO_BIN_EXE_lapin-outbox")]);
    limited.env("DATABASE_URL", &w.database_url).env("TOKIO_WORKER_THREADS", "2");
    limited.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    finish(limited.spawn().unwrap(), line.as_bytes()).await.fails(1, "line 1: `headers` is");
    assert_eq!(w.stats().await.pending, 0);
}

async fn a_count_in_a_header_is_read_in_every_integer_type<DB: TestDb>(w: &World<DB>) {
    w.queue("dead").await;
    let sevens: [AMQPValue; 7] = [
        7_i8.into(),
        7_u8.into(),
        7_i16.into(),
        7_u16.into(),
        7_i32.into(),
        7_u32.into(),
        7_i64.into(),
    ];
    for (id, count) in sevens.into_iter().enumerate() {
        let mut death = FieldTable::default();
        death.insert("count".into(), count);
        death.insert("queue".into(), text("work"));
        death.insert("reason".into(), text("rejected"));
        death.insert("exchange".into(), text(""));
        death.insert("routing-keys".into(), AMQPValue::FieldArray(vec![text("work")].into()));
        let deaths = AMQPValue::FieldArray(vec![death.into()].into());
        let message = w.message("dead", id).with_header("x-death", deaths);
        w.send(&w.name, "dead", message.properties().clone(), "").await;
    }
    until("all are queued", async || w.depth("dead").await == 7).await;
    w.cli(&format!("archive --until-empty --queue {}", w.named("dead"))).await.ok();
    let details: Vec<_> = w.dead().await.into_iter().map(|letter| letter.detail).collect();
    let counted = details.iter().filter(|detail| detail.contains("7 times"));
    assert_eq!(counted.count(), 7, "{details:?}");
}

async fn an_operator_can_see_and_replay_what_died<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    w.enqueue([w.message("typo", "a").with_header("h", "v"), w.message("\x1b[2J\u{9b}", "b")])
        .await;
    let relayed =
        w.cli("relay --until-empty --max-attempts 2 --retry-initial 10ms --retry-max 1s").await;
    assert_eq!((relayed.code, &*relayed.out), (3, "0 confirmed, 2 dead-lettered, 0 pending\n"));

    let (table, lines) = (w.cli("dead list").await.ok(), w.cli("dead list --json").await.ok());
    for output in [&table, &lines, &w.cli("dead show b").await.ok(), &relayed.err] {
        assert!(!output.contains(['\x1b', '\u{9b}']), "{output:?}");
    }
    let listed: Vec<Value> =
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((table.lines().count(), &listed[1]["routing_key"]), (3, &json!("\x1b[2J\u{9b}")));
    assert!(
        listed[0]["id"] == "a" && listed[0]["reason"] == "unroutable" && listed[0]["attempts"] == 2
    );
    let shown: Value = serde_json::from_str(&w.cli("dead show a").await.ok()).unwrap();
    assert!(
        shown["body"] == "a" && shown["headers"]["h"] == "v" && shown["history"][1]["attempt"] == 2
    );

    assert_eq!(w.cli("dead purge --all --dry-run").await.ok(), "would purge 2 dead letters\n");
    assert_eq!(w.cli("dead purge --until 1h").await.ok(), "purged 0 dead letters\n");
    let replay =
        "dead replay --routing-key typo --since 2020-01-01T00:00:00+01:00 --to-routing-key q";
    assert_eq!(w.cli(replay).await.ok(), "replayed 1 dead letter\n");
    assert_eq!(w.cli("dead discard --reason unroutable").await.ok(), "discarded 1 dead letter\n");
    w.cli("relay --until-empty").await.ok();
    assert_eq!(w.take_ids("q").await, ["a"]);
    assert_eq!(w.cli("dead purge --id b").await.ok(), "purged 1 dead letter\n");
}

async fn status_and_summary_say_what_is_stuck_in_aligned_tables_and_in_json<DB: TestDb>(
    w: &World<DB>,
) {
    w.kill([w.messages("typo", 0..3), w.messages("注文", 3..4)].concat()).await;
    w.kill((4..7).map(|n| w.message("typo", n).with_ordering_key("order-7"))).await;
    let relay = w.start().await;
    w.enqueue([lapin_outbox::Message::new(w.named("missing"), "", "")]).await;
    until("it fails", async || w.stats().await.retrying == 1).await;
    relay.shutdown(PATIENCE).await.unwrap();

    let (text, json) = (w.cli("status").await.ok(), status(w).await);
    assert!(text.contains("exchange_not_found") && text.contains("order-7"), "{text}");
    assert!(
        json["why_retrying"][0]["reason"] == "exchange_not_found"
            && json["why_parked"][0]["waiting"] == 2
    );
    let table = w.cli("dead summary").await.ok();
    let last_column = |line: &str| line.replace("注文", "wide").rfind("  ");
    let columns: Vec<_> = table.lines().map(last_column).collect();
    assert_eq!((columns.len(), columns[1]), (3, columns[2]), "{table}");
    let groups = w.cli("dead summary --json").await.ok();
    let largest: Value = serde_json::from_str(groups.lines().next().unwrap()).unwrap();
    assert!(
        largest["count"] == 4
            && largest["routing_key"] == "typo"
            && largest["reason"] == "unroutable"
    );
    let one = format!("--json dead replay --sequence {}", json["why_parked"][0]["sequence"]);
    assert_eq!(w.cli(&one).await.ok(), "{\"replayed\":1}\n");
}

async fn a_closed_pipe_is_a_clean_exit<DB: TestDb>(w: &World<DB>) {
    w.kill(w.messages("typo", 0..500)).await;
    assert!(w.cli("completions zsh").await.ok().contains("--to-routing-key"));
    for args in [
        "dead list --json",
        "dead list",
        "dead summary",
        "status",
        "completions bash",
        "migrate --print",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let child = command(&w.database_url, "").args(args.split(' ')).stdout(writer).spawn();
        let ran = finish(child.unwrap(), b"").await;
        assert_eq!((ran.code, &*ran.err), (0, ""), "{args}");
    }
}

async fn a_signal_stops_the_relay_cleanly<DB: TestDb>(w: &World<DB>) {
    w.queue("q").await;
    for name in ["INT", "TERM"] {
        let relay = w.spawn_relay(&w.url);
        w.enqueue([w.message("q", name)]).await;
        w.drained().await;
        signal(&relay, name).await;
        assert_eq!(finish(relay, b"").await.ok(), "1 confirmed, 0 dead-lettered, 0 pending\n");
    }
}

async fn wrong_calls_exit_with_2_and_failures_with_1<DB: TestDb>(w: &World<DB>) {
    w.cli("dead purge").await.fails(2, "--all");
    w.cli("dead replay --to-routing-key q").await.fails(2, "--all");
    w.cli("dead discard --all --id 1").await.fails(2, "cannot be used with");
    w.cli("relay --retry-initial 5").await.fails(2, "unit");
    w.cli("relay --amqp-url 127.0.0.1").await.fails(2, "bad broker URL");
    w.cli("status --database-url sqlite:x.db?mode=ro").await.fails(2, "writable file");
    w.cli("status --name Bad").await.fails(2, "outbox name");
    w.cli("dead show none").await.fails(1, "no dead letter");
    w.cli("enqueue no-such-file").await.fails(1, "no-such-file");
    w.cli("--name other status").await.fails(1, "lapin-outbox migrate");
    w.cli("migrate --name other").await.ok();
    w.cli("dead --name other list").await.ok();
}

#[tokio::test]
async fn only_migrate_creates_a_sqlite_file() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}", folder.path().join("new.db").display());
    let run =
        async |args: &[&str]| finish(command(&url, "").args(args).spawn().unwrap(), b"").await;
    run(&["migrate", "--print"]).await.ok();
    run(&["status"]).await.fails(1, "does not exist");
    run(&["migrate"]).await.ok();
    assert!(run(&["status"]).await.ok().starts_with("pending"));
}

async fn run_on(database_url: &str, args: &str) -> Ran {
    finish(command(database_url, "").args(args.split(' ')).spawn().unwrap(), b"").await
}

/// The test server's URL, with `parameters` added.
fn postgres_url_with(parameters: &str) -> String {
    let url = setting("DATABASE_URL");
    format!("{url}{}{parameters}", if url.contains('?') { '&' } else { '?' })
}

#[test]
fn a_schema_in_the_database_url_is_where_the_tables_are() {
    run(async |w: &World<sqlx::Postgres>| {
        w.enqueue(w.messages("q", 0..3)).await;
        for parameter in ["schema", "currentSchema", "search_path"] {
            let url = postgres_url_with(&format!("{parameter}={}", w.name));
            let status: Value =
                serde_json::from_str(&run_on(&url, "status --json").await.ok()).unwrap();
            assert_eq!(status["pending"], 3, "{parameter}");
        }

        let schema = format!(r#""My app, {}""#, w.name);
        w.sql(format!("CREATE SCHEMA {schema}")).await;
        let url = postgres_url_with(&format!("schema=My%20app,%20{}", w.name));
        let migrated = run_on(&url, "migrate").await;
        let table = format!("pg_class WHERE oid = to_regclass('{schema}.outbox_messages')");
        let tables = w.count(&table).await;
        w.sql(format!("DROP SCHEMA {schema} CASCADE")).await;
        assert_eq!((migrated.code, tables), (0, 1), "{}", migrated.err);
    });
}

#[test]
fn ssl_true_in_the_database_url_never_connects_in_plain_text() {
    run(async |w: &World<sqlx::Postgres>| {
        // The shared test server offers no TLS.
        run_on(&format!("{}&ssl=true", w.database_url), "status").await.fails(1, "TLS");
        run_on(&format!("{}&ssl=false", w.database_url), "status").await.ok();
    });
}

#[tokio::test]
async fn a_database_url_parameter_that_cannot_be_obeyed_is_refused_by_name() {
    for (parameters, named) in [
        ("target_session_attrs=read-write", "`target_session_attrs`"),
        ("sslMode=require", "`sslMode`"),
        ("options[search_path=app", "`options[search_path`"),
        ("ssl=maybe", "`ssl`"),
        ("ssl=true&sslmode=disable", "`ssl`"),
        ("schema=", "`schema`"),
        ("schema=a&currentSchema=b", "`currentSchema`"),
        ("schema=a&options=-csearch_path%3Db", "`schema`"),
        ("application_name=a#b&sslmode=require", "#"),
    ] {
        run_on(&postgres_url_with(parameters), "status").await.fails(2, named);
    }
    run_on("sqlite:x.db?schema=app", "status").await.fails(2, "`schema`");
}

#[tokio::test]
async fn a_sqlite_url_that_names_no_file_is_refused() {
    for url in ["sqlite:", "sqlite://", "sqlite:?mode=rwc", "sqlite:file:", "sqlite::memory:"] {
        run_on(url, "migrate").await.fails(2, "bad database URL");
    }
    run_on("sqlite:", "migrate --print").await.ok();
}
