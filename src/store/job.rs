//! What a worker asks of the store, and what it hears back, as plain values.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::message::{Destination, Message};
use crate::model::failure::{Failure, History, Reason};
use crate::model::settings::Settings;
use crate::tuning::{CERTAINLY_DEAD, HEARTBEAT, HEARTBEATS_PER_LEASE};

/// Who works on a row. Each consumer has a lane, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane(pub(crate) i64);

impl Lane {
    /// Messages to send.
    pub(crate) const OUTGOING: Self = Self(0);
    /// Confirmed messages that wait for the confirm hook.
    pub(crate) const AWAITING_HOOK: Self = Self(-1);
}

/// What a claim writes on a row. Every later write checks it.
///
/// All tokens need eight bytes, so that SQLite can overwrite a row in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub(crate) i64);

impl Token {
    pub(crate) const NEVER_CLAIMED: Self = Self(-1_000_000_000_000_000_000);
    pub(crate) const RELEASED: Self = Self(-2_000_000_000_000_000_000);

    /// A worker's token, which is positive.
    pub(crate) fn from_random(random: u64) -> Self {
        Self((random >> 2 | 1 << 62) as i64)
    }

    /// A token that no other process has. A seeded or forked generator could repeat one.
    pub(crate) fn unique() -> Self {
        Self::from_random(uuid::Uuid::now_v7().as_u64_pair().1 << 2)
    }
}

/// A part of the index that claims scan. Rows with an ordering key are in a third part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Range {
    /// Rows with no delay. They are due whatever the clock says.
    Immediate = 0,
    /// Delayed and retrying rows.
    Timed = 1,
}

/// A place in a [`Range`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) due: i64,
    pub(crate) seq: i64,
}

/// An amount of rows and bytes. The last row of a claim may take the bytes over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Budget {
    pub(crate) rows: usize,
    pub(crate) bytes: usize,
}

/// One step in the search for work.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Query {
    /// Reads whether anything can be claimed after these positions, one for each [`Range`].
    /// With no positions it is a full scan.
    Peek { after: Option<([Position; 2], i64)> },
    /// Claims due rows after a position.
    Claim { range: Range, after: Position, newest_first: bool, budget: Budget },
    /// Reads the ordering keys of the latest rows to arrive after this time.
    RecentKeys { since: i64 },
    /// Reads the ordering keys that follow this one, however many rows each has.
    ScanKeys { after: String },
    /// Reads up to `depth` rows from the front of each ordering key.
    Fronts { keys: Vec<String>, depth: usize },
    /// Claims rows that [`Query::Fronts`] has listed. Each run is claimed unbroken from its start.
    ClaimRuns { runs: Vec<Vec<i64>>, budget: Budget },
    /// Moves the rows of stuck ordering keys out of the claim range, and those of freed keys back.
    TidyKeys { keys: Vec<String> },
    /// Reads the destinations that have held rows, from this one on.
    ListHeld { from: Destination },
    /// Claims up to `each` held rows for each destination.
    ClaimHeld { destinations: Vec<Destination>, each: usize, budget: Budget },
    /// Claims confirmed rows that wait for the hook.
    ClaimAwaitingHook { budget: Budget },
    /// Claims rows that are past their deadlines, wherever they wait.
    ClaimExpired { budget: Budget },
}

impl Query {
    /// The room that its answer may need, if it is a claim.
    pub(crate) fn budget(&self) -> Option<Budget> {
        match self {
            Self::Claim { budget, .. }
            | Self::ClaimRuns { budget, .. }
            | Self::ClaimHeld { budget, .. }
            | Self::ClaimExpired { budget }
            | Self::ClaimAwaitingHook { budget } => Some(*budget),
            _ => None,
        }
    }
}

/// The answer to a [`Query`].
pub(crate) enum Answer {
    Peek(Peek),
    /// The rows of one ordering key are in their own order.
    Rows(Vec<Claimed>),
    /// `more` says that the query stopped at its limit.
    Keys {
        keys: Vec<String>,
        more: bool,
    },
    Fronts(Vec<Front>),
    /// The keys whose rows are back in the claim range, and those with more rows to move out.
    Tidied {
        woken: Vec<String>,
        unfinished: Vec<String>,
    },
    Held(Vec<Destination>),
    Expired(Vec<Claimed>),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peek {
    /// The database's clock.
    pub(crate) now: i64,
    /// The first row that can be claimed in each [`Range`].
    pub(crate) first: [Option<Position>; 2],
    /// When the latest unclaimed row with an ordering key arrived.
    pub(crate) latest_keyed: Option<i64>,
    /// When the next timed row falls due.
    pub(crate) next_due: Option<i64>,
    /// These two are read only by a full scan.
    pub(crate) has_held: bool,
    pub(crate) has_awaiting_hook: bool,
}

/// The start of one ordering key's rows.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Front {
    pub(crate) key: String,
    /// The sequence number and size of each row in an unbroken, unclaimed run from the first.
    pub(crate) rows: Vec<(i64, usize)>,
    pub(crate) then: Beyond,
}

/// What comes after the rows of a [`Front`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Beyond {
    Nothing,
    /// Rows that were not read, or that another worker has claimed.
    More,
    /// A retrying or held row, or a dead letter, which the rest must wait for.
    Stuck,
    /// Rows that were moved out of the claim range, and have nothing left to wait for.
    Asleep,
}

