//! How a consumer's handler fails.

use std::fmt;
use std::time::Duration;

use super::BoxError;

/// Why a consumer's handler failed.
///
/// Any error or text converts into a transient failure, which is retried, so `?` just works.
/// [`permanent`](Self::permanent) makes a dead letter at once. Its text is logged and stored.
pub struct HandlerError {
    cause: BoxError,
    permanent: bool,
    retry_after: Option<Duration>,
}

impl HandlerError {
    /// A failure that no retry can mend.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), permanent: true, retry_after: None }
    }

    /// A transient failure that is retried after `delay`, in place of the policy's own. It counts as
    /// an attempt, so the policy's last still makes a dead letter.
    pub fn retry_after(delay: Duration, cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), permanent: false, retry_after: Some(delay) }
    }

    /// The delay that [`retry_after`](Self::retry_after) was given.
    pub fn delay(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether it makes a dead letter at once.
    pub fn is_permanent(&self) -> bool {
        self.permanent
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(cause: E) -> Self {
        Self { cause: cause.into(), permanent: false, retry_after: None }
    }
}

/// The error and its causes.
impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut said = self.cause.to_string();
        for source in std::iter::successors(self.cause.source(), |error| error.source()).take(8) {
            // Many errors repeat their source in their own text.
            let source = source.to_string();
            if !said.contains(&source) {
                said = format!("{said}: {source}");
            }
        }
        f.write_str(&said)
    }
}

// Not derived, for the same reason as `Error`'s.
impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HandlerError({self})")
    }
}
