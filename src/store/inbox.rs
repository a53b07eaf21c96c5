//! Stores what a reader has taken from a queue: rows for handlers, and dead letters.
//!
//! The table `outbox_inbox` has a message's id from when the message is stored, so a duplicate never
//! reaches a handler.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::job::{Failed, Lane, Token};
use super::new_row::{Blob, NewRow, json};
use super::session::{Ending, Session};
use super::{Database, Store};
use crate::broker::stream_offset::StreamPosition;
use crate::error::Error;
use crate::message::{Checked, Destination, Message};
use crate::model::failure::{Failure, History, Reason};
use crate::util::millis;

const INSERT_ROWS: &str = "
    INSERT INTO outbox_messages (token, lease_until, enqueued_at, mandatory, lane, due_at, first_due_at,
        place, attempts, history, id, exchange, routing_key, ordering_key, properties, body, reference, expires_at,
        reason, first_failed_at, failed_at)
    SELECT $3, (SELECT {now}), (SELECT {now}), true, $4,
        (SELECT {now}) + coalesce(CAST(value ->> 0 AS BIGINT), 0),
        CASE WHEN value ->> 0 IS NOT NULL THEN (SELECT {now}) END,
        CASE WHEN value ->> 0 IS NULL THEN {in_line} ELSE {retrying} END,
        CAST(value ->> 1 AS BIGINT), value ->> 2, value ->> 3, value ->> 4, value ->> 5, value ->> 6,
        substr($2, CAST(value ->> 7 AS INTEGER), CAST(value ->> 8 AS INTEGER)),
        substr($2, CAST(value ->> 9 AS INTEGER), CAST(value ->> 10 AS INTEGER)),
        value ->> 11, CAST(value ->> 12 AS BIGINT), value ->> 13,
        CASE WHEN value ->> 0 IS NOT NULL THEN (SELECT {now}) END,
        CASE WHEN value ->> 0 IS NOT NULL THEN (SELECT {now}) END
    FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r";

const INSERT_LETTERS: &str = "
    INSERT INTO outbox_dead_letters (enqueued_at, died_at, mandatory, seq, lane, attempts, id, exchange,
        routing_key, origin_exchange, origin_routing_key, ordering_key, reason, detail, history, properties, body,
        reference)
    SELECT (SELECT {now}), (SELECT {now}), true, CAST(value ->> 0 AS BIGINT), CAST(value ->> 1 AS BIGINT),
        CAST(value ->> 2 AS BIGINT), value ->> 3, value ->> 4, value ->> 5, value ->> 6, value ->> 7,
        value ->> 8, value ->> 9, value ->> 10, value ->> 11,
        substr($2, CAST(value -> 12 ->> 0 AS INTEGER), CAST(value -> 12 ->> 1 AS INTEGER)),
        substr($2, CAST(value -> 13 ->> 0 AS INTEGER), CAST(value -> 13 ->> 1 AS INTEGER)), value ->> 14
    FROM jsonb_array_elements(CAST($1 AS jsonb)) AS r";

/// Waits for another transaction that is recording the same id.
const RECORD_IDS: &str = "
    INSERT INTO outbox_inbox (consumer, id, fingerprint, reference, received_at, expires_at)
    SELECT $1, value ->> 0, CAST(value ->> 1 AS BIGINT), value ->> 2, (SELECT {now}), (SELECT {now} + $3)
    FROM jsonb_array_elements(CAST($2 AS jsonb)) AS r WHERE true
    ON CONFLICT (consumer, id) DO NOTHING";

const KNOWN_IDS: &str = "
    SELECT id, fingerprint FROM outbox_inbox WHERE ctid = ANY(ARRAY(
        SELECT (SELECT ctid FROM outbox_inbox WHERE consumer = $1 AND id = given.value)
        FROM unnest($2) AS given (value)))";

/// Where a reader stores what it takes.
#[derive(Clone, Debug)]
pub(crate) struct Inbox {
    pub(crate) lane: Lane,
    pub(crate) queue: String,
    /// The name under which ids are remembered, and for how long.
    pub(crate) name: String,
    pub(crate) period: Duration,
}

/// A message to store.
#[derive(Clone)]
pub(crate) struct Incoming {
    /// Addressed as it was first published; but a dead letter's `failed` says where a replay goes.
    pub(crate) checked: Checked,
    pub(crate) in_stream: Option<StreamPosition>,
    /// A hash of its routing key and body, if the inbox is to check its id.
    pub(crate) fingerprint: Option<i64>,
    pub(crate) fate: Fate,
}

#[derive(Clone)]
pub(crate) enum Fate {
    /// A row for the handlers.
    Handle { attempts: u32, history: History, retry_after: Option<Duration> },
    /// A dead letter, which a replay returns to `lane`.
    Dead { failed: Failed, origin: Option<Destination>, lane: Lane },
}