/// A row that this worker now holds.
#[derive(Clone)]
pub(crate) struct Claimed {
    pub(crate) position: Position,
    pub(crate) message: Arc<Message>,
    /// The stored length of its properties.
    pub(crate) properties_size: usize,
    pub(crate) attempts: u32,
    pub(crate) hook_attempts: u32,
    /// If a worker has died holding the row: how many died while it ran alone.
    pub(crate) crashes: Option<u32>,
    pub(crate) history: History,
    /// Why the row cannot be used, if it is damaged.
    pub(crate) damage: Option<String>,
    /// Whether it is a copy of a kept message.
    pub(crate) is_resend: bool,
}

impl Claimed {
    /// A row that has never failed.
    pub(crate) fn fresh(position: Position, message: Arc<Message>, properties_size: usize) -> Self {
        let (attempts, hook_attempts, crashes, history, damage, is_resend) = Default::default();
        Self {
            position,
            message,
            properties_size,
            attempts,
            hook_attempts,
            crashes,
            history,
            damage,
            is_resend,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.message.body.len() + self.properties_size
    }
}

/// What to do to one claimed row.
#[derive(Clone, Debug)]
pub(crate) enum Write {
    /// Confirmed. If the outbox requires a confirm hook, the row is left for a relay that has one.
    Confirmed,
    /// Finished with, and no business of the confirm hook.
    Delete,
    /// Failed: due again after this long.
    Retry(Duration, Box<Failed>),
    /// Failed permanently.
    Bury(Box<Failed>),
    /// Confirmed, but the hook refused it: offered to the hook again after this long.
    RetryHook(Duration),
    /// Due again after this long, with no attempt counted.
    Postpone(Duration),
    /// Its destination is held back, so it leaves the claim range.
    Hold,
    /// Give the claim up.
    Release,
}

impl Write {
    pub(crate) fn is_deletion(&self) -> bool {
        matches!(self, Self::Confirmed | Self::Delete)
    }

    pub(crate) fn is_expiry(&self) -> bool {
        matches!(self.failure(), Some((failure, None)) if failure.reason == Reason::Expired)
    }

    /// The failure that it records, and the wait before the retry if there is one.
    pub(crate) fn failure(&self) -> Option<(&Failure, Option<Duration>)> {
        match self {
            Self::Retry(after, failed) => Some((failed.history.0.last()?, Some(*after))),
            Self::Bury(failed) => Some((failed.history.0.last()?, None)),
            _ => None,
        }
    }
}

/// A row's state after a failed attempt.
#[derive(Clone, Debug)]
pub(crate) struct Failed {
    pub(crate) attempts: u32,
    /// Where a retry goes, or how a dead letter is addressed.
    pub(crate) destination: Destination,
    /// Ends with this failure.
    pub(crate) history: History,
}

/// Writes, each with its row's sequence number, in ascending order.
pub(crate) type Batch = Vec<(i64, Write)>;

/// The rows of a batch that were not written as asked.
#[derive(Default)]
pub(crate) struct Unsettled {
    /// Cancelled, or claimed by another worker.
    pub(crate) lost: HashSet<i64>,
    /// Still ours, but locked by an open transaction, or not reached because of `error`.
    pub(crate) busy: HashSet<i64>,
    /// Still ours, but the database refuses this write to this row.
    pub(crate) refused: HashSet<i64>,
    /// What the database said about one of those.
    pub(crate) refusal: Option<Error>,
    /// Confirmed, and now in [`Lane::AWAITING_HOOK`].
    pub(crate) left_for_hook: HashSet<i64>,
    pub(crate) error: Option<Error>,
}

/// A worker's sign of life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heartbeat {
    /// The worker's id, which stays the same when its token changes.
    pub(crate) worker: i64,
    pub(crate) token: Token,
    pub(crate) lease: Duration,
    /// Removes the workers that are this far past their leases, which frees their claims.
    pub(crate) grace: Duration,
    /// What the database's clock should read if the heartbeat is not held up.
    pub(crate) expected_at: Option<i64>,
}

impl Heartbeat {
    /// The time between heartbeats.
    pub(crate) fn interval(lease: Duration) -> Duration {
        (lease / HEARTBEATS_PER_LEASE).min(HEARTBEAT)
    }

    /// How far the clock's reading `now` is from what was expected, if that is far enough to matter.
    /// Either the heartbeat was held up or the clock was set, and the same may be true for others.
    pub(crate) fn surprise(&self, now: i64) -> Option<Duration> {
        let off_by = Duration::from_millis(now.abs_diff(self.expected_at?));
        (off_by > Self::interval(self.lease)).then_some(off_by)
    }

    /// The grace to give, once the database's clock has been read.
    pub(crate) fn grace_at(&self, now: i64) -> Duration {
        self.surprise(now).map_or(self.grace, |off_by| CERTAINLY_DEAD + off_by)
    }
}

/// The answer to a [`Heartbeat`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Pulse {
    /// The database's clock.
    pub(crate) now: i64,
    /// Whether the worker had no row: it is new, or was taken for dead.
    pub(crate) joined: bool,
    /// A checksum of the other workers' tokens, which changes when one comes or goes.
    pub(crate) peers: i64,
    /// Whether another worker has the same lane.
    pub(crate) has_replicas: bool,
    /// Whether a row of the worker's lane is past its deadline.
    pub(crate) has_expired: bool,
    /// Changes when a claimed row has been erased, whichever worker held it.
    pub(crate) recalls: u64,
    pub(crate) settings: Settings,
}
