//! Enqueues with Diesel, on SQLite. Order 1 is committed, and order 2 is rolled back.
//!
//!     DATABASE_URL=sqlite:outbox.db cargo run --bin diesel QUEUE

use anyhow::{Context, Result, ensure};
use diesel::prelude::*;
use diesel::sql_query;
use diesel::sql_types::{Binary, Integer, Text};
use lapin_outbox::{Message, SqlOutbox};

fn main() -> Result<()> {
    let queue = std::env::args().nth(1).context("name a queue")?;
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL")?;
    let conn = &mut SqliteConnection::establish(url.trim_start_matches("sqlite:"))?;
    // A relay writes to the file too, and Diesel would not wait for it.
    sql_query("PRAGMA busy_timeout = 20000").execute(conn)?;
    sql_query("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)").execute(conn)?;
    let outbox = SqlOutbox::sqlite();

    let mut place = |order: i32| {
        conn.immediate_transaction(|tx| {
            let sql = "INSERT INTO orders (id) VALUES (?)";
            sql_query(sql).bind::<Integer, _>(order).execute(tx)?;

            let insert = outbox.statement(Message::json("", &queue, &order)?)?;
            let query = sql_query(&*insert.sql).bind::<Text, _>(insert.fields);
            query
                .bind::<Binary, _>(insert.properties)
                .bind::<Binary, _>(insert.body)
                .execute(tx)?;

            // An error rolls the transaction back.
            ensure!(order == 1, "out of stock");
            Ok(())
        })
    };
    place(1)?;
    ensure!(place(2).is_err_and(|error| error.to_string() == "out of stock"));
    Ok(())
}
