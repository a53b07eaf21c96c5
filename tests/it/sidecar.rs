//! `lapin-outbox relay --config`.

use std::path::Path;

use lapin::options::BasicRejectOptions;
use lapin_outbox::{Message, Reason};
use sqlx::Sqlite;
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::*;

on_both!(
    the_example_is_a_whole_sidecar,
    each_destination_gets_its_own_policy_and_flags_override_the_file,
);

/// The command for a file with this text, and with no URLs in its environment.
fn relay(folder: &TempDir, text: impl AsRef<[u8]>) -> Command {
    let file = folder.path().join("sidecar.toml");
    std::fs::write(&file, text).unwrap();
    let mut relay = command("", "");
    relay.env_remove("DATABASE_URL").env_remove("AMQP_URL").arg("relay").arg("--config").arg(file);
    relay
}

async fn the_example_is_a_whole_sidecar<DB: TestDb>(w: &World<DB>) {
    let folder = tempfile::tempdir().unwrap();
    // With this test's names and free ports, and as some editors on Windows would save it.
    let example = |file: &str| {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(file);
        let text = std::fs::read_to_string(path).unwrap().replace("example.sidecar", &w.named("x"));
        format!(
            "\u{feff}{}",
            text.replace(":9464", ":0").replace(":8642", ":0").replace('\n', "\r\n")
        )
    };
    w.own(["x", "x.dead", "x.billing"]);
    let definitions = "sidecar-definitions.json";
    std::fs::write(folder.path().join(definitions), example(definitions)).unwrap();
    let mut relay = relay(&folder, example("sidecar.toml"));
    relay
        .env("DATABASE_URL", &w.database_url)
        .env("AMQP_URL", &w.url)
        .env("DASHBOARD_PASSWORD", "secret");
    let mut sidecar = relay.spawn().unwrap();
    let metrics = announced(sidecar.stderr.take().unwrap(), "metrics are at ").await;
    let dashboard = announced(sidecar.stdout.take().unwrap(), "is at ").await;

    w.enqueue([Message::new(w.named("x"), "order.placed", "").with_id("rejected")]).await;
    w.drained().await;
    let queue = w.named("x.billing");
    let got = w.channel.basic_get(queue.into(), Default::default()).await.unwrap().unwrap();
    got.reject(BasicRejectOptions { requeue: false }).await.unwrap();
    w.until_dead(1).await;
    assert_eq!(w.dead().await[0].reason, Reason::Rejected);
    assert!(http(&metrics, &[]).await.1.contains("confirmed"));
    assert_eq!(http(&dashboard, &[]).await.0, 401);
    assert!(
        http(&format!("{dashboard}?page=letters"), &["--user", ":secret"])
            .await
            .1
            .contains("rejected")
    );
    signal(&sidecar, "TERM").await;
    assert!(ends("the sidecar", sidecar.wait()).await.unwrap().success());
}

async fn each_destination_gets_its_own_policy_and_flags_override_the_file<DB: TestDb>(
    w: &World<DB>,
) {
    let folder = tempfile::tempdir().unwrap();
    let (exchange, database_url, url) = (&w.name, &w.database_url, &w.url);
    let text = format!(
        "database_url = '{database_url}'\n[broker]\nurls = '{url}'\n\
         [retry]\nmax_attempts = 2\ninitial = '1ms'\n\
         [[retry.for]]\nexchange = '{exchange}'\nmax_attempts = 3\n\
         [[retry.for]]\nexchange = '{exchange}'\nrouting_key = 'ladder'\ndelays = ['1ms', '1ms', '1ms']\n"
    );
    for (flags, general) in [(&[][..], 2), (&["--max-attempts", "5"], 5)] {
        w.enqueue([
            Message::new("", w.named("none"), ""),
            w.message("other", 1),
            w.message("ladder", 2),
        ])
        .await;
        let ran =
            finish(relay(&folder, &text).arg("--until-empty").args(flags).spawn().unwrap(), b"")
                .await;
        assert_eq!(ran.code, 3, "{}", ran.err);
        assert_eq!(
            w.dead().await.iter().map(|one| one.attempts).collect::<Vec<_>>(),
            [general, 3, 4]
        );
        w.cli("dead purge --all").await.ok();
    }
}

#[test]
fn a_bad_key_or_value_is_named_with_its_line_and_nothing_starts() {
    run(async |w: &World<Sqlite>| {
        w.queue("q").await;
        w.enqueue([w.message("q", "waiting")]).await;
        let folder = tempfile::tempdir().unwrap();
        let rule = "[[retry.for]]\nexchange = 'x'\n";
        let cases = [
            ("nmae = 'x'", 1, "unknown field `nmae`"),
            ("[retry]\n\nmax_atempts = 3", 3, "unknown field `max_atempts`"),
            ("[retry]\nmax_attempts = 0", 2, "nonzero"),
            ("[retry]\ninitial = 5", 2, "a duration in quotes"),
            ("lease = '1ms'", 1, "from 100 ms to 1 hour"),
            ("name = 'No'", 1, "outbox name"),
            ("name = 'a'\nname = 'b'", 2, "duplicate key"),
            ("database_url = postgres://u:secret@h", 1, ""),
            ("database_url = 'mysql://u:secret@h'", 1, "bad database URL"),
            ("[broker]\nurls = ['http://u:secret@h']", 2, "bad broker URL"),
            ("broker = 'amqp://u:secret@h'", 1, "expected a [table]"),
            ("[broker]\ncert = '-----BEGIN secret'", 2, "not its text"),
            ("[broker]\nurls = 1", 2, "a URL in quotes"),
            ("[broker]\nca = 'missing.pem'", 2, "missing.pem"),
            ("[broker]\ncert = 'sidecar.toml'", 2, "must be PEM"),
            ("[broker]\nkey = 'client.key'", 2, "needs a `cert`"),
            ("[window]\nmessages = 2_000_000", 2, "at most 1,000,000"),
            ("definitions = 'missing.json'", 1, "missing.json"),
            ("definitions = 'sidecar.toml'", 1, "bad definitions file"),
            ("[[archive]]\nprefetch = 1", 1, "missing field `queue`"),
            ("[[archive]]\nqueue = ''", 2, "cannot be empty"),
            ("[metrics]\nlisten = '9464'", 2, "address"),
            ("[dashboard]\nlisten = '0.0.0.0:0'", 2, "needs a password"),
            ("[dashboard]\nlisten = '127.0.0.1:0'\npassword = ['secret']", 3, "in quotes"),
            (&rule.repeat(2), 3, "an earlier policy"),
            (&format!("{rule}delays = []\nmax = '1s'"), 1, "not both"),
        ];
        for (text, line, cause) in cases {
            let mut relay = relay(&folder, format!("# A comment.\n{text}\n"));
            relay.env("DATABASE_URL", &w.database_url).env("AMQP_URL", &w.url).arg("--until-empty");
            let ran = finish(relay.spawn().unwrap(), b"").await;
            ran.fails(2, &format!("sidecar.toml\", line {}: ", line + 1));
            assert!(ran.err.contains(cause) && !ran.err.contains("secret"), "{}", ran.err);
        }
        finish(relay(&folder, b"\xff\xfen\0").spawn().unwrap(), b"").await.fails(2, "UTF-8");
        assert_eq!(w.depth("q").await, 0);
    });
}
