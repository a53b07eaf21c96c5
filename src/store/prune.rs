//! Forgets what has expired, a small batch at a time.

use super::backend::{Access, Param};
use super::change::Change;
use super::session::Sql;
use super::table::Table;
use super::{Database, Store};
use crate::error::Error;
use crate::tuning::PAGE;

/// Each table whose rows expire, and its expired rows in the order of an index.
const EXPIRING: [(&str, &str); 5] = [
    ("outbox_withdrawn", "expires_at <= {now} ORDER BY expires_at"),
    ("outbox_inbox", "expires_at <= {now} ORDER BY expires_at"),
    // 31 days, for the dashboard's longest chart.
    ("outbox_activity", "minute < {now} / 60000 - 44640 ORDER BY minute"),
    (
        "outbox_sent",
        "sent_at <= {now} - coalesce((SELECT CAST(value AS BIGINT) FROM outbox_settings WHERE name = 'keep-sent'), 0)
         ORDER BY sent_at",
    ),
    (
        "outbox_dead_letters",
        "discarded_at IS NOT NULL
         AND discarded_at <= {now} - (SELECT CAST(value AS BIGINT) FROM outbox_settings WHERE name = 'keep-discarded')
         ORDER BY discarded_at",
    ),
];

const EXPIRED_KEYS: &str = "SELECT name FROM outbox_idempotency_keys WHERE expires_at <= {now} ORDER BY expires_at LIMIT $1";

impl<DB: Database> Store<DB> {
    /// Says whether more may be left. Takes no write lock when there is nothing to do.
    pub(crate) async fn prune(&self) -> Result<bool, Error> {
        let page = &[Param::count(PAGE)];
        let any = EXPIRING.map(|(table, expired)| {
            format!("(SELECT 1 FROM {table} WHERE {expired} LIMIT 1) IS NOT NULL")
        });
        let found = self.run(Access::IndexedRead, |mut session| {
            Box::pin(async move {
                let any = session
                    .fetch_one(Sql::Fresh(&format!("SELECT {}", any.join(", "))), &[])
                    .await?;
                Ok((any, session.fetch_texts(EXPIRED_KEYS, page).await?))
            })
        });
        let (any, keys) = found.await?;
        let mut more = keys.len() >= PAGE;
        for (column, (table, expired)) in EXPIRING.into_iter().enumerate() {
            if any.flag(column)? {
                more |= self.prune_page(table, expired).await?;
            }
        }
        if !keys.is_empty() {
            self.run(Access::Write, |mut session| {
                Box::pin(async move {
                    // A key that an open transaction is taking over is left for the next round.
                    let lock = "SELECT name FROM outbox_idempotency_keys WHERE name = ANY($1) FOR UPDATE SKIP LOCKED";
                    let keys = session.fetch_texts(lock, &[Param::Texts(&keys)]).await?;
                    session.forget_expired_keys(&keys).await
                })
            })
            .await?;
        }
        Ok(more)
    }

    /// Says whether more may be left.
    async fn prune_page(&self, table: &str, expired: &str) -> Result<bool, Error> {
        let page = format!("FROM {table} WHERE {expired} LIMIT {PAGE} FOR UPDATE SKIP LOCKED");
        let Some(with_bodies) =
            [Table::Sent, Table::Dead].into_iter().find(|known| known.name() == table)
        else {
            let sql = format!("DELETE FROM {table} WHERE ctid = ANY(ARRAY(SELECT ctid {page}))");
            return Ok(self.execute(Access::Write, Sql::Fresh(&sql), &[]).await? >= PAGE as u64);
        };
        self.run(Access::Write, |mut session| {
            Box::pin(async move {
                let locked =
                    session.fetch_ints(Sql::Fresh(&format!("SELECT seq {page}")), &[]).await?;
                let seqs = session.within_bytes(&[with_bodies], &locked).await?;
                if with_bodies == Table::Sent {
                    session
                        .execute(
                            "DELETE FROM outbox_sent WHERE seq = ANY($1)",
                            &[Param::Ints(seqs)],
                        )
                        .await?;
                } else {
                    let letters = session.lock_letters(seqs, i64::MAX, [false, true]).await?;
                    session.change_letters(&letters, Change::Purge, 0).await?;
                }
                Ok(locked.len() >= PAGE || seqs.len() < locked.len())
            })
        })
        .await
    }
}