impl Incoming {
    /// Makes it a dead letter of `inbox`'s consumer, which has never reached a handler.
    pub(crate) fn bury(&mut self, inbox: &Inbox, reason: Reason, detail: String) {
        let Fate::Handle { attempts, history, .. } = &mut self.fate else { return };
        let (attempts, mut history) = (attempts.saturating_add(1), std::mem::take(history));
        let (destination, at) = (Destination::new("", &inbox.queue), std::time::SystemTime::now());
        history.push(Failure {
            reason,
            detail,
            attempt: attempts,
            destination: destination.clone(),
            at,
        });
        let origin = Some(self.checked.message.destination.clone());
        self.fate = Fate::Dead {
            failed: Failed { attempts, destination, history },
            origin,
            lane: inbox.lane,
        };
    }
}

/// A message for a row that is never committed.
fn blank() -> Checked {
    Checked { message: Message::new("", "", "").into(), properties: vec![0] }
}

/// What became of a batch.
pub(crate) enum Receipt {
    /// The messages as they were stored, and how many others were duplicates.
    Stored { stored: Vec<Incoming>, duplicates: u64 },
    /// Nothing was stored, because another worker has taken over the queue.
    NoLongerReader,
}

impl<DB: Database> Store<DB> {
    /// Stores a batch, all or nothing. With a `reader`, only while that worker reads the queue.
    pub(crate) async fn receive(
        &self,
        inbox: &Inbox,
        reader: Option<i64>,
        batch: &[Incoming],
    ) -> Result<Receipt, Error> {
        loop {
            let received = self.run(Access::Write, |mut session| {
                async move { session.receive(inbox, reader, batch).await }.boxed()
            });
            if let Some(receipt) = received.await? {
                return Ok(receipt);
            }
        }
    }

