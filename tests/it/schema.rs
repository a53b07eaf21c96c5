//! The outbox is a good guest in the application's database.

use std::assert_matches;

use futures_util::future::join_all;
use lapin_outbox::{Broker, Error, Filter, ReliablePublisher};
use sqlx::migrate::{Migrate, Migrator};

use crate::support::*;

on_both!(
    the_applications_own_migrations_run_before_and_after,
    four_replicas_can_migrate_at_once,
    a_current_schema_is_left_alone,
    a_newer_schema_is_refused_only_if_it_says_so,
    a_missing_schema_is_named_and_leaves_the_transaction_usable,
    the_printed_sql_makes_a_working_outbox_that_shares_nothing_with_another,
);

async fn the_applications_own_migrations_run_before_and_after<DB: TestDb>(w: &World<DB>)
where
    DB::Connection: Migrate,
{
    let folder = tempfile::tempdir().unwrap();
    let add_migration = async |version: i64| {
        let sql = format!("CREATE TABLE app_{version} (id BIGINT)");
        std::fs::write(folder.path().join(format!("{version}_app.sql")), sql).unwrap();
        Migrator::new(folder.path()).await.unwrap().run(w.outbox.pool()).await.unwrap();
    };
    add_migration(1).await;
    w.outbox.clone().with_name("second").unwrap().migrate().await.unwrap();
    add_migration(2).await;
    assert_eq!(w.ints("SELECT version FROM _sqlx_migrations ORDER BY version").await, [1, 2]);
}

async fn four_replicas_can_migrate_at_once<DB: TestDb>(w: &World<DB>) {
    for round in 0..5 {
        let name = format!("round_{round}");
        let replicas = join_all((0..4).map(|_| DB::open(&w.database_url))).await;
        let replicas = replicas.into_iter().map(|outbox| outbox.with_name(&name).unwrap());
        let migrations = replicas.map(|outbox| tokio::spawn(async move { outbox.migrate().await }));
        join_all(migrations).await.into_iter().for_each(|outcome| outcome.unwrap().unwrap());
        assert_eq!(w.count(&format!("{name}_schema")).await, 2);
    }
}

async fn a_current_schema_is_left_alone<DB: TestDb>(w: &World<DB>) {
    w.enqueue([w.message("q", 1)]).await;
    let replica = DB::open(&w.database_url).await;
    // Any DDL would wait for this lock.
    let lock = w.lock_table().await;
    replica.migrate().await.unwrap();
    drop(lock);
    assert_eq!(w.stats().await.pending, 1);
}

async fn a_newer_schema_is_refused_only_if_it_says_so<DB: TestDb>(w: &World<DB>) {
    w.sql("INSERT INTO outbox_schema VALUES (7, 1); ALTER TABLE outbox_messages ADD later TEXT")
        .await;
    DB::open(&w.database_url).await.migrate().await.unwrap();
    w.queue("q").await;
    let publisher = connected(w.other_builder_at(&w.url).await).await;
    publisher.publish(w.message("q", 1)).await.unwrap();
    w.drained().await;

    w.sql("INSERT INTO outbox_schema VALUES (9, 8)").await;
    let migrating = DB::open(&w.database_url).await.migrate().await.unwrap_err();
    for error in [migrating, w.other_builder_at(&w.url).await.start().await.unwrap_err()] {
        assert_matches!(
            error,
            Error::SchemaTooNew { found: 9, oldest_compatible: 8, known: 2, .. }
        );
        assert!(error.to_string().contains("version 9") && error.to_string().contains("version 2"));
    }
}

async fn a_missing_schema_is_named_and_leaves_the_transaction_usable<DB: TestDb>(w: &World<DB>) {
    let absent = w.outbox.clone().with_name("absent").unwrap();
    let mut tx = w.outbox.begin().await.unwrap();
    let enqueueing = absent.enqueue(&mut tx, w.message("q", 1)).await.unwrap_err();
    w.outbox.enqueue(&mut tx, w.message("q", 2)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(w.stats().await.pending, 1);

    let builder = ReliablePublisher::builder(absent.clone(), Broker::url(&w.url).unwrap());
    let replaying = absent.dead_letters().replay(Filter::all()).await.unwrap_err();
    for error in [
        enqueueing,
        builder.start().await.unwrap_err(),
        absent.stats().await.unwrap_err(),
        replaying,
    ] {
        assert_matches!(error, Error::SchemaMissing { found: None, .. });
        assert!(error.to_string().contains("lapin-outbox migrate"));
    }
}

async fn the_printed_sql_makes_a_working_outbox_that_shares_nothing_with_another<DB: TestDb>(
    w: &World<DB>,
) {
    w.queue("q").await;
    w.enqueue([w.message("q", "default")]).await;
    let name = format!("outbox_{}", "x".repeat(25));
    w.sql(w.cli(&format!("migrate --print --name {name}")).await.ok()).await;
    let other = w.outbox.clone().with_name(&name).unwrap();
    let publisher =
        connected(ReliablePublisher::builder(other, Broker::url(&w.url).unwrap())).await;
    let receipt = publisher.publish(w.message("q", "other")).await.unwrap();
    assert_eq!(receipt.wait(PATIENCE).await, lapin_outbox::Outcome::Confirmed);
    assert_eq!((w.take_ids("q").await, w.stats().await.pending), (vec!["other".to_owned()], 1));
}

#[tokio::test]
async fn a_sqlite_database_in_utf16_is_refused() {
    let options = sqlx::sqlite::SqliteConnectOptions::new().pragma("encoding", "'UTF-16le'");
    let pool = sqlx::pool::PoolOptions::new().max_connections(1).connect_lazy_with(options);
    let refused = lapin_outbox::Outbox::<sqlx::Sqlite>::new(pool).migrate().await.unwrap_err();
    assert!(refused.to_string().contains("UTF-8"), "{refused}");
}
