//! The states that a message can be found in.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::error::ConfigError;
use crate::util::text;

/// Where a message is. One that is waiting has the first of `Parked`, `Paused`, `Retrying`,
/// `Received`, `Scheduled` and `Pending` that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It waits its turn to be sent, or for the confirm hook.
    Pending,
    /// Its delay is not over.
    Scheduled,
    /// An attempt to send or to handle it has failed, and it will be tried again.
    Retrying,
    /// It waits behind a dead letter with its ordering key.
    Parked,
    /// Its exchange, or its consumer's queue, is [paused](crate::Outbox::pause).
    Paused,
    /// The broker has confirmed it, and the setting `keep-sent` keeps it.
    Sent,
    /// A consumer has stored it. Once it is handled, only its id and its reference remain.
    Received,
    /// It is a dead letter.
    Dead,
    /// It is a dead letter that was given up.
    Discarded,
}

impl State {
    /// Every state.
    pub const ALL: &[Self] = &[
        Self::Pending,
        Self::Scheduled,
        Self::Retrying,
        Self::Parked,
        Self::Paused,
        Self::Sent,
        Self::Received,
        Self::Dead,
        Self::Discarded,
    ];

    /// The states of a message that is still to be sent or handled.
    pub const WAITING: &[Self] = &[
        Self::Pending,
        Self::Scheduled,
        Self::Retrying,
        Self::Parked,
        Self::Paused,
        Self::Received,
    ];

    /// The name in the command line and the dashboard.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Scheduled => "scheduled",
            Self::Retrying => "retrying",
            Self::Parked => "parked",
            Self::Paused => "paused",
            Self::Sent => "sent",
            Self::Received => "received",
            Self::Dead => "dead",
            Self::Discarded => "discarded",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = ConfigError;

    fn from_str(name: &str) -> Result<Self, ConfigError> {
        let known = Self::ALL.iter().find(|state| state.as_str() == name);
        known.copied().ok_or_else(|| ConfigError::UnknownState(text::cut(name, 64).into()))
    }
}
