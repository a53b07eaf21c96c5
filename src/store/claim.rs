//! Finds and claims messages that are due.

use std::sync::Arc;

use futures_util::FutureExt;

use super::backend::{Access, Param};
use super::insert::Stamp;
use super::session::Session;
use super::{Database, Store};
use crate::error::Error;
use crate::message::{Destination, Message};
use crate::model::failure::History;
use crate::model::health::HeldBack;

/// A place in the index of unkeyed messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) due: i64,
    pub(crate) seq: i64,
}

/// How much to claim. The last row may take the bytes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
}

/// Which destinations to take.
#[derive(Clone, Debug)]
pub(crate) enum Scope {
    Except(Vec<HeldBack>),
    Only(HeldBack),
}

/// One step in the search for work.
#[derive(Clone, Debug)]
pub(crate) enum Query {
    /// Only reads: is anything claimable after this position?
    Survey { after: Position, keyed_since: i64, except: Vec<HeldBack> },
    /// Claims unkeyed messages after this position.
    Claim { after: Position, scope: Scope, budget: Budget },
    /// Only reads: the keys of the latest messages to fall due after this time.
    RecentKeys { since: i64 },
    /// Only reads: the keys that follow this one, whatever the length of their backlogs.
    WalkKeys { after: String },
    /// Claims up to `run` messages from the front of each key.
    ClaimKeys { keys: Vec<String>, run: usize, budget: Budget },
}

impl Query {
    pub(crate) fn budget(&self) -> Budget {
        match self {
            Self::Claim { budget, .. } | Self::ClaimKeys { budget, .. } => *budget,
            _ => Budget { rows: 0, bytes: 0 },
        }
    }
}

/// The answer to a [`Query`].
pub(crate) enum Found {
    Survey(Survey),
    /// In index order; the messages of one key are in their own order.
    Rows(Vec<Claimed>),
    Keys(Keys),
}

pub(crate) struct Survey {
    /// The database's clock.
    pub(crate) now: i64,
    pub(crate) first_claimable: Option<Position>,
    /// When the latest unclaimed keyed message fell due, if after `keyed_since`.
    pub(crate) latest_keyed: Option<i64>,
}

pub(crate) struct Keys {
    /// The keys whose earliest message can be claimed, with its destination.
    pub(crate) ready: Vec<(String, Destination)>,
    /// The greatest key seen, if the query stopped at its limit.
    pub(crate) stopped_at: Option<String>,
}

/// A row that this relay now holds.
#[derive(Clone)]
pub struct Claimed {
    pub(crate) position: Position,
    pub(crate) message: Arc<Message>,
    /// The stored length of its properties.
    pub(crate) properties_size: usize,
    pub(crate) attempts: u32,
    pub(crate) hook_failures: u32,
    pub(crate) history: History,
    /// Why the row cannot be sent, if it is damaged.
    pub(crate) damage: Option<String>,
}

impl Claimed {
    pub(crate) fn size(&self) -> usize {
        self.message.body.len() + self.properties_size
    }
}

/// Unkeyed, due and unclaimed, after position (`$6`, `$7`). `$3` is 0 to take every destination,
/// 1 to leave out and 2 to take only the exchanges in `$4` and the destinations in `$5`.
macro_rules! claimable {
    () => {
        "FROM outbox_messages
         WHERE ordering_key IS NULL AND (due_at, seq) > ($6, $7) AND due_at <= now!()
           AND lease_until <= (SELECT now!())
           AND ($3 = 0 OR ($3 = 2) = (exchange in!($4) OR exchange || '\n' || routing_key in!($5)))
         ORDER BY due_at, seq"
    };
}

