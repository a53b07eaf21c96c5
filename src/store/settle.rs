//! Writes what became of claimed messages. Every write checks the claim's token.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::time::Instant;

use super::backend::{Access, Param};
use super::insert::Stamp;
use super::session::Session;
use super::{Database, Store, is_lock_timeout};
use crate::error::{BoxError, Error, HandlerError};
use crate::message::{Destination, Message};
use crate::model::failure::History;
use crate::util::{millis, text};

/// How long the confirm hook may take over one batch.
const HOOK_DEADLINE: Duration = Duration::from_secs(5);
/// How long one settlement searches for the messages that the hook refuses.
const HOOK_SEARCH: Duration = Duration::from_secs(1);

pub(crate) type Hook<DB> = dyn for<'a> Fn(
        &'a mut <DB as sqlx::Database>::Connection,
        &'a [&'a Message],
    ) -> BoxFuture<'a, Result<(), BoxError>>
    + Send
    + Sync;

/// What to do to one claimed row.
#[derive(Clone)]
pub(crate) enum Write {
    /// Confirmed.
    Delete(Arc<Message>),
    /// Failed: due again after this long.
    Retry(Duration, Box<Failed>),
    /// Failed for good.
    Bury(Box<Failed>),
    /// Confirmed, but the hook refused it: due again after this long, only to be settled.
    Defer(Duration),
    /// Due again after this long, with no attempt charged.
    Postpone(Duration),
    /// Give the claim up.
    Release,
    /// Keep the claim for another lease.
    Renew,
}

/// A row's state after a failed attempt.
#[derive(Clone)]
pub(crate) struct Failed {
    pub(crate) attempts: u32,
    /// Where a retry goes, or how a dead letter is addressed.
    pub(crate) destination: Destination,
    /// Ends with this failure.
    pub(crate) history: History,
}

/// The rows that a settlement did not write. It wrote all the others.
#[derive(Default)]
pub(crate) struct Unsettled {
    /// Cancelled, or claimed by another relay.
    pub(crate) lost: HashSet<i64>,
    /// Still ours, but locked by an open transaction, or not reached because of `error`.
    pub(crate) busy: HashSet<i64>,
    /// Still ours, and refused by the hook.
    pub(crate) refused: HashSet<i64>,
    pub(crate) hook_error: Option<String>,
    pub(crate) error: Option<Error>,
}

type Change = (i64, Write);

/// Gives up the claim on each of `[seq, milliseconds, …]`, and makes it due again after that long.
macro_rules! put_off {
    ($more:literal) => {
        concat!(
            "UPDATE outbox_messages
             SET token = $2, lease_until = now!(), first_due_at = coalesce(first_due_at, due_at),
                 due_at = now!() + CAST(value ->> 1 AS BIGINT)",
            $more,
            " FROM records!($1) AS r WHERE seq is!(CAST(value ->> 0 AS BIGINT))"
        )
    };
}

const RETRY: &str = put_off!(
    ", attempts = CAST(value ->> 2 AS BIGINT), exchange = value ->> 3, routing_key = value ->> 4,
       history = value ->> 5"
);
const POSTPONE: &str = put_off!("");
/// The message has arrived, so it no longer holds up its ordering key.
const DEFER: &str = put_off!(", hook_failures = hook_failures + 1, ordering_key = NULL");

const BURY: &str = "
    INSERT INTO outbox_dead_letters (seq, enqueued_at, died_at, attempts, mandatory, id, exchange,
        routing_key, ordering_key, reason, detail, history, properties, body)
    SELECT m.seq, m.enqueued_at, now!(), CAST(value ->> 1 AS BIGINT), m.mandatory, m.id,
        value ->> 2, value ->> 3, m.ordering_key, value ->> 4, value ->> 5, value ->> 6,
        m.properties, m.body
    FROM records!($1) AS r JOIN outbox_messages AS m ON m.seq is!(CAST(value ->> 0 AS BIGINT))";

const DELETE: &str = "DELETE FROM outbox_messages WHERE seq in!($1) AND token = $2";

const DELETE_RUN: &str = "DELETE FROM outbox_messages WHERE seq BETWEEN $1 AND $2 AND token = $3";

fn seqs(changes: &[&Change]) -> Vec<i64> {
    changes.iter().map(|(seq, _)| *seq).collect()
}

fn confirmed((_, write): &Change) -> Option<&Message> {
    match write {
        Write::Delete(message) => Some(message),
        _ => None,
    }
}

