//! Every number that tunes how work is found, sent and settled, each with its reason.
//!
//! Defaults that users can change are with their builders. The assertions at the end say how
//! these numbers depend on each other.

use std::time::Duration;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

// Finding work.

/// How often an idle worker polls. It is the longest that a commit from another process waits.
pub(crate) const IDLE_POLL: Duration = ms(100);
/// How often a worker polls just after it has found another process's message.
pub(crate) const BUSY_POLL: Duration = ms(5);
/// How far cursors stay behind the clock. Most transactions commit within this time; a later
/// commit waits for a full scan.
pub(crate) const COMMIT_LAG: Duration = ms(200);
/// Background work rests this many times as long as it took, so it gets 5% of the database's time.
pub(crate) const REST_FACTOR: u32 = 20;
/// The longest such rest, which bounds how long a late commit can stay unseen.
pub(crate) const LONGEST_REST: Duration = ms(4000);
/// How long claims take the newest rows first, after the oldest turned out to be failing.
pub(crate) const DETOUR: Duration = ms(1000);
/// The longest that a claim waits for more rows, or more room, to share its commit.
pub(crate) const CLAIM_SPACING: Duration = ms(25);
/// One claim or settle moves this fraction of the window, so that it overlaps with sending.
pub(crate) const BATCHES_PER_WINDOW: usize = 4;
/// The most bytes in one statement. Larger batches fall out of the CPU's cache and are slower.
pub(crate) const BATCH_BYTES: usize = 2 << 20;
/// The most rows or keys that one statement lists, moves or prunes: about 10 ms of work.
pub(crate) const PAGE: usize = 1024;
/// The most rows in one insert. Its idempotency keys are taken in one order, which avoids deadlocks.
pub(crate) const INSERT_ROWS: usize = 4096;
/// The most ordering keys that a worker keeps track of. The key scan finds the others later.
pub(crate) const TRACKED_KEYS: usize = 4096;
/// One read of keys' fronts lists this many windows of rows. The pipeline runs dry during a read, so
/// fewer and deeper reads are faster.
pub(crate) const WINDOWS_PER_FRONTS: usize = 6;

// Settling.

/// The least time between small settles that nobody waits for. Each costs the writers a commit.
pub(crate) const SETTLE_SPACING: Duration = ms(50);
/// How long to leave a row that an open transaction has locked.
pub(crate) const LOCKED_ROW_PAUSE: Duration = ms(250);
/// How long to put off a row whose write the database refuses. Mending that takes a person.
pub(crate) const REFUSED_ROW_PAUSE: Duration = ms(10_000);
/// The first and the longest pause after a database error. The longest bounds recovery.
pub(crate) const DATABASE_BACKOFF: [Duration; 2] = [ms(30), ms(1000)];

// Leases.

/// The longest time between heartbeats, each of which also reads the shared settings.
pub(crate) const HEARTBEAT: Duration = ms(1000);
/// A lease lasts at least this many heartbeats, so that a few can be late.
pub(crate) const HEARTBEATS_PER_LEASE: u32 = 4;
/// A worker that is this far past its lease is dead, however slow the database has been.
pub(crate) const CERTAINLY_DEAD: Duration = ms(60_000);
/// The rest between rounds of pruning and repair.
pub(crate) const HOUSEKEEPING: Duration = ms(5000);
/// How often a worker makes sure that this minute's backlog has been counted: twice, to miss none.
pub(crate) const BACKLOG_SAMPLE: Duration = ms(25_000);
/// How long an outbox refuses all work once its SQLite file has moved. Every worker must have noticed
/// before any of them reads the next file.
pub(crate) const FILE_CHANGE_PAUSE: Duration = ms(1100);

// Waiting for the database.

/// How long the client waits for one statement.
pub(crate) const STATEMENT_DEADLINE: Duration = ms(30_000);
/// When the server ends a statement or a wait for a lock, so that none outlives its client.
pub(crate) const SERVER_DEADLINE: Duration = ms(20_000);
/// When the server ends the transaction of a worker that is paused or cut off, and frees its locks.
pub(crate) const ABANDONED_TRANSACTION: Duration = ms(8000);

// Sending.

/// This many unconfirmed messages keep a broker busy. More only cost memory and duplicates.
pub(crate) const PIPELINE: usize = 1024;
/// The most messages that are isolated at once. Each takes a channel.
pub(crate) const ISOLATED_AT_ONCE: usize = 8;
/// The broker closes a channel promptly. A message that waits this long is waiting for its queue.
pub(crate) const ISOLATION_TIMEOUT: Duration = ms(1000);
/// The broker does not announce its limit on bodies, but no sensible limit is below this.
pub(crate) const SAFE_BODY_SIZE: usize = 64 << 10;
/// The most names that a relay remembers facts about. Routing keys may be unique to each message.
pub(crate) const REMEMBERED_NAMES: usize = 50_000;
/// How long the confirm hook may take over one batch.
pub(crate) const HOOK_DEADLINE: Duration = ms(5000);
/// How long to halve a batch in search of the message that the hook refuses.
pub(crate) const HOOK_SEARCH: Duration = ms(1000);
/// The first and the longest wait before the hook is offered a refused message again.
pub(crate) const HOOK_BACKOFF: [Duration; 2] = [ms(400), ms(60_000)];

