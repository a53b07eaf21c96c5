//! Works through the messages that match a filter, and changes them a bounded batch at a time.

use std::collections::HashMap;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::find::{PAGE_BYTES, PAGE_ROWS, SEQS};
use super::matching::Matching;
use super::session::{Session, Sql};
use super::table::Table;
use super::{Database, Store, fitting};
use crate::error::Error;
use crate::message::Destination;
use crate::model::filter::Filter;
use crate::model::state::State;

/// What to do with each message.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// Puts a dead letter back in line, with this body if one is given.
    Replay {
        to: Readdress<'a>,
        body: Option<&'a [u8]>,
    },
    Discard,
    Restore,
    Purge,
    Retry,
    /// Readdresses a message that waits to be sent.
    Redirect(Readdress<'a>),
    /// Enqueues a copy of a kept message, for its own destination or for this queue.
    Resend(Option<&'a str>),
    Erase,
}

/// Each part that is given replaces that part of a message's destination.
#[derive(Clone, Copy)]
pub(crate) struct Readdress<'a> {
    exchange: Option<&'a str>,
    routing_key: Option<&'a str>,
}

impl<'a> Readdress<'a> {
    /// Fails if AMQP cannot express a part.
    pub(crate) fn checked(
        exchange: Option<&'a str>,
        routing_key: Option<&'a str>,
    ) -> Result<Self, Error> {
        Destination::check_replay(exchange, routing_key).map(|()| Self { exchange, routing_key })
    }

    pub(crate) fn is_given(self) -> bool {
        self.exchange.or(self.routing_key).is_some()
    }

    /// For each part, whether it is given and its text.
    pub(super) fn params(self) -> impl Iterator<Item = Param<'a>> {
        let both = |part: Option<&'a str>| {
            [Param::Int(part.is_some().into()), Param::Text(part.unwrap_or_default())]
        };
        [self.exchange, self.routing_key].into_iter().flat_map(both)
    }
}

/// The messages that matched a filter at one instant.
pub(crate) struct Snapshot {
    /// In ascending order.
    seqs: Vec<i64>,
    /// How many of them have been dealt with.
    done: usize,
    /// That instant, by the database's clock.
    pub(crate) taken_at: i64,
    /// A letter that is replayed and dies again keeps its number, but dies later than this.
    latest_death: i64,
    /// How many letters have an empty exchange and routing key, and so nowhere to be replayed to.
    pub(crate) without_destination: u64,
}

#[cfg(feature = "dashboard")]
impl Snapshot {
    /// Equal for snapshots of the same messages.
    pub(crate) fn digest(&self) -> u64 {
        let bytes: Vec<u8> = self.seqs.iter().flat_map(|seq| seq.to_le_bytes()).collect();
        crate::util::hash::stable_hash([&bytes, b"", b""])
    }
}

impl<DB: Database> Store<DB> {
    /// One statement, so that a message which comes to match while a change is under way is no part of it.
    pub(crate) async fn snapshot(&self, filter: &Filter) -> Result<Snapshot, Error> {
        let matching = Matching::new(filter);
        let select = |table| {
            let about = match table {
                Table::Dead => "died_at, exchange = '' AND routing_key = ''",
                Table::Messages | Table::Sent => "0, false",
            };
            format!(" UNION ALL SELECT seq, {about} {}", matching.rows(table))
        };
        let sql = format!(
            "SELECT {SEQS}, max(died_at), count(*) FILTER (WHERE has_no_destination), {{now}}
             FROM (SELECT 0 AS seq, CAST(0 AS BIGINT) AS died_at, false AS has_no_destination WHERE false {}) AS matches",
            matching.tables().into_iter().map(select).collect::<String>()
        );
        let row = self.read_one(Access::Read, &sql, &matching.params).await?;
        Ok(Snapshot {
            seqs: row.ascending(0)?,
            done: 0,
            latest_death: row.int(1)?,
            without_destination: row.count(2)?,
            taken_at: row.int(3)?,
        })
    }

    /// Changes the snapshot's next batch, and returns how many messages that was. `None` at its end.
    pub(crate) async fn change_next(
        &self,
        filter: &Filter,
        snapshot: &mut Snapshot,
        change: Change<'_>,
    ) -> Result<Option<u64>, Error> {
        let Some(page) = snapshot.seqs[snapshot.done..].chunks(PAGE_ROWS).next() else {
            return Ok(None);
        };
        let (matching, taken) = (&Matching::new(filter), &*snapshot);
        let changed = self.run(Access::Write, |mut session| {
            async move {
                let page = session.within_bytes(&matching.tables(), page).await?;
                let count = match change {
                    Change::Retry => session.retry(matching, page).await?,
                    Change::Redirect(to) => session.redirect(matching, page, to).await?,
                    Change::Resend(queue) => session.resend(page, queue).await?,
                    Change::Erase => session.erase(matching, page).await?,
                    _ => {
                        let states =
                            [State::Dead, State::Discarded].map(|state| filter.takes(state));
                        let letters =
                            session.lock_letters(page, taken.latest_death, states).await?;
                        session.change_letters(&letters, change, taken.taken_at).await?
                    }
                };
                Ok((count, page.len()))
            }
            .boxed()
        });
        let (count, done) = changed.await?;
        snapshot.done += done;
        Ok(Some(count))
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// As much of `page` as one transaction should take.
    pub(super) async fn within_bytes<'p>(
        &mut self,
        tables: &[Table],
        page: &'p [i64],
    ) -> Result<&'p [i64], Error> {
        let select = |table: &Table| {
            format!("SELECT seq, {{size}} AS size FROM {} WHERE seq = ANY($1)", table.name())
        };
        let sizes = tables.iter().map(select).collect::<Vec<_>>().join(" UNION ALL ");
        let params = [Param::Ints(page)];
        // Nearly every page fits, which one row can say.
        let total = format!("SELECT CAST(sum(size) AS BIGINT) FROM ({sizes}) AS sizes");
        if self.fetch_one(Sql::Fresh(&total), &params).await?.count::<usize>(0)? <= PAGE_BYTES {
            return Ok(page);
        }
        let mut by_seq = HashMap::new();
        for row in self.fetch(Sql::Fresh(&sizes), &params).await? {
            by_seq.insert(row.int(0)?, row.count::<usize>(1)?);
        }
        let sizes = page.iter().map(|seq| by_seq.get(seq).copied().unwrap_or(0));
        Ok(&page[..fitting(sizes, PAGE_BYTES)])
    }
}
