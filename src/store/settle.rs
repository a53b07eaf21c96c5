//! Writes what became of claimed rows. Every write checks the claim's token.

use std::collections::HashSet;

use futures_util::FutureExt;
use serde_json::json;

use super::backend::{Access, Param};
use super::job::{Failed, Token, Unsettled, Write};
use super::new_row::json;
use super::session::{Ending, Session, Sql};
use super::sql::{Returns, Routine};
use super::{Database, Fault, Store, fault};
use crate::error::Error;
use crate::util::millis;

pub(super) const ROUTINES: &[&Routine] = &[&DELETE_SIMPLE, &DELETE_SIMPLE_RUN, &DELETE];

/// Whether a confirmed row needs no hook, and the period of its idempotency key began within the last second.
const IS_SIMPLE: &str = "
    AND NOT EXISTS (SELECT 1 FROM outbox_settings WHERE name = 'confirm-hook')
    AND (idempotency_key IS NULL OR enqueued_at > (SELECT {now} - 1000))";
const IS_NOT_KEPT: &str =
    " AND NOT EXISTS (SELECT 1 FROM outbox_settings WHERE name = 'keep-sent')";

const DELETE_OURS: &str = "DELETE FROM outbox_messages WHERE token = $1 AND seq = ANY($2)";

pub(super) const DELETE: Routine = Routine {
    name: "delete",
    parameters: "bigint, bigint[]",
    returns: Returns::Count,
    impatient: false,
    sql: &[DELETE_OURS],
};

const DELETE_SIMPLE: Routine = Routine {
    name: "delete_simple",
    impatient: true,
    sql: &[DELETE_OURS, IS_SIMPLE, IS_NOT_KEPT],
    ..DELETE
};

/// A backlog is confirmed in unbroken runs, which take one descent of the index.
const DELETE_SIMPLE_RUN: Routine = Routine {
    name: "delete_simple_run",
    parameters: "bigint, bigint, bigint",
    sql: &[
        "DELETE FROM outbox_messages WHERE token = $1 AND seq BETWEEN $2 AND $3",
        IS_SIMPLE,
        IS_NOT_KEPT,
    ],
    ..DELETE_SIMPLE
};

// These three take a JSON array with one record for each row, and the token of a released row.

const RETRY: &str = "
    UPDATE outbox_messages
    SET token = $2, place = {retrying}, crashes = NULL, first_due_at = coalesce(first_due_at, due_at),
        due_at = {now} + CAST(value ->> 1 AS BIGINT),
        attempts = coalesce(CAST(value ->> 2 AS BIGINT), attempts),
        exchange = coalesce(value ->> 3, exchange), routing_key = coalesce(value ->> 4, routing_key),
        history = coalesce(value ->> 5, history), reason = coalesce(value ->> 6, reason),
        first_failed_at = coalesce(first_failed_at, {now}), failed_at = {now}
    FROM (SELECT value, CAST(value ->> 0 AS BIGINT) AS seq
          FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r) AS wanted
    WHERE outbox_messages.seq BETWEEN wanted.seq AND wanted.seq";

/// The message has arrived, so leaving its lane also frees its ordering key.
const AWAIT_HOOK: &str = "
    UPDATE outbox_messages
    SET token = $2, lane = -1, place = {retrying}, due_at = {now} + coalesce(CAST(value ->> 1 AS BIGINT), 0),
        first_due_at = CASE WHEN value ->> 1 IS NOT NULL THEN coalesce(first_due_at, due_at) END,
        reason = NULL, first_failed_at = coalesce(first_failed_at, {now}), failed_at = {now},
        hook_attempts = hook_attempts + CASE WHEN value ->> 1 IS NULL THEN 0 ELSE 1 END
    FROM (SELECT value, CAST(value ->> 0 AS BIGINT) AS seq
          FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r) AS wanted
    WHERE outbox_messages.seq BETWEEN wanted.seq AND wanted.seq";

const BURY: &str = "
    INSERT INTO outbox_dead_letters (seq, enqueued_at, died_at, attempts, mandatory, id, exchange,
        routing_key, ordering_key, reason, detail, history, properties, body, lane, idempotency_key,
        origin_exchange, origin_routing_key, reference, is_resend, first_failed_at)
    SELECT m.seq, m.enqueued_at, {now}, CAST(value ->> 1 AS BIGINT), m.mandatory, m.id,
        value ->> 2, value ->> 3, m.ordering_key, value ->> 4, value ->> 5, value ->> 6,
        m.properties, m.body, m.lane, m.idempotency_key,
        CASE WHEN m.lane > 0 THEN m.exchange END, CASE WHEN m.lane > 0 THEN m.routing_key END, m.reference,
        m.is_resend, m.first_failed_at
    FROM (SELECT value, CAST(value ->> 0 AS BIGINT) AS seq
          FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r) AS wanted
    CROSS JOIN outbox_messages AS m WHERE m.seq BETWEEN wanted.seq AND wanted.seq AND m.token <> $2";

const HOLD: &str = "UPDATE outbox_messages SET token = $2, place = {held} WHERE seq = ANY($1)";
const RELEASE: &str = "UPDATE outbox_messages SET token = $2 WHERE seq = ANY($1)";