// Consuming.

/// A reader rests while this many rows wait for the handlers: a tenth of a second of the fastest work.
pub(crate) const BACKLOG_ROWS: usize = 2048;
/// The same for large bodies: two default windows.
pub(crate) const BACKLOG_BYTES: usize = 64 << 20;
/// A reader takes one more prefetch after resting this long, well before RabbitMQ's consumer timeout
/// (five minutes or more) would close its channel, or a usual `x-expires` delete its queue.
pub(crate) const LONGEST_READER_REST: Duration = ms(120_000);
/// How often a replica checks whether the reader has gone, and a resting reader its backlog.
pub(crate) const STANDBY_POLL: Duration = ms(250);
/// How long a new reader waits, at least, for the broker to drop a dead reader's connection.
pub(crate) const HANDOVER: Duration = ms(45_000);
/// The broker drops a silent connection within three heartbeats; one more leaves a margin.
pub(crate) const HEARTBEATS_TO_NOTICE: u32 = 4;
/// A message that was alone in this many crashes is their cause, and no bystander.
pub(crate) const CRASHES_TO_BURY: u32 = 3;
/// A queue that says it is empty, and sends nothing for this long before and after, is.
pub(crate) const QUIET_QUEUE: Duration = SETTLE_SPACING;

// Circuit breakers.

/// When a circuit breaker opens, and how much it lets through while open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tolerance {
    /// The failures in a row that open it.
    pub(crate) failures: u32,
    /// The probes in each [`PROBE_ROUND`].
    pub(crate) probes: usize,
}

/// How often an open circuit breaker lets probes through.
pub(crate) const PROBE_ROUND: Duration = ms(500);
/// For failures that kill a message at once or close the connection: a brief fault must cost few.
pub(crate) const COSTLY_FAILURES: Tolerance = Tolerance { failures: 3, probes: 1 };
/// For a missing exchange. Each failure costs a channel.
pub(crate) const CHANNEL_FAILURES: Tolerance = Tolerance { failures: 4, probes: 8 };
/// For nacks and refused messages. They are cheap, and good messages may be among them.
pub(crate) const CHEAP_FAILURES: Tolerance = Tolerance { failures: 64, probes: 100 };
/// For returns, which cost the broker no more than a confirm.
pub(crate) const RETURNS: Tolerance = Tolerance { failures: 5000, probes: 200 };
/// For a consumer's handler: a dependency that is down sees only a few calls a second.
pub(crate) const HANDLER_FAILURES: Tolerance = Tolerance { failures: 29, probes: 2 };
/// This many routing keys in a row, all refused or all accepted, speak for their whole exchange.
pub(crate) const ROUTING_KEYS_TO_JUDGE: u32 = 32;
/// The most destinations that are probed in one round, however many are held back.
pub(crate) const PROBED_DESTINATIONS: usize = 128;
/// Probes in one round, over all destinations, that may each cost a channel. A broker opens only a
/// few hundred channels a second, and the first message for any new exchange needs one too.
pub(crate) const COSTLY_PROBES: usize = 32;
/// An open circuit breaker with no messages is forgotten after this long, for each page of them.
pub(crate) const FORGET_BREAKER: Duration = ms(10_000);

// A late commit must be seen by at least one ordinary poll before the cursor passes it.
const _: () = assert!(COMMIT_LAG.as_millis() >= 2 * IDLE_POLL.as_millis());
// Polling must not hold up a spaced claim or settle.
const _: () = assert!(BUSY_POLL.as_millis() < CLAIM_SPACING.as_millis());
const _: () = assert!(SETTLE_SPACING.as_millis() <= IDLE_POLL.as_millis());
// A changed setting takes effect within two seconds.
const _: () = assert!(HEARTBEAT.as_millis() + DATABASE_BACKOFF[1].as_millis() <= 2000);
// A worker looks at its file at least as often as it sends a heartbeat.
const _: () = assert!(HEARTBEAT.as_millis() < FILE_CHANGE_PAUSE.as_millis());
// The server gives up first, or backends would pile up behind a lock.
const _: () = assert!(SERVER_DEADLINE.as_millis() < STATEMENT_DEADLINE.as_millis());
// The server must not end a transaction while the hook still has time.
const _: () = assert!(HOOK_DEADLINE.as_millis() < ABANDONED_TRANSACTION.as_millis());
// A worker whose heartbeat is only waiting for its answer is not dead.
const _: () = assert!(STATEMENT_DEADLINE.as_millis() < CERTAINLY_DEAD.as_millis());
// A reader that is cut off from the database must let go before the next one stops waiting for it.
const _: () =
    assert!(2 * SERVER_DEADLINE.as_millis() + HEARTBEAT.as_millis() < HANDOVER.as_millis());
// A page of listed keys must fit beside those that are being worked on.
const _: () = assert!(2 * PAGE <= TRACKED_KEYS && PIPELINE <= TRACKED_KEYS);
// A circuit breaker must see many rounds before it is forgotten.
const _: () = assert!(4 * PROBE_ROUND.as_millis() < FORGET_BREAKER.as_millis());