    /// Fails as [`receive`](Self::receive) would if the database took no writes, but keeps nothing.
    ///
    /// Deliveries that are taken only to be given back come nearer to their queue's delivery limit.
    pub(crate) async fn try_receiving(&self, inbox: &Inbox) -> Result<(), Error> {
        let fate = Fate::Handle { attempts: 0, history: History::default(), retry_after: None };
        let row = Incoming { checked: blank(), in_stream: None, fingerprint: Some(0), fate };
        let mut letter = Incoming { fingerprint: None, ..row.clone() };
        letter.bury(inbox, Reason::Other, String::new());
        let tried = self.run(Access::Write, |mut session| {
            Box::pin(async move {
                *session.ending = Ending::RollBack;
                session.receive(inbox, None, &[row, letter]).await.map(drop)
            })
        });
        // A constraint may refuse these made-up rows and take real ones.
        tried.await.or_else(|error| match super::fault::<DB>(&error) {
            super::Fault::RowRefused => Ok(()),
            _ => Err(error),
        })
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Returns `None`, and rolls back, if another transaction recorded one of the ids meanwhile.
    async fn receive(
        &mut self,
        inbox: &Inbox,
        reader: Option<i64>,
        batch: &[Incoming],
    ) -> Result<Option<Receipt>, Error> {
        let positions: Vec<_> = batch.iter().filter_map(|incoming| incoming.in_stream).collect();
        let mut stored = batch.to_vec();
        if reader.is_some() || !positions.is_empty() {
            let before = self.advance_reader(inbox.lane, &positions).await?;
            if reader.is_some() && reader != before.reader {
                *self.ending = Ending::RollBack;
                return Ok(Some(Receipt::NoLongerReader));
            }
            stored.retain(|incoming| {
                incoming
                    .in_stream
                    .zip(before.in_stream)
                    .is_none_or(|(new, last)| new.offset > last.offset)
            });
        }
        if !self.drop_known_ids(inbox, &mut stored).await? {
            *self.ending = Ending::RollBack;
            return Ok(None);
        }
        self.insert_rows(inbox.lane, &stored).await?;
        self.insert_letters(&stored).await?;
        Ok(Some(Receipt::Stored { duplicates: (batch.len() - stored.len()) as u64, stored }))
    }

    /// Drops duplicates, buries other messages that reuse an id, and records the rest. Says whether
    /// all of those could be recorded.
    async fn drop_known_ids(
        &mut self,
        inbox: &Inbox,
        batch: &mut Vec<Incoming>,
    ) -> Result<bool, Error> {
        let checked = batch.iter().filter(|incoming| incoming.fingerprint.is_some());
        let ids: Vec<_> = checked.map(|incoming| incoming.checked.message.id.clone()).collect();
        if ids.is_empty() {
            return Ok(true);
        }
        let mut known = self.known_ids(inbox, &ids).await?;
        let (mut new, mut kept) = (BTreeMap::new(), Vec::with_capacity(batch.len()));
        for mut incoming in batch.drain(..) {
            let Some(fingerprint) = incoming.fingerprint else {
                kept.push(incoming);
                continue;
            };
            let mut id = incoming.checked.message.id.clone();
            let mut reference = incoming.checked.message.storable_reference().map(str::to_owned);
            // An id that schema 1 recorded has no fingerprint, and counts as the same message.
            if known.get(&id).is_some_and(|first| first.is_some_and(|first| first != fingerprint)) {
                let detail = "another message, with another body or routing key, had this id";
                incoming.bury(inbox, Reason::DuplicateId, detail.to_owned());
                std::sync::Arc::make_mut(&mut incoming.checked.message).ordering_key = None;
                // This message can have duplicates of its own.
                (id, reference) = (format!("{id}\n{fingerprint}"), None);
                known.append(&mut self.known_ids(inbox, std::slice::from_ref(&id)).await?);
            }
            if !known.contains_key(&id) {
                known.insert(id.clone(), Some(fingerprint));
                new.insert(id, (fingerprint, reference));
                kept.push(incoming);
            }
        }
        *batch = kept;
        // In order, so that two batches wait for each other's ids in one order and cannot deadlock.
        let records = new.iter().map(|(id, (fingerprint, reference))| (id, fingerprint, reference));
        let records = json(&records.collect::<Vec<_>>());
        let params =
            [Param::Text(&inbox.name), Param::Text(&records), Param::Int(millis::of(inbox.period))];
        Ok(self.execute(RECORD_IDS, &params).await? == new.len() as u64)
    }

    async fn known_ids(
        &mut self,
        inbox: &Inbox,
        ids: &[String],
    ) -> Result<BTreeMap<String, Option<i64>>, Error> {
        let rows = self.fetch(KNOWN_IDS, &[Param::Text(&inbox.name), Param::Texts(ids)]).await?;
        rows.iter().map(|row| Ok((row.text(0)?, row.maybe_int(1)?))).collect()
    }

    async fn insert_rows(&mut self, lane: Lane, batch: &[Incoming]) -> Result<(), Error> {
        let (mut blob, mut records) = (Blob::default(), Vec::new());
        for Incoming { checked: Checked { message, properties }, fate, .. } in batch {
            if let Fate::Handle { attempts, history, retry_after } = fate {
                let (properties, body) = (blob.push(properties), blob.push(message.body()));
                let reason = history.0.last().map(|last| last.reason);
                let history = (!history.0.is_empty()).then(|| history.encode());
                records.push((
                    retry_after.map(millis::of),
                    attempts,
                    history,
                    message.id(),
                    message.exchange(),
                    message.routing_key(),
                    message.ordering_key(),
                    properties.0,
                    properties.1,
                    body.0,
                    body.1,
                    message.storable_reference(),
                    message.expires_at().map(millis::since_epoch),
                    reason,
                ));
            }
        }
        if !records.is_empty() {
            let (records, token) = (json(&records), Param::Int(Token::NEVER_CLAIMED.0));
            let params = [Param::Text(&records), Param::Blob(&blob.0), token, Param::Int(lane.0)];
            self.execute(INSERT_ROWS, &params).await?;
        }
        Ok(())
    }

    async fn insert_letters(&mut self, batch: &[Incoming]) -> Result<(), Error> {
        let count =
            batch.iter().filter(|incoming| matches!(incoming.fate, Fate::Dead { .. })).count();
        if count == 0 {
            return Ok(());
        }
        let mut seqs = self.draw_sequence_numbers(count).await?.into_iter();
        let (mut blob, mut records) = (Blob::default(), Vec::new());
        for Incoming { checked: Checked { message, properties }, fate, .. } in batch {
            if let Fate::Dead { failed: Failed { attempts, destination, history }, origin, lane } =
                fate
            {
                let (properties, body) = (blob.push(properties), blob.push(message.body()));
                let last = history.0.last();
                records.push((
                    seqs.next(),
                    lane.0,
                    attempts,
                    message.id(),
                    &destination.exchange,
                    &destination.routing_key,
                    origin.as_ref().map(|origin| &origin.exchange),
                    origin.as_ref().map(|origin| &origin.routing_key),
                    message.ordering_key(),
                    last.map(|last| last.reason),
                    last.map(|last| &last.detail),
                    history.encode(),
                    properties,
                    body,
                    message.storable_reference(),
                ));
            }
        }
        self.execute(INSERT_LETTERS, &[Param::Text(&json(&records)), Param::Blob(&blob.0)])
            .await
            .map(drop)
    }

    /// Dead letters share the numbers of `outbox_messages`. Inserting there is the one way to draw
    /// some that works on both databases and needs no rights on the sequence.
    async fn draw_sequence_numbers(&mut self, count: usize) -> Result<Vec<i64>, Error> {
        let blanks = vec![NewRow::unclaimed(blank()); count];
        let seqs = self.insert_batch(&blanks, Token::NEVER_CLAIMED, false).await?;
        self.execute("DELETE FROM outbox_messages WHERE seq = ANY($1)", &[Param::Ints(&seqs)])
            .await?;
        Ok(seqs)
    }
}