const SURVEY: &str = concat!(
    "SELECT now!(), first.due_at, first.seq,
            (SELECT due_at FROM outbox_messages
             WHERE ordering_key IS NOT NULL AND due_at > $1 AND due_at <= now!()
               AND lease_until <= now!()
             ORDER BY due_at DESC LIMIT $2)
     FROM (SELECT 1) AS always LEFT JOIN (SELECT due_at, seq ",
    claimable!(),
    " LIMIT 1) AS first ON true"
);

const CLAIM: &str = concat!(
    "claim!(SELECT place FROM (
         SELECT place, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
             SELECT place!() AS place, length(body) + length(properties) AS size ",
    claimable!(),
    " LIMIT $8 skip_locked!()) AS due) AS measured WHERE bytes_before < $9)"
);

pub(super) fn int(count: usize) -> Param<'static> {
    Param::Int(count.try_into().unwrap_or(i64::MAX))
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn seek(&self, query: &Query, claim: Stamp) -> Result<Found, Error> {
        let claims = matches!(query, Query::Claim { .. } | Query::ClaimKeys { .. });
        let access = if claims { Access::IndexedWrite } else { Access::IndexedRead };
        self.run(access, |mut session| async move { session.seek(query, claim).await }.boxed())
            .await
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    async fn seek(&mut self, query: &Query, claim: Stamp) -> Result<Found, Error> {
        Ok(match query {
            Query::Survey { after, keyed_since, except } => {
                let listed = Listed::from(&Scope::Except(except.clone()));
                let latest = [Param::Int(*keyed_since), int(1)];
                let params = [&latest[..], &listed.params(*after)].concat();
                let row = self.fetch_one(SURVEY, &params).await?;
                let first = row.maybe_int(1)?.zip(row.maybe_int(2)?);
                Found::Survey(Survey {
                    now: row.int(0)?,
                    first_claimable: first.map(|(due, seq)| Position { due, seq }),
                    latest_keyed: row.maybe_int(3)?,
                })
            }
            Query::Claim { after, scope, budget } => {
                let listed = Listed::from(scope);
                let limits = [int(budget.rows), int(budget.bytes)];
                let params = [&listed.params(*after)[..], &limits].concat();
                let mut rows = self.claim(CLAIM, claim, &params).await?;
                rows.sort_unstable_by_key(|row| row.position);
                Found::Rows(rows)
            }
            Query::RecentKeys { since } => Found::Keys(self.recent_keys(*since).await?),
            Query::WalkKeys { after } => Found::Keys(self.walk_keys(after).await?),
            Query::ClaimKeys { keys, run, budget } => {
                Found::Rows(self.claim_keys(keys, *run, *budget, claim).await?)
            }
        })
    }

    /// Runs a `claim!` statement. `params` are its values from `$3` on.
    pub(super) async fn claim(
        &mut self,
        sql: &'static str,
        claim: Stamp,
        params: &[Param<'_>],
    ) -> Result<Vec<Claimed>, Error> {
        let params = [&[Param::Int(claim.token), Param::Int(claim.lease)], params].concat();
        let claimed = DB::claimed(self.fetch(sql, &params).await?)?;
        if !DB::CLAIM_STAMPS {
            let seqs: Vec<_> = claimed.iter().map(|row| row.position.seq).collect();
            self.stamp(&seqs, claim).await?;
        }
        Ok(claimed)
    }
}

/// A [`Scope`] as `claimable!` compares it.
struct Listed {
    mode: i64,
    exchanges: Vec<String>,
    destinations: Vec<String>,
}

impl From<&Scope> for Listed {
    fn from(scope: &Scope) -> Self {
        let (mode, held) = match scope {
            Scope::Except(held) => (i64::from(!held.is_empty()), &held[..]),
            Scope::Only(held) => (2, std::slice::from_ref(held)),
        };
        let mut listed = Self { mode, exchanges: Vec::new(), destinations: Vec::new() };
        for HeldBack { exchange, routing_key } in held {
            match routing_key {
                None => listed.exchanges.push(exchange.clone()),
                Some(key) => listed.destinations.push(format!("{exchange}\n{key}")),
            }
        }
        listed
    }
}

impl Listed {
    /// `$3` to `$7` of `claimable!`.
    fn params(&self, after: Position) -> [Param<'_>; 5] {
        [
            Param::Int(self.mode),
            Param::Texts(&self.exchanges),
            Param::Texts(&self.destinations),
            Param::Int(after.due),
            Param::Int(after.seq),
        ]
    }
}
