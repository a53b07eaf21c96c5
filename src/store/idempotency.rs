//! Idempotency keys. A key is remembered while its message waits, and for a period after that.
//!
//! `stored_at` is when the key's message was last known to be waiting, and `expires_at` is always
//! one period later.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Database;
use super::backend::Param;
use super::new_row::{NewRow, Stored, json};
use super::session::{Session, Sql};
use crate::error::Error;
use crate::util::millis;

const TAKE: &str = "
    INSERT INTO outbox_idempotency_keys (name, id, seq, stored_at, expires_at)
    SELECT value ->> 0, value ->> 1, CAST(value ->> 2 AS BIGINT), {now}, {now} + $2
    FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r WHERE true
    ON CONFLICT (name) DO NOTHING";

/// Starts the period again. A condition follows.
const RENEW: &str = "
    UPDATE outbox_idempotency_keys SET expires_at = {now} + expires_at - stored_at, stored_at = {now}
    WHERE ";

/// A key's message: its id, its row, and how long ago it was last seen.
type Holder = (String, i64, Duration);

impl<DB: Database> Session<'_, '_, DB> {
    /// Deletes those of the rows just inserted whose keys are taken, and marks them in `stored`.
    pub(super) async fn drop_duplicates(
        &mut self,
        rows: &[NewRow],
        stored: &mut [Stored],
        period: Duration,
    ) -> Result<(), Error> {
        // Sorted, so that two batches wait for each other's keys in one order and cannot deadlock.
        let mut wanted = BTreeMap::new();
        for (row, stored) in rows.iter().zip(&*stored) {
            if let Some(key) = row.message().idempotency_key() {
                wanted.entry(key).or_insert((row.message().id(), stored.seq));
            }
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let holders = self.take_keys(wanted, period).await?;
        let mut duplicates = Vec::new();
        for (row, stored) in rows.iter().zip(stored) {
            let holder = row.message().idempotency_key().and_then(|key| holders.get(key));
            if let Some((id, seq, age)) = holder.filter(|holder| holder.1 != stored.seq) {
                duplicates.push(stored.seq);
                *stored = Stored { seq: *seq, first: Some((id.clone(), *age)) };
            }
        }
        if !duplicates.is_empty() {
            let sql = Sql::Fresh("DELETE FROM outbox_messages WHERE seq = ANY($1)");
            self.execute(sql, &[Param::Ints(&duplicates)]).await?;
        }
        Ok(())
    }

    /// Takes each free key for the given message, and returns every key's holder.
    async fn take_keys(
        &mut self,
        mut wanted: BTreeMap<&str, (&str, i64)>,
        period: Duration,
    ) -> Result<BTreeMap<String, Holder>, Error> {
        let mut holders = BTreeMap::new();
        // Goes round again only for keys that had expired.
        while !wanted.is_empty() {
            let records: Vec<_> = wanted.iter().map(|(key, (id, seq))| (key, id, seq)).collect();
            let records = json(&records);
            let params = [Param::Text(&records), Param::Int(millis::of(period))];
            if self.execute(TAKE, &params).await? == wanted.len() as u64 {
                let ours = |(key, (id, seq)): (&str, (&str, i64))| {
                    (key.to_owned(), (id.to_owned(), seq, Duration::ZERO))
                };
                holders.extend(wanted.into_iter().map(ours));
                break;
            }
            let keys: Vec<_> = wanted.keys().map(ToString::to_string).collect();
            let sql =
                "SELECT name, id, seq, {now} - stored_at, expires_at <= {now} AND NOT {is_waiting}
                       FROM outbox_idempotency_keys WHERE name = ANY($1)";
            let mut expired = Vec::new();
            for row in self.fetch(Sql::Fresh(sql), &[Param::Texts(&keys)]).await? {
                let key = row.text(0)?;
                if row.flag(4)? {
                    expired.push(key);
                } else {
                    wanted.remove(&*key);
                    let age = millis::to_duration(row.int(3)?);
                    holders.insert(key, (row.text(1)?, row.int(2)?, age));
                }
            }
            self.forget_expired_keys(&expired).await?;
        }
        Ok(holders)
    }

    /// Deletes those of `keys` that have expired, but renews those whose messages still wait.
    pub(super) async fn forget_expired_keys(&mut self, keys: &[String]) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        let expired = "name = ANY($1) AND expires_at <= {now}";
        for sql in [
            format!("DELETE FROM outbox_idempotency_keys WHERE {expired} AND NOT {{is_waiting}}"),
            format!("{RENEW} {expired} AND {{is_waiting}}"),
        ] {
            self.execute(Sql::Fresh(&sql), &[Param::Texts(keys)]).await?;
        }
        Ok(())
    }

    /// Starts the period of the keys of these rows, which are about to leave `outbox_messages`.
    pub(super) async fn start_key_periods(&mut self, seqs: &[i64]) -> Result<(), Error> {
        let sql = format!(
            "{RENEW} name = ANY(ARRAY(SELECT idempotency_key FROM outbox_messages
                                      WHERE seq = ANY($1) AND idempotency_key IS NOT NULL))"
        );
        self.execute(Sql::Fresh(&sql), &[Param::Ints(seqs)]).await.map(drop)
    }
}