impl<DB: Database> Store<DB> {
    /// Takes several transactions. If a later one fails, the rows not yet written count as busy.
    pub(crate) async fn settle(
        &self,
        changes: &[Change],
        claim: Stamp,
        hook: Option<&Hook<DB>>,
    ) -> Result<Unsettled, Error> {
        let mut unsettled = Unsettled::default();
        let (deletes, others): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| confirmed(change).is_some());
        self.write(&others, claim, &mut unsettled).await?;
        let mut left = vec![&deletes[..]];
        let outcome = match hook {
            Some(hook) => self.settle_through(hook, &mut left, claim, &mut unsettled).await,
            None => match self.delete_all(&seqs(&deletes), claim).await {
                Ok(false) => self.write(&deletes, claim, &mut unsettled).await,
                deleted => deleted.map(drop),
            },
        };
        if let Err(error) = outcome {
            left.into_iter().for_each(|batch| unsettled.busy.extend(seqs(batch)));
            unsettled.error = Some(error);
        }
        Ok(unsettled)
    }

    async fn write(
        &self,
        changes: &[&Change],
        claim: Stamp,
        unsettled: &mut Unsettled,
    ) -> Result<(), Error> {
        if changes.is_empty() {
            return Ok(());
        }
        self.run(Access::IndexedWrite, |mut session| {
            async move { session.write(changes, claim, unsettled).await.map(drop) }.boxed()
        })
        .await
    }

    /// The usual case, in one statement: every row is still ours and nobody has it locked.
    /// Otherwise deletes nothing.
    async fn delete_all(&self, seqs: &[i64], claim: Stamp) -> Result<bool, Error> {
        let (Some(&first), Some(&last)) = (seqs.first(), seqs.last()) else { return Ok(true) };
        let token = Param::Int(claim.token);
        // A backlog is confirmed in unbroken runs, which take one descent of the index.
        let (sql, params) = match seqs.iter().copied().eq(first..=last) {
            true => (DELETE_RUN, &[Param::Int(first), Param::Int(last), token][..]),
            false => (DELETE, &[Param::Ints(seqs), token][..]),
        };
        let outcome = self.run(Access::Impatient, |mut session| {
            Box::pin(async move {
                let all = session.execute(sql, params).await? == seqs.len() as u64;
                if all { Ok(()) } else { Err(sqlx::Error::RowNotFound.into()) }
            })
        });
        match outcome.await {
            Ok(()) => Ok(true),
            Err(Error::Database(sqlx::Error::RowNotFound)) => Ok(false),
            Err(error) if is_lock_timeout::<DB>(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Deletes in transactions that the hook joins, halving each batch that it refuses.
    async fn settle_through(
        &self,
        hook: &Hook<DB>,
        batches: &mut Vec<&[&Change]>,
        claim: Stamp,
        unsettled: &mut Unsettled,
    ) -> Result<(), Error> {
        let give_up = Instant::now() + HOOK_SEARCH;
        while let Some(batch) = batches.pop().filter(|batch| !batch.is_empty()) {
            let (mut called, mut complaint) = (false, None);
            let (call, complain, skipped) = (&mut called, &mut complaint, &mut *unsettled);
            let outcome = self.run(Access::IndexedWrite, |mut session| {
                Box::pin(async move {
                    let deleted = session.write(batch, claim, skipped).await?;
                    let messages: Vec<_> = deleted.into_iter().filter_map(confirmed).collect();
                    *call = !messages.is_empty();
                    if *call {
                        session.call(hook, &messages, complain).await?;
                    }
                    Ok(())
                })
            });
            match outcome.await {
                Ok(()) => continue,
                // The commit can fail too for what the hook wrote, under a deferred constraint.
                Err(error) if called => {
                    unsettled.hook_error =
                        Some(text::clean(complaint.unwrap_or_else(|| error.into())))
                }
                Err(error) => {
                    batches.push(batch);
                    return Err(error);
                }
            }
            if Instant::now() >= give_up {
                batches.drain(..).for_each(|rest| unsettled.refused.extend(seqs(rest)));
                unsettled.refused.extend(seqs(batch));
            } else if batch.len() == 1 {
                unsettled.refused.extend(seqs(batch));
            } else {
                let (earlier, later) = batch.split_at(batch.len() / 2);
                batches.extend([later, earlier]);
            }
        }
        Ok(())
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Locks the rows that are still ours, writes those, and returns their changes.
    pub(super) async fn write<'a>(
        &mut self,
        changes: &[&'a Change],
        claim: Stamp,
        unsettled: &mut Unsettled,
    ) -> Result<Vec<&'a Change>, Error> {
        let ours = self.lock_ours(changes, claim, unsettled).await?;
        let (mut deletes, mut releases, mut renewals) = (Vec::new(), Vec::new(), Vec::new());
        let [mut retries, mut postponed, mut deferrals, mut burials] = [const { Vec::new() }; 4];
        for (seq, write) in ours.iter().copied() {
            match write {
                Write::Delete(_) => deletes.push(*seq),
                Write::Release => releases.push(*seq),
                Write::Renew => renewals.push(*seq),
                Write::Postpone(after) => postponed.push(json!([seq, millis::of(*after)])),
                Write::Defer(after) => deferrals.push(json!([seq, millis::of(*after)])),
                Write::Retry(after, failed) => {
                    let Failed { attempts, destination: to, history } = &**failed;
                    let (after, history) = (millis::of(*after), history.encode());
                    retries.push(json!([
                        seq,
                        after,
                        attempts,
                        to.exchange,
                        to.routing_key,
                        history
                    ]));
                }
                Write::Bury(failed) => {
                    let Failed { attempts, destination: to, history } = &**failed;
                    let (reason, detail) = history.0.last().map(|f| (f.reason, &f.detail)).unzip();
                    let (exchange, key, history) =
                        (&to.exchange, &to.routing_key, history.encode());
                    burials.push(json!([seq, attempts, exchange, key, reason, detail, history]));
                    deletes.push(*seq);
                }
            }
        }
        let released = [Param::Int(Stamp::RELEASED)];
        for (sql, records, rest) in [
            (RETRY, retries, &released[..]),
            (POSTPONE, postponed, &released),
            (DEFER, deferrals, &released),
            (BURY, burials, &[]),
        ] {
            if !records.is_empty() {
                let records = serde_json::Value::Array(records).to_string();
                self.execute(sql, &[&[Param::Text(&records)], rest].concat()).await?;
            }
        }
        if !deletes.is_empty() {
            self.execute(DELETE, &[Param::Ints(&deletes), Param::Int(claim.token)]).await?;
        }
        self.release(&releases).await?;
        self.stamp(&renewals, claim).await?;
        Ok(ours)
    }

    async fn lock_ours<'a>(
        &mut self,
        changes: &[&'a Change],
        claim: Stamp,
        unsettled: &mut Unsettled,
    ) -> Result<Vec<&'a Change>, Error> {
        let token = Param::Int(claim.token);
        let sql = "SELECT seq FROM outbox_messages WHERE seq in!($1) AND token = $2 skip_locked!()";
        let locked = self.fetch_ints(sql, &[Param::Ints(&seqs(changes)), token]).await?;
        let locked = HashSet::<i64>::from_iter(locked);
        let (ours, missing): (Vec<_>, Vec<_>) =
            changes.iter().partition(|(seq, _)| locked.contains(seq));
        if !missing.is_empty() {
            let missing = seqs(&missing);
            let sql = "SELECT seq FROM outbox_messages WHERE seq in!($1) AND token = $2";
            unsettled.busy.extend(self.fetch_ints(sql, &[Param::Ints(&missing), token]).await?);
            unsettled.lost.extend(missing.into_iter().filter(|seq| !unsettled.busy.contains(seq)));
        }
        Ok(ours)
    }

    /// The rows must be locked and ours.
    pub(super) async fn release(&mut self, seqs: &[i64]) -> Result<(), Error> {
        self.stamp(seqs, Stamp { token: Stamp::RELEASED, lease: 0 }).await
    }

    pub(super) async fn stamp(&mut self, seqs: &[i64], stamp: Stamp) -> Result<(), Error> {
        if !seqs.is_empty() {
            let sql = "UPDATE outbox_messages SET token = $2, lease_until = now!() + $3
                       WHERE seq in!($1)";
            let params = [Param::Ints(seqs), Param::Int(stamp.token), Param::Int(stamp.lease)];
            self.execute(sql, &params).await?;
        }
        Ok(())
    }

    async fn call(
        &mut self,
        hook: &Hook<DB>,
        messages: &[&Message],
        complaint: &mut Option<HandlerError>,
    ) -> Result<(), Error> {
        if let Some(reset) = DB::RESET_SETTINGS {
            self.script(self.statements.get(reset)).await?;
        }
        let call = self.lend(HOOK_DEADLINE, complaint, |tx| {
            Box::pin(async move { Ok(hook(tx.conn, messages).await?) })
        });
        call.await
    }
}
