//! How `publish` fails.

use super::Error;

/// Why `publish` gave no receipt, and whether the messages may be sent all the same.
///
/// The messages of one `publish_all` are stored together or not at all.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// Nothing was stored, so nothing will be sent.
    #[error("not stored: {cause}")]
    NotStored {
        /// The ids of the messages, in the order given.
        ids: Vec<String>,
        /// What went wrong.
        #[source]
        cause: std::sync::Arc<Error>,
    },
    /// The database went away before it answered. Publish again under the same id, so that
    /// consumers can recognise a duplicate. If it had an idempotency key, there is none.
    #[error("may or may not have been stored: {cause}")]
    MaybeStored {
        /// The ids of the messages, in the order given.
        ids: Vec<String>,
        /// What went wrong.
        #[source]
        cause: std::sync::Arc<Error>,
    },
}

impl PublishError {
    /// The id of the message, or of the first one of a batch.
    pub fn id(&self) -> &str {
        let (Self::NotStored { ids, .. } | Self::MaybeStored { ids, .. }) = self;
        ids.first().map_or("", String::as_str)
    }

    /// What went wrong.
    pub fn cause(&self) -> &Error {
        let (Self::NotStored { cause, .. } | Self::MaybeStored { cause, .. }) = self;
        cause
    }
}
