//! Lets the caller of `publish` learn what became of a message, whichever relay sends it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::claims::Settled;
use crate::error::Error;
use crate::message::Message;
use crate::model::failure::Failure;
use crate::model::letter::DeadLetter;
use crate::model::outcome::Outcome;
use crate::store::new_row::Stored;
use crate::store::status::{ABSENCE_MEANS_CONFIRMED, Whereabouts};
use crate::store::{Database, Store};
use crate::tuning::{PAGE, SETTLE_SPACING};

/// How often the database is asked, for all waiting receipts together.
const ASK_EVERY: Duration = SETTLE_SPACING;
/// How many later receipts are asked about as well, since they are usually waited on in order.
const READ_AHEAD: usize = PAGE;

/// Proof that a message is stored. Dropping it changes nothing.
#[derive(Clone)]
pub struct Receipt {
    id: String,
    duplicate: bool,
    slot: Arc<Slot>,
}

impl Receipt {
    /// The message's id; for a duplicate, the id of the first message with its idempotency key.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether the message was not stored because its idempotency key was taken. The receipt then
    /// follows the first message.
    pub fn is_duplicate(&self) -> bool {
        self.duplicate
    }

    /// Waits until the message is confirmed, dead or cancelled, and answers
    /// [`Outcome::Pending`] once `patience` is over. It can be called again.
    ///
    /// Cancelling it does not affect the message.
    pub async fn wait(&self, patience: Duration) -> Outcome {
        let _waiting = Waiting::new(&self.slot);
        let outcome = timeout(patience, self.slot.outcome()).await;
        outcome.unwrap_or_else(|_| self.slot.take_outcome())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("id", &self.id).field("duplicate", &self.duplicate).finish()
    }
}

#[derive(Clone)]
enum News {
    Pending(Option<Failure>),
    /// Not final, since it may be replayed.
    Dead,
    Confirmed,
    Withdrawn,
    Unknown,
}

impl News {
    fn is_final(&self) -> bool {
        !matches!(self, Self::Pending(_) | Self::Dead)
    }
}

/// What is known of one row, for as long as a receipt for it exists.
struct Slot {
    seq: i64,
    board: Arc<Board>,
    state: Mutex<State>,
    changed: Notify,
    /// Whether its dead letter is being read.
    reading: AtomicBool,
}

struct State {
    news: News,
    /// Just read, for the next waiter. It is not kept, since the letter may be replayed.
    letter: Option<Box<DeadLetter>>,
    /// When the row was last known to exist; `None` if that is too long ago to count on.
    seen: Option<Instant>,
}

struct Waiting<'a>(&'a Slot);

impl<'a> Waiting<'a> {
    fn new(slot: &'a Slot) -> Self {
        *slot.board.awaited.lock().entry(slot.seq).or_default() += 1;
        Self(slot)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut waiters) = self.0.board.awaited.lock().entry(self.0.seq) {
            *waiters.get_mut() -= 1;
            if *waiters.get() == 0 {
                waiters.remove();
            }
        }
    }
}

impl Slot {
    fn take_outcome(self: &Arc<Self>) -> Outcome {
        let mut state = self.state.lock();
        match &state.news {
            News::Confirmed => Outcome::Confirmed,
            News::Withdrawn => Outcome::Cancelled,
            News::Unknown => Outcome::Unknown,
            News::Pending(failure) => Outcome::Pending(failure.clone()),
            News::Dead => state.letter.take().map(Outcome::Dead).unwrap_or_else(|| {
                // In a task, so that a caller who polls with little patience still gets it.
                if !self.reading.swap(true, SeqCst) {
                    tokio::spawn(self.clone().read_letter());
                }
                Outcome::Pending(None)
            }),
        }
    }

    async fn read_letter(self: Arc<Self>) {
        let letter = self.board.source.letter(self.seq).await.ok().flatten().map(Box::new);
        let found = letter.is_some();
        self.state.lock().letter = letter;
        if !found {
            sleep(ASK_EVERY).await;
        }
        self.reading.store(false, SeqCst);
        self.changed.notify_waiters();
    }

    async fn outcome(self: &Arc<Self>) -> Outcome {
        let mut ask_at = self.state.lock().seen.map_or(Instant::now(), |seen| seen + ASK_EVERY);
        loop {
            let changed = self.changed.notified();
            match self.take_outcome() {
                Outcome::Pending(_) => {}
                outcome => return outcome,
            }
            if Instant::now() >= ask_at {
                self.board.ask(self.seq);
                ask_at = Instant::now() + ASK_EVERY;
            }
            let _ = timeout_at(ask_at, changed).await;
        }
    }

    fn post(&self, news: News, seen: Instant) {
        let mut state = self.state.lock();
        if !state.news.is_final() {
            let letter = state.letter.take().filter(|_| matches!(news, News::Dead));
            *state = State { news, letter, seen: Some(seen) };
            self.changed.notify_waiters();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut slots = self.board.slots.lock();
        if slots.get(&self.seq).is_some_and(|slot| slot.strong_count() == 0) {
            slots.remove(&self.seq);
        }
    }
}

/// The store, without its type, so that a receipt has none.
trait Source: Send + Sync {
    fn locate<'a>(
        &'a self,
        seqs: &'a [i64],
    ) -> BoxFuture<'a, Result<HashMap<i64, Whereabouts>, Error>>;
    fn letter(&self, seq: i64) -> BoxFuture<'_, Result<Option<DeadLetter>, Error>>;
    fn file_changes(&self) -> u64;
}

