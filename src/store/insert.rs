//! Stores new messages, and drops those whose idempotency key is taken.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::session::{Session, Sql};
use super::{Database, Store, fitting};
use crate::error::Error;
use crate::message::{Checked, Message, Schedule};
use crate::util::millis;

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// What a claim writes on a row: who holds it, and for how many milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub(crate) token: i64,
    pub(crate) lease: i64,
}

impl Stamp {
    // All tokens need eight bytes, so that SQLite can overwrite a row in place.
    pub(super) const NEVER_CLAIMED: i64 = -1_000_000_000_000_000_000;
    pub(super) const RELEASED: i64 = -2_000_000_000_000_000_000;

    /// A new relay's stamp.
    pub(crate) fn new(lease: Duration) -> Self {
        let random = uuid::Uuid::now_v7().as_u64_pair().1;
        Self { token: (random >> 2 | 1 << 62) as i64, lease: millis::of(lease) }
    }
}

const UNCLAIMED: Stamp = Stamp { token: Stamp::NEVER_CLAIMED, lease: 0 };

/// A message to insert, and whether it is born claimed.
#[derive(Clone)]
pub struct NewRow {
    pub(crate) checked: Checked,
    pub(crate) claimed: bool,
}

impl NewRow {
    pub(crate) fn unclaimed(checked: Checked) -> Self {
        Self { checked, claimed: false }
    }

    pub(crate) fn message(&self) -> &Message {
        &self.checked.message
    }

    pub(super) fn properties(&self) -> &[u8] {
        &self.checked.properties
    }

    pub(super) fn stamp(&self, claim: Stamp) -> Stamp {
        if self.claimed { claim } else { UNCLAIMED }
    }

    pub(super) fn delay(&self) -> i64 {
        match self.message().schedule {
            // The clock was rounded down, by up to this one millisecond.
            Some(Schedule::After(delay)) if !delay.is_zero() => millis::of(delay) + 1,
            _ => 0,
        }
    }

    pub(super) fn send_at(&self) -> i64 {
        self.message().send_at().map_or(0, millis::since_epoch)
    }
}

/// What became of a [`NewRow`].
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    /// Its row; for a duplicate, the first message's.
    pub(crate) seq: i64,
    /// For a duplicate, the first message's id and age.
    pub(crate) first: Option<(String, Duration)>,
}

/// Why the rows of a group commit are not known to be stored.
pub(crate) enum NotInserted {
    /// The database could not be reached. Nothing was written.
    Unreachable(Error),
    /// The database said no, perhaps to just one of the rows. Nothing was written.
    Refused(Error),
    /// An open transaction holds one of the idempotency keys. Nothing was written.
    Waiting,
    /// The answer was lost.
    Unknown(Error),
}

impl<DB: Database> Store<DB> {
    /// Inserts in the application's transaction.
    pub(crate) async fn insert_in(
        &self,
        conn: &mut DB::Connection,
        rows: &[NewRow],
        keep_keys: Duration,
    ) -> Result<Vec<Stored>, Error> {
        self.join(conn).await?.insert(rows, UNCLAIMED, keep_keys).await
    }

    /// Inserts and commits, all or nothing.
    pub(crate) async fn insert(
        &self,
        rows: &[NewRow],
        claim: Stamp,
        keep_keys: Duration,
    ) -> Result<Vec<Stored>, NotInserted> {
        let access = if rows.iter().any(|row| row.message().idempotency_key.is_some()) {
            Access::Impatient
        } else if next_batch(rows).len() == rows.len() {
            Access::Statement
        } else {
            Access::Write
        };
        let mut began = false;
        let outcome = self.run(access, |mut session| {
            began = true;
            async move { session.insert(rows, claim, keep_keys).await }.boxed()
        });
        outcome.await.map_err(|error| match &error {
            _ if !began => NotInserted::Unreachable(error),
            Error::Database(cause) if DB::is_lock_timeout(cause) => NotInserted::Waiting,
            Error::Database(cause) if DB::is_refusal(cause) => NotInserted::Refused(error),
            _ => NotInserted::Unknown(error),
        })
    }
}

fn next_batch(rows: &[NewRow]) -> &[NewRow] {
    &rows[..fitting(rows.iter().take(BATCH_ROWS).map(|row| row.checked.size()), BATCH_BYTES)]
}

