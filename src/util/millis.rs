//! Times and durations as the tables hold them: whole milliseconds, times since 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Rounds up, so that nothing falls due early, and saturates well short of overflowing a sum.
pub(crate) fn of(duration: Duration) -> i64 {
    const MOST: i64 = i64::MAX / 4;
    i64::try_from(duration.as_nanos().div_ceil(1_000_000)).map_or(MOST, |ms| ms.min(MOST))
}

pub(crate) fn since_epoch(time: SystemTime) -> i64 {
    of(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

/// Negative counts are zero.
pub(crate) fn to_duration(millis: i64) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}

pub(crate) fn to_time(millis: i64) -> SystemTime {
    UNIX_EPOCH.checked_add(to_duration(millis)).unwrap_or(UNIX_EPOCH)
}