/// Copies the rows `$1` to the kept messages, if the setting asks for that. More conditions may follow.
const KEEP_SENT: &str = "
    INSERT INTO outbox_sent (seq, enqueued_at, sent_at, mandatory, id, exchange, routing_key,
                             ordering_key, properties, body, reference, expires_at, attempts, history)
    SELECT seq, enqueued_at, (SELECT {now}), mandatory, id, exchange, routing_key, ordering_key, properties, body,
        reference, expires_at, attempts, history
    FROM outbox_messages
    WHERE seq = ANY($1) AND lane + 0 <= 0 AND is_resend IS NULL
      AND EXISTS (SELECT 1 FROM outbox_settings WHERE name = 'keep-sent')";

/// The token of each of these rows that has not been delivered. It is 0 for one that has left the
/// table as a dead letter or was withdrawn.
const UNDELIVERED: &str = "
    SELECT seq, token FROM outbox_messages WHERE seq = ANY($1)
    UNION ALL SELECT seq, 0 FROM outbox_dead_letters WHERE seq = ANY($1)
    UNION ALL SELECT seq, 0 FROM outbox_withdrawn WHERE seq = ANY($1)";

type Change = (i64, Write);

fn seqs(changes: &[&Change]) -> Vec<i64> {
    changes.iter().map(|(seq, _)| *seq).collect()
}