const TAKE_KEYS: &str = "
    INSERT INTO outbox_idempotency_keys (name, id, seq, stored_at, expires_at)
    SELECT value ->> 0, value ->> 1, CAST(value ->> 2 AS BIGINT), now!(), now!() + $2
    FROM records!($1) AS r WHERE true
    ON CONFLICT (name) DO NOTHING";

impl<DB: Database> Session<'_, '_, DB> {
    pub(super) async fn insert(
        &mut self,
        rows: &[NewRow],
        claim: Stamp,
        keep_keys: Duration,
    ) -> Result<Vec<Stored>, Error> {
        let mut stored = Vec::with_capacity(rows.len());
        while stored.len() < rows.len() {
            let (start, batch) = (stored.len(), next_batch(&rows[stored.len()..]));
            let seqs = DB::insert(self, batch, claim).await?;
            if seqs.len() != batch.len() {
                return Err(sqlx::Error::Protocol("a trigger skipped some rows".into()).into());
            }
            stored.extend(seqs.into_iter().map(|seq| Stored { seq, first: None }));
            // Rows before keys: if the caller gives up in between and commits anyway, that is a
            // duplicate. The other way round it would be a key with no message, which is a loss.
            self.drop_duplicates(batch, &mut stored[start..], keep_keys).await?;
        }
        Ok(stored)
    }

    async fn drop_duplicates(
        &mut self,
        rows: &[NewRow],
        stored: &mut [Stored],
        keep_keys: Duration,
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
        let holders = self.take_keys(wanted, keep_keys).await?;
        let mut duplicates = Vec::new();
        for (row, stored) in rows.iter().zip(stored) {
            let holder = row.message().idempotency_key().and_then(|key| holders.get(key));
            if let Some((id, seq, age)) = holder.filter(|holder| holder.1 != stored.seq) {
                duplicates.push(stored.seq);
                *stored = Stored { seq: *seq, first: Some((id.clone(), *age)) };
            }
        }
        if !duplicates.is_empty() {
            let sql = Sql::Fresh("DELETE FROM outbox_messages WHERE seq in!($1)");
            self.execute(sql, &[Param::Ints(&duplicates)]).await?;
        }
        Ok(())
    }

    /// Takes each free key for the given message, and returns every key's holder and its age.
    async fn take_keys(
        &mut self,
        mut wanted: BTreeMap<&str, (&str, i64)>,
        keep_keys: Duration,
    ) -> Result<BTreeMap<String, (String, i64, Duration)>, Error> {
        let mut holders = BTreeMap::new();
        // Goes round again only for keys that had expired.
        while !wanted.is_empty() {
            let records: Vec<_> = wanted.iter().map(|(key, (id, seq))| (key, id, seq)).collect();
            let records = serde_json::json!(records).to_string();
            let params = [Param::Text(&records), Param::Int(millis::of(keep_keys))];
            if self.execute(TAKE_KEYS, &params).await? == wanted.len() as u64 {
                let ours = |(key, (id, seq)): (&str, (&str, i64))| {
                    (key.to_owned(), (id.to_owned(), seq, Duration::ZERO))
                };
                holders.extend(wanted.into_iter().map(ours));
                break;
            }
            let keys: Vec<_> = wanted.keys().map(ToString::to_string).collect();
            let sql = "SELECT name, id, seq, now!() - stored_at, expires_at <= now!()
                       FROM outbox_idempotency_keys WHERE name in!($1)";
            let mut expired = Vec::new();
            for row in self.fetch(Sql::Fresh(sql), &[Param::Texts(&keys)]).await? {
                let (key, seq) = (row.text(0)?, row.int(2)?);
                if row.flag(4)? && wanted.get(&*key).is_some_and(|ours| ours.1 != seq) {
                    expired.push(key);
                } else {
                    wanted.remove(&*key);
                    holders.insert(key, (row.text(1)?, seq, millis::to_duration(row.int(3)?)));
                }
            }
            if !expired.is_empty() {
                let sql = "DELETE FROM outbox_idempotency_keys
                           WHERE name in!($1) AND expires_at <= now!()";
                self.execute(Sql::Fresh(sql), &[Param::Texts(&expired)]).await?;
            }
        }
        Ok(holders)
    }
}
