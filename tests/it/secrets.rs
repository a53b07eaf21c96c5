//! Passwords and bodies stay out of logs, errors and `Debug` output.

use std::assert_matches;

use lapin_outbox::{Broker, BrokerState, Message, Outcome};
use serde_json::json;

use crate::support::*;

on_both!(
    no_password_or_body_shows_in_the_commands_output,
    no_password_or_body_shows_in_debug_output
);

const MARKER: &str = "S3CRETmarker";

fn malformed(scheme: &str) -> Vec<String> {
    let forms = [
        "://user:M@127.0.0.1:port/x",
        "://user:12/M@127.0.0.1/x",
        "://user:12?M@127.0.0.1/x",
        "://user:M#1@127.0.0.1/x",
        "://user:M",
        "://user:M@[::1/x",
        ":/user:M@127.0.0.1/x",
        "x://user:M@127.0.0.1/x",
        "//user:M@127.0.0.1/x",
    ];
    forms.iter().map(|form| format!("{scheme}{}", form.replace('M', MARKER))).collect()
}

#[track_caller]
fn assert_clean(output: &str) {
    let as_numbers = format!("{:?}", MARKER.as_bytes());
    for secret in [MARKER, as_numbers.trim_matches(['[', ']'])] {
        assert!(
            !output.to_lowercase().contains(&secret.to_lowercase()),
            "leaked in: {output:.2000}"
        );
    }
}

async fn no_password_or_body_shows_in_the_commands_output<DB: TestDb>(w: &World<DB>) {
    let trace = async |database: &str, broker: &str, args: &str| {
        let child =
            command(database, broker).env("RUST_LOG", "trace").args(args.split(' ')).spawn();
        let ran = finish(child.unwrap(), b"").await;
        assert_clean(&format!("{} {}", ran.out, ran.err));
        ran
    };
    let mut login: lapin::uri::AMQPUri = w.user_who_may_write(".*").await.parse().unwrap();
    login.authority.userinfo.password = MARKER.to_owned();
    let login = login.to_string();
    w.manage("PUT", &format!("users/{}", w.name), json!({"password": MARKER, "tags": ""})).await;
    w.queue("q").await;
    w.enqueue(
        ["q", "nowhere"].map(|key| Message::new(&w.name, key, MARKER).with_header("h", MARKER)),
    )
    .await;
    let relayed = trace(&w.database_url, &login, "relay --until-empty --max-attempts 1").await;
    assert!(relayed.code == 3 && relayed.err.contains("TRACE"), "{}", relayed.out);
    trace(&w.database_url, &login, "dead list --json").await.ok();

    for url in malformed("amqp") {
        trace(&w.database_url, &url, "relay").await.fails(2, "bad broker URL");
        trace(&w.database_url, &login, &format!("relay --amqp-url {url}"))
            .await
            .fails(2, "bad broker URL");
    }
    for url in malformed("postgres") {
        trace(&url, &login, "status").await.fails(2, "bad database URL");
        trace(&url, &login, "relay --help").await.ok();
    }
    let postgres = setting("DATABASE_URL");
    let stranger = format!("postgres://nobody:{MARKER}@{}/postgres", address_in(&postgres));
    trace(&stranger, &login, "status").await.fails(1, "nobody");
    for parameters in ["sslpassword=M", "password=x&M", "password=x&M=y", "M=y@127.0.0.1/x"] {
        let url =
            format!("postgres://{}?{}", address_in(&postgres), parameters.replace('M', MARKER));
        trace(&url, &login, "status").await.fails(2, "bad database URL");
    }
}

async fn no_password_or_body_shows_in_debug_output<DB: TestDb>(w: &World<DB>) {
    for url in malformed("amqp") {
        let error = Broker::url(url).unwrap_err();
        assert_clean(&format!("{error} {error:?}"));
    }
    let builder = w.builder_at(&format!("amqp://guest:{MARKER}@{}", address_in(&w.url)));
    assert_clean(&format!("{builder:?}"));
    let refused = builder.start().await.unwrap();
    until("the login fails", async || matches!(refused.health().broker, BrokerState::Down(_)))
        .await;
    assert_clean(&format!("{refused:?}"));

    let publisher = connected(w.builder().retry_policy(quick_retries(1))).await;
    let message = Message::new(&w.name, "nowhere", MARKER).with_header("h", MARKER);
    let outcome = publisher.publish(message.clone()).await.unwrap().wait(PATIENCE).await;
    assert_matches!(outcome, Outcome::Dead(_));
    assert_clean(&format!("{message:?} {outcome:?}"));

    // Postgres quotes a row that breaks a constraint.
    if DB::POSTGRES {
        w.sql("ALTER TABLE outbox_messages ADD CHECK (routing_key <> 'nowhere')").await;
        let error = format!("{:?}", publisher.publish(message).await.unwrap_err());
        assert!(error.contains("check constraint") && !error.contains("Failing row"), "{error}");
    }
}
