//! What the tests share: scratch databases and queues, a faulty network, and the command line.

#[cfg(feature = "cli")]
mod command;
mod database;
mod effects;
#[cfg(feature = "dashboard")]
mod pages;
mod proxy;
mod rabbit;
mod replica;
mod server;
mod web;
mod world;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

#[cfg(feature = "cli")]
pub use command::*;
pub use database::*;
pub use effects::*;
#[cfg(feature = "dashboard")]
pub use pages::*;
pub use proxy::*;
pub use rabbit::*;
pub use replica::*;
pub use server::*;
pub use web::*;
pub use world::*;

/// Runs each named test, an `async fn<DB: TestDb>(&World<DB>)`, on both databases. It is passed to
/// [`run`], or to the function that a leading `in run_unmigrated:` or the like names.
macro_rules! on_both {
    (in $run:ident: $($(#[$attribute:meta])* $test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            $(#[$attribute])*
            fn postgres() {
                $crate::support::$run::<sqlx::Postgres>(super::$test);
            }

            #[test]
            $(#[$attribute])*
            fn sqlite() {
                $crate::support::$run::<sqlx::Sqlite>(super::$test);
            }
        }
    )*};
    ($($tests:tt)*) => {
        $crate::support::on_both!(in run: $($tests)*);
    };
}
pub(crate) use on_both;

/// Long enough for anything that is going to happen at all.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The time as the outbox's tables hold it.
pub fn now_in_millis() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; use scripts/with-services"))
}

pub fn unique_name() -> String {
    format!("test_{}", uuid::Uuid::now_v7().simple())
}

/// Waits for a condition.
pub async fn until(what: &str, holds: impl AsyncFnMut() -> bool) {
    within(PATIENCE, what, holds).await;
}

pub async fn within(deadline: Duration, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < deadline, "waited {deadline:?} in vain until {what}");
        tokio::time::sleep((began.elapsed() / 10).clamp(ms(5), ms(100))).await;
    }
}

/// Waits for something that must come to an end.
pub async fn ends<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain until {what} ends"))
}

/// Checks that a condition goes on holding: for what must not happen however long one waits.
pub async fn throughout(period: Duration, what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while began.elapsed() < period {
        assert!(holds().await, "after {:?} it was no longer so that {what}", began.elapsed());
        tokio::time::sleep(period / 20).await;
    }
}

/// A number from Linux's `/proc/PROCESS/status`, such as `Threads`, or `VmHWM` in KiB; else 0.
pub fn process_status(process: impl std::fmt::Display, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
}

pub fn numbered(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

/// Asserts that the same set of ids arrived as was expected, and returns the number of duplicates.
#[track_caller]
pub fn duplicates(arrived: &[String], expected: &[String]) -> usize {
    let mut counts: BTreeMap<_, _> = expected.iter().map(|id| (id, 0)).collect();
    for id in arrived {
        *counts.get_mut(id).unwrap_or_else(|| panic!("{id} arrived, but should not have")) += 1;
    }
    let lost: Vec<_> = counts.iter().filter(|(_, count)| **count == 0).map(|(id, _)| id).collect();
    assert!(lost.is_empty(), "{} lost, such as {:?}", lost.len(), &lost[..lost.len().min(10)]);
    arrived.len() - counts.len()
}

#[track_caller]
pub fn assert_each_once(arrived: &[String], expected: &[String]) {
    assert_eq!(duplicates(arrived, expected), 0, "some arrived more than once");
}

/// Asserts that ids of the form `KEY STEP` rise within each key. A repeat is not out of order.
#[track_caller]
pub fn assert_keys_in_order(ids: &[String]) {
    let mut steps_by_key: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for id in ids {
        let (key, step) = id.split_once(' ').expect("a key and a step");
        let (steps, step) = (steps_by_key.entry(key).or_default(), step.parse().unwrap());
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
    let wrong: Vec<_> = steps_by_key.iter().filter(|(_, steps)| !steps.is_sorted()).collect();
    assert!(wrong.is_empty(), "{} keys are out of order, such as {:?}", wrong.len(), wrong[0]);
}