impl<DB: Database> Source for Store<DB> {
    fn file_changes(&self) -> u64 {
        self.file_changes()
    }

    fn locate<'a>(
        &'a self,
        seqs: &'a [i64],
    ) -> BoxFuture<'a, Result<HashMap<i64, Whereabouts>, Error>> {
        Box::pin(self.locate(seqs))
    }

    fn letter(&self, seq: i64) -> BoxFuture<'_, Result<Option<DeadLetter>, Error>> {
        Box::pin(self.letter(seq))
    }
}

/// The rows that somebody holds a receipt for.
pub(crate) struct Board {
    source: Arc<dyn Source>,
    /// Dropping a slot takes this lock, so none may be dropped while it is held.
    slots: Mutex<BTreeMap<i64, Weak<Slot>>>,
    /// How many calls are waiting on each row.
    awaited: Mutex<HashMap<i64, usize>>,
    asking: AtomicBool,
    file_changes: AtomicU64,
}

impl Board {
    pub(crate) fn new<DB: Database>(store: Arc<Store<DB>>) -> Arc<Self> {
        let (slots, awaited, asking) = Default::default();
        let file_changes = store.file_changes().into();
        Arc::new(Self { source: store, slots, awaited, asking, file_changes })
    }

    /// Once the SQLite file has moved, its rows' numbers may stand for another file's messages.
    fn forget_rows_of_a_moved_file(&self) {
        let changes = self.source.file_changes();
        if self.file_changes.swap(changes, SeqCst) != changes {
            let slots = std::mem::take(&mut *self.slots.lock());
            let held = slots.values().filter_map(Weak::upgrade);
            held.for_each(|slot| slot.post(News::Unknown, Instant::now()));
        }
    }

    pub(crate) fn is_awaited(&self) -> bool {
        !self.awaited.lock().is_empty()
    }

    pub(crate) fn receipt(self: &Arc<Self>, message: &Message, stored: &Stored) -> Receipt {
        self.forget_rows_of_a_moved_file();
        let (id, age) = stored.first.clone().unwrap_or((message.id.clone(), Duration::ZERO));
        let mut slots = self.slots.lock();
        let known = slots.entry(stored.seq).or_default();
        let slot = known.upgrade().unwrap_or_else(|| {
            let state = State {
                news: News::Pending(None),
                letter: None,
                seen: Instant::now().checked_sub(age),
            };
            let (board, (changed, reading)) = (self.clone(), Default::default());
            Arc::new(Slot { seq: stored.seq, board, state: Mutex::new(state), changed, reading })
        });
        *known = Arc::downgrade(&slot);
        Receipt { id, duplicate: stored.first.is_some(), slot }
    }

    /// Passes on what this process's relay has settled.
    pub(crate) fn post(&self, settled: &[Settled]) {
        if settled.is_empty() {
            return;
        }
        self.forget_rows_of_a_moved_file();
        let news = settled.iter().filter_map(|Settled { row, write }| {
            let news = match write.failure() {
                Some((failure, Some(_))) => News::Pending(Some(failure.clone())),
                Some((_, None)) => News::Dead,
                None => write.is_deletion().then_some(News::Confirmed)?,
            };
            Some((row.position.seq, news))
        });
        let slots = self.slots.lock();
        let held: Vec<_> =
            news.filter_map(|(seq, news)| Some((slots.get(&seq)?.upgrade()?, news))).collect();
        drop(slots);
        let now = Instant::now();
        held.into_iter().for_each(|(slot, news)| slot.post(news, now));
    }

    /// Asks the database about every awaited row, and about some from `seq` on.
    fn ask(self: &Arc<Self>, seq: i64) {
        if self.asking.swap(true, SeqCst) {
            return;
        }
        let board = self.clone();
        tokio::spawn(async move {
            if !board.refresh(seq).await {
                sleep(ASK_EVERY).await;
            }
            board.asking.store(false, SeqCst);
        });
    }

    /// Says whether a good many came to an end, so that asking again at once is worth it.
    async fn refresh(&self, from: i64) -> bool {
        let mut wanted: BTreeSet<i64> = self.awaited.lock().keys().copied().collect();
        let mut slots: Vec<_> = {
            let all = self.slots.lock();
            wanted.extend(all.range(from..).take(READ_AHEAD).map(|(seq, _)| *seq));
            wanted.iter().filter_map(|seq| all.get(seq)?.upgrade()).collect()
        };
        slots.retain(|slot| !slot.state.lock().news.is_final());
        let seqs: Vec<_> = slots.iter().map(|slot| slot.seq).collect();
        let asked = Instant::now();
        let found = self.source.locate(&seqs).await;
        self.forget_rows_of_a_moved_file();
        let Ok(mut found) = found else { return false };
        let gone = seqs.len() - found.len();
        for slot in slots {
            let seen = slot.state.lock().seen;
            let news = match found.remove(&slot.seq) {
                Some(Whereabouts::Pending(failure)) => News::Pending(failure),
                Some(Whereabouts::Dead) => News::Dead,
                Some(Whereabouts::Withdrawn) => News::Withdrawn,
                None if seen.is_some_and(|seen| seen.elapsed() < ABSENCE_MEANS_CONFIRMED) => {
                    News::Confirmed
                }
                None => News::Unknown,
            };
            slot.post(news, asked);
        }
        gone > READ_AHEAD / 2
    }
}
