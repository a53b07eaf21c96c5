//! A SQLite file that is moved away, or replaced, under running processes.

use std::assert_matches;
use std::path::{Path, PathBuf};

use lapin_outbox::{Error, Filter, Message, Outbox, Outcome};
use sqlx::Sqlite;

use crate::support::*;

const WITH_ITS_LOG: &[&str] = &["", "-wal", "-shm"];

fn path_of(w: &World<Sqlite>, name: &str) -> PathBuf {
    Path::new(w.database_url.trim_start_matches("sqlite:")).with_file_name(name)
}

fn rename(w: &World<Sqlite>, from: &str, to: &str, suffixes: &[&str]) {
    for suffix in suffixes {
        std::fs::rename(
            path_of(w, &format!("{from}{suffix}")),
            path_of(w, &format!("{to}{suffix}")),
        )
        .unwrap();
    }
}

/// Makes the file `new.db`.
async fn another_file(w: &World<Sqlite>, messages: Vec<Message>) {
    let outbox = Outbox::open_sqlite(path_of(w, "new.db")).await.unwrap();
    outbox.migrate().await.unwrap();
    let mut tx = outbox.begin().await.unwrap();
    outbox.enqueue_all(&mut tx, messages).await.unwrap();
    tx.commit().await.unwrap();
    outbox.close().await;
}

#[test]
fn the_dashboard_gives_an_error_and_then_shows_the_new_file() {
    run::<Sqlite>(async |w| {
        w.kill(w.messages("typo", 0..30)).await;
        let (_process, url) = w.dashboard("").await;
        let pages = Pages(url);
        let confirmation = pages.get("?action=replay").await;
        pages.until("", "Dead 30").await;
        another_file(w, w.messages("q", 0..2)).await;

        rename(w, "outbox.db", "old.db", WITH_ITS_LOG);
        for (status, page) in [pages.request("", &[]).await, pages.submit(&confirmation, &[]).await]
        {
            assert_eq!(status, 503);
            assert_says(&page, &["Cannot reach the database", "has been moved or deleted"]);
        }
        assert!(!path_of(w, "outbox.db").exists());
        rename(w, "new.db", "outbox.db", &[""]);
        assert_says(&pages.until("", "Pending 2").await, &["Dead 0"]);
    });
}

#[test]
fn a_relay_and_a_consumer_stop_and_then_go_on_with_the_new_file() {
    run::<Sqlite>(async |w| {
        w.queue("q").await;
        let relay = w.start().await;
        let consumer = lapin_outbox::Consumer::builder(relay.clone(), w.named("q"));
        let consumer = consumer.start(|_, _| Box::pin(async { Ok(()) })).await.unwrap();
        let waiting = relay.publish(w.message("q", "old").with_delay(ms(3_600_000))).await.unwrap();
        another_file(w, w.messages("q", 0..3)).await;

        rename(w, "outbox.db", "old.db", WITH_ITS_LOG);
        until("the relay notices", async || !relay.health().is_ready()).await;
        assert!(relay.health().database_error.unwrap().contains("has been moved"));
        assert!(relay.publish(w.message("q", "refused")).await.is_err());
        assert_matches!(w.outbox.begin().await, Err(Error::FileMoved { .. }));
        rename(w, "new.db", "outbox.db", &[""]);
        until("the new file's messages are handled", async || consumer.health().handled == 3).await;
        // The new file's first row had its number.
        assert_eq!(waiting.wait(PATIENCE).await, Outcome::Unknown);
        until("all is well", async || {
            relay.health().is_healthy() && consumer.health().is_healthy()
        })
        .await;
    });
}

#[test]
fn a_file_that_is_moved_without_its_log_gets_its_last_commits() {
    run::<Sqlite>(async |w| {
        w.enqueue(w.messages("q", 0..5)).await;
        another_file(w, vec![w.message("q", "new")]).await;
        until("the connections are idle", async || {
            w.outbox.pool().num_idle() as u32 == w.outbox.pool().size()
        })
        .await;
        rename(w, "outbox.db", "old.db", &[""]);
        assert_matches!(w.outbox.stats().await, Err(Error::FileMoved { .. }));
        rename(w, "new.db", "outbox.db", &[""]);
        until("it goes on", async || w.outbox.stats().await.is_ok()).await;
        assert_eq!(w.find_ids(Filter::all()).await, ["new"]);
        let old = Outbox::open_sqlite(path_of(w, "old.db")).await.unwrap();
        assert_eq!(old.stats().await.unwrap().pending, 5);
    });
}

#[test]
fn a_new_file_is_not_opened_with_the_old_files_log() {
    run::<Sqlite>(async |w| {
        w.enqueue(w.messages("q", 0..5)).await;
        another_file(w, vec![w.message("q", "new")]).await;
        rename(w, "outbox.db", "old.db", &[""]);
        rename(w, "new.db", "outbox.db", &[""]);
        let is_refused =
            async || w.outbox.stats().await.is_err_and(|error| error.to_string().contains("-wal"));
        throughout(ms(2000), "it says what to do", is_refused).await;
        rename(w, "outbox.db", "old.db", &["-wal", "-shm"]);
        until("it goes on", async || w.outbox.stats().await.is_ok()).await;
        assert_eq!(w.find_ids(Filter::all()).await, ["new"]);
        let old = Outbox::open_sqlite(path_of(w, "old.db")).await.unwrap();
        assert_eq!(old.stats().await.unwrap().pending, 5);
    });
}
