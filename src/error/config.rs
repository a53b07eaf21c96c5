//! Settings that cannot work.

/// A setting that cannot work. The text never repeats a URL, which may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The broker's URL is malformed.
    #[error("bad broker URL: {0}; write it like amqp://user:password@host:5672/%2f")]
    BadUrl(String),
    /// The URLs given to [`Broker::urls`](crate::Broker::urls) name different virtual hosts, so a
    /// failover would send messages somewhere else.
    #[error("the broker URLs must name one virtual host, but name {first:?} and {other:?}")]
    VirtualHostsDiffer {
        /// The virtual host of the first URL.
        first: String,
        /// The first virtual host that differs.
        other: String,
    },
    /// A certificate or key cannot be used.
    #[error("cannot set up TLS: {0}")]
    Tls(&'static str),
    /// The outbox's name cannot prefix a table.
    #[error("outbox name {0:?} must be 1 to 32 of a-z, 0-9 and _, starting with a letter")]
    BadName(String),
    /// A name in a topology is over 255 bytes, or holds a NUL character.
    #[error("the name that begins {0:?} must be at most 255 bytes, with no NUL")]
    BadTopology(String),
    /// A file is not RabbitMQ's definitions JSON.
    #[error("bad definitions file: {0}")]
    BadDefinitions(String),
    /// A text is not the name of a [`Reason`](crate::Reason).
    #[error("{0:?} is not the name of a reason, such as `unroutable`")]
    UnknownReason(String),
    /// A text is not the name of a [`State`](crate::State).
    #[error("{0:?} is not the name of a state, such as `retrying`")]
    UnknownState(String),
    /// A setting is out of range.
    #[error("`{setting}` must be {expected}")]
    OutOfRange {
        /// The setting's name.
        setting: &'static str,
        /// What it accepts.
        expected: &'static str,
    },
}

impl ConfigError {
    pub(crate) fn unless(
        holds: bool,
        setting: &'static str,
        expected: &'static str,
    ) -> Result<(), Self> {
        holds.ok_or(Self::OutOfRange { setting, expected })
    }
}