impl<DB: Database> Store<DB> {
    /// Usually one statement. If one of several transactions fails, the rows left count as busy.
    pub(crate) async fn settle(&self, batch: &[Change], token: Token) -> Unsettled {
        let mut unsettled = Unsettled::default();
        let (deletions, mut others): (Vec<_>, Vec<_>) =
            batch.iter().partition(|(_, write)| write.is_deletion());
        match self.delete_simple(&seqs(&deletions), token).await {
            Ok(true) => {}
            Ok(false) => others.extend(deletions),
            Err(error) => {
                let busy = batch.iter().map(|(seq, _)| *seq).collect();
                return Unsettled { busy, error: Some(error), ..unsettled };
            }
        }
        // Halves each part that the database refuses, so that a refused row hurts only itself.
        let mut parts = vec![&others[..]];
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            let outcome = self.run(Access::Write, |mut session| {
                async move { session.write(part, token).await }.boxed()
            });
            match outcome.await {
                Ok(written) => {
                    unsettled.lost.extend(written.lost);
                    unsettled.busy.extend(written.busy);
                    unsettled.left_for_hook.extend(written.left_for_hook);
                }
                Err(error) if fault::<DB>(&error) != Fault::RowRefused => {
                    parts.iter().chain([&part]).for_each(|part| unsettled.busy.extend(seqs(part)));
                    return Unsettled { error: Some(error), ..unsettled };
                }
                Err(error) if part.len() == 1 => {
                    unsettled.refused.insert(part[0].0);
                    unsettled.refusal = Some(error);
                }
                Err(_) => parts.extend(part.chunks(part.len().div_ceil(2)).rev()),
            }
        }
        if !unsettled.refused.is_empty() {
            // A row whose number a dead letter has already cannot be buried.
            let refused: Vec<_> = unsettled.refused.iter().copied().collect();
            for seq in self.repair_sequence(&refused).await.unwrap_or_default() {
                if unsettled.refused.remove(&seq) {
                    unsettled.lost.insert(seq);
                }
            }
        }
        unsettled
    }

    /// The usual case, in one statement, or in two while sent messages are kept. Says whether that deleted every row.
    async fn delete_simple(&self, seqs: &[i64], token: Token) -> Result<bool, Error> {
        let (Some(&first), Some(&last)) = (seqs.first(), seqs.last()) else { return Ok(true) };
        let token = Param::Int(token.0);
        let (routine, params) = match seqs.iter().copied().eq(first..=last) {
            true => (&DELETE_SIMPLE_RUN, &[token, Param::Int(first), Param::Int(last)][..]),
            false => (&DELETE_SIMPLE, &[token, Param::Ints(seqs)][..]),
        };
        let deleted = match self.execute(Access::WriteRoutine, routine.into(), params).await {
            Ok(0) => self.keep_simple(seqs, token).await,
            outcome => outcome,
        };
        match deleted {
            Ok(deleted) => Ok(deleted == seqs.len() as u64),
            Err(error) => match fault::<DB>(&error) {
                Fault::RowRefused => Ok(false),
                Fault::LockTimeout if !DB::SINGLE_WRITER => Ok(false),
                _ => Err(error),
            },
        }
    }

    /// Moves all of the rows to the kept messages, or none. So it need not lock them first, which would
    /// cost as much as deleting them.
    async fn keep_simple(&self, seqs: &[i64], token: Param<'_>) -> Result<u64, Error> {
        self.run(Access::ImpatientWrite, |mut session| {
            Box::pin(async move {
                let (keep, all) = (format!("{KEEP_SENT}{IS_SIMPLE}"), seqs.len() as u64);
                let is_whole = session.execute(Sql::Fresh(&keep), &[Param::Ints(seqs)]).await?
                    == all
                    && session.execute(DELETE_OURS, &[token, Param::Ints(seqs)]).await? == all;
                if !is_whole {
                    *session.ending = Ending::RollBack;
                }
                Ok(if is_whole { all } else { 0 })
            })
        })
        .await
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Locks the rows that are still ours, and writes those.
    async fn write(&mut self, changes: &[&Change], token: Token) -> Result<Unsettled, Error> {
        let locked = self.lock_ours(&seqs(changes), token).await?;
        let (ours, missing): (Vec<&Change>, Vec<&Change>) =
            changes.iter().partition(|(seq, _)| locked.contains(seq));
        let mut unsettled = self.account_for(&missing, token).await?;
        let has_confirmed = ours.iter().any(|(_, write)| matches!(write, Write::Confirmed));
        let needs_hook = has_confirmed && self.settings().await?.confirm_hook;

        let [mut sent, mut buried, mut held, mut released] = [const { Vec::new() }; 4];
        let [mut retries, mut for_hook, mut burials] = [const { Vec::new() }; 3];
        for &(seq, ref write) in ours {
            match write {
                Write::Confirmed if needs_hook => {
                    for_hook.push(json!([seq]));
                    unsettled.left_for_hook.insert(seq);
                }
                Write::Confirmed | Write::Delete => sent.push(seq),
                Write::Hold => held.push(seq),
                Write::Release => released.push(seq),
                Write::RetryHook(after) => for_hook.push(json!([seq, millis::of(*after)])),
                Write::Postpone(after) => retries.push(json!([seq, millis::of(*after)])),
                Write::Retry(after, failed) => {
                    let Failed { attempts, destination: to, history } = &**failed;
                    let reason = history.0.last().map(|last| last.reason);
                    let (after, history) = (millis::of(*after), history.encode());
                    retries.push(json!([
                        seq,
                        after,
                        attempts,
                        to.exchange,
                        to.routing_key,
                        history,
                        reason
                    ]));
                }
                Write::Bury(failed) => {
                    let Failed { attempts, destination: to, history } = &**failed;
                    let (reason, detail) =
                        history.0.last().map(|last| (last.reason, &last.detail)).unzip();
                    let history = history.encode();
                    burials.push(json!([
                        seq,
                        attempts,
                        to.exchange,
                        to.routing_key,
                        reason,
                        detail,
                        history
                    ]));
                    buried.push(seq);
                }
            }
        }
        let free = Param::Int(Token::RELEASED.0);
        for (sql, records) in [(RETRY, retries), (AWAIT_HOOK, for_hook), (BURY, burials)] {
            if !records.is_empty() {
                self.execute(sql, &[Param::Text(&json(&records)), free]).await?;
            }
        }
        for (sql, seqs) in [(HOLD, held), (RELEASE, released)] {
            if !seqs.is_empty() {
                self.execute(sql, &[Param::Ints(&seqs), free]).await?;
            }
        }
        self.record_sending(&sent).await?;
        sent.append(&mut buried);
        if !sent.is_empty() {
            self.execute(DELETE_OURS, &[Param::Int(token.0), Param::Ints(&sent)]).await?;
        }
        Ok(unsettled)
    }

    /// Locks those of the rows that are ours and that no other transaction has locked.
    pub(super) async fn lock_ours(
        &mut self,
        seqs: &[i64],
        token: Token,
    ) -> Result<HashSet<i64>, Error> {
        let sql = "SELECT seq FROM outbox_messages WHERE token = $1 AND seq = ANY($2) FOR UPDATE SKIP LOCKED";
        let locked =
            self.fetch_ints(Sql::Fresh(sql), &[Param::Int(token.0), Param::Ints(seqs)]).await?;
        Ok(locked.into_iter().collect())
    }

    /// Finds out why these rows could not be locked. A row to delete that is in no table has been
    /// deleted already, by the first try or by one whose answer was lost.
    async fn account_for(&mut self, missing: &[&Change], token: Token) -> Result<Unsettled, Error> {
        let mut unsettled = Unsettled::default();
        if missing.is_empty() {
            return Ok(unsettled);
        }
        let others = missing.iter().filter(|(_, write)| !write.is_deletion());
        unsettled.lost.extend(others.map(|(seq, _)| *seq));
        for row in self.fetch(UNDELIVERED, &[Param::Ints(&seqs(missing))]).await? {
            let is_ours = row.int(1)? == token.0;
            if is_ours { &mut unsettled.busy } else { &mut unsettled.lost }.insert(row.int(0)?);
        }
        unsettled.lost.retain(|seq| !unsettled.busy.contains(seq));
        Ok(unsettled)
    }

    /// Writes what must outlast these confirmed rows, which are about to be deleted.
    pub(super) async fn record_sending(&mut self, seqs: &[i64]) -> Result<(), Error> {
        if !seqs.is_empty() {
            self.start_key_periods(seqs).await?;
            let keep = format!("{KEEP_SENT} ON CONFLICT (seq) DO NOTHING");
            self.execute(Sql::Fresh(&keep), &[Param::Ints(seqs)]).await?;
        }
        Ok(())
    }
}
