//! The examples in `examples/drivers` each commit one order and roll another back.

use sqlx::{Postgres, Sqlite};
use tokio::process::Command;

use crate::support::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/drivers");

/// Runs the example that `command` gives for a queue's name.
fn sends_only_what_it_commits<DB: TestDb>(command: impl FnOnce(&World<DB>, String) -> Command) {
    run(async |w: &World<DB>| {
        w.queue("q").await;
        let mut example = command(w, w.named("q"));
        output_of(example.env("DATABASE_URL", &w.database_url).current_dir(FOLDER)).await;
        w.cli("relay --until-empty").await.ok();
        let arrived = w.take("q").await;
        assert_eq!(arrived.iter().map(|one| &one.data[..]).collect::<Vec<_>>(), [b"1"]);
        assert_eq!(arrived[0].properties.delivery_mode(), &Some(2));
        assert_eq!(arrived[0].properties.content_type(), &Some("application/json".into()));
        assert_eq!(w.ints("SELECT CAST(id AS BIGINT) FROM orders").await, [1]);
    });
}

fn rust<DB: TestDb>(example: &str) {
    sends_only_what_it_commits::<DB>(|_, queue| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "run",
            "--quiet",
            "--target-dir",
            "../../target/drivers",
            "--bin",
            example,
            &queue,
        ]);
        cargo
    });
}

#[test]
#[ignore = "builds other drivers"]
fn sea_orm() {
    rust::<Postgres>("sea_orm");
}

#[test]
#[ignore = "builds other drivers"]
fn diesel() {
    rust::<Sqlite>("diesel");
}

#[test]
#[ignore = "builds other drivers"]
fn tokio_postgres() {
    rust::<Postgres>("tokio_postgres");
}

#[test]
#[ignore = "builds other drivers"]
fn sqlx_0_8() {
    rust::<Postgres>("sqlx_0_8");
}

#[test]
#[ignore = "needs Python"]
fn python() {
    sends_only_what_it_commits::<Sqlite>(|_, queue| {
        let mut python = Command::new("python3");
        python.args(["python.py", &queue]);
        python
    });
}

#[test]
#[ignore = "needs psql"]
fn trigger() {
    sends_only_what_it_commits::<Postgres>(|w, queue| {
        let mut psql = Command::new("psql");
        psql.args([&w.database_url, "--set=ON_ERROR_STOP=1", "--file=trigger.sql"]);
        psql.arg(format!("--set=queue={queue}"));
        psql
    });
}
