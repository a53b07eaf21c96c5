//! Calls users' code with a batch, and halves a batch that fails, so that only a culprit is blamed.

use std::collections::HashSet;
use std::ops::Range;

use crate::error::HandlerError;
use crate::store::callback::Called;

/// What became of one message of a batch.
pub(crate) enum Fate {
    Done,
    /// It failed in a call of its own.
    Failed(HandlerError),
    /// It was not tried alone: it is no longer ours, it follows a failure in its ordering key, or the
    /// search was given up.
    Skipped,
}

/// Returns each message's fate, in order, and the error of the last larger call that failed.
///
/// `keys` has each message's ordering key. `call` is given the positions of the messages to take.
/// `give_up` is asked after each failure, with the number of failures since the last success.
pub(crate) async fn call_in_halves<F: Future<Output = Called>>(
    keys: &[Option<&str>],
    mut call: impl FnMut(Vec<usize>) -> F,
    give_up: impl Fn(u32) -> bool,
) -> (Vec<Fate>, Option<HandlerError>) {
    let mut fates: Vec<_> = keys.iter().map(|_| Fate::Skipped).collect();
    let (mut stuck_keys, mut failures, mut last_error) = (HashSet::new(), 0, None);
    let mut parts = Vec::<Range<usize>>::from_iter(std::iter::once(0..keys.len()));
    while let Some(part) = parts.pop() {
        let may_go = |index: &usize| keys[*index].is_none_or(|key| !stuck_keys.contains(key));
        let taken: Vec<_> = part.clone().filter(may_go).collect();
        let Some(&first) = taken.first() else { continue };
        let is_alone = taken.len() == 1;
        match call(taken.clone()).await {
            Called::Committed => {
                taken.into_iter().for_each(|index| fates[index] = Fate::Done);
                failures = 0;
                continue;
            }
            Called::Failed(error) if is_alone => fates[first] = Fate::Failed(error),
            Called::Failed(error) => last_error = Some(error),
            Called::Lost => {}
        }
        if is_alone {
            stuck_keys.extend(keys[first]);
        } else {
            let middle = part.start.midpoint(part.end);
            parts.extend([middle..part.end, part.start..middle]);
        }
        failures += 1;
        if give_up(failures) {
            break;
        }
    }
    (fates, last_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn fates(keys: &[Option<&str>], culprit: usize, most_failures: u32) -> String {
        let call = |taken: Vec<usize>| async move {
            if taken.contains(&culprit) { Called::Failed("no".into()) } else { Called::Committed }
        };
        let (fates, _) = call_in_halves(keys, call, |failures| failures >= most_failures).await;
        let letter = |fate: &Fate| match fate {
            Fate::Done => 'd',
            Fate::Failed(_) => 'F',
            Fate::Skipped => '-',
        };
        fates.iter().map(letter).collect()
    }

    #[tokio::test]
    async fn only_the_culprit_fails_and_only_its_key_waits() {
        let keys = [Some("a"), Some("a"), None, Some("b"), Some("a"), Some("b"), None];
        assert_eq!(fates(&keys, 1, 99).await, "dFdd-dd");
        assert_eq!(fates(&keys, 2, 99).await, "ddFdddd");
        assert_eq!(fates(&keys, 1, 2).await, "-------");
    }
}
