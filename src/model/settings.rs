//! The settings that all processes of an outbox share, as plain values.

use std::fmt;
use std::time::Duration;

use crate::error::{ConfigError, Error};
use crate::message::{LONGEST_DELAY, short_string};
use crate::model::filter::Filter;
use crate::model::state::State;
use crate::util::millis;

/// What every process of an outbox obeys. They are stored in the database, and a change takes
/// effect within two seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The virtual host that the outbox serves. The first relay or consumer to connect records it.
    pub virtual_host: Option<String>,
    /// Whether confirmed messages wait for a relay that has a confirm hook. Such a relay records
    /// this when it starts.
    pub confirm_hook: bool,
    /// How long confirmed messages are kept. By default they are deleted at once.
    pub keep_sent: Option<Duration>,
    /// How long dead letters are kept once they are discarded. By default, until they are purged.
    pub keep_discarded: Option<Duration>,
    /// What is [paused](crate::Outbox::pause).
    pub paused: Vec<Pause>,
}

/// What can be [paused](crate::Outbox::pause).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pause {
    /// All sending, and all consumers.
    All,
    /// Sending to the exchange with this name. `""` is the default exchange.
    Exchange(String),
    /// The consumers of the queue with this name.
    Queue(String),
}

impl Pause {
    /// Selects the messages that are waiting there, whether or not it is paused.
    pub fn waiting(&self) -> Filter {
        let waiting = Filter::all().states(State::WAITING.iter().copied());
        match self {
            Self::All => waiting,
            Self::Exchange(name) => waiting.unsent().exchange(name),
            Self::Queue(name) => waiting.queue(name),
        }
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let (Self::Exchange(name) | Self::Queue(name)) = self else { return Ok(()) };
        let is_name = short_string("name", name).is_ok();
        ConfigError::unless(is_name, "the name to pause", "at most 255 bytes, with no NUL")
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("everything"),
            Self::Exchange(name) => write!(f, "the exchange {name:?}"),
            Self::Queue(name) => write!(f, "the queue {name:?}"),
        }
    }
}

/// A new value for one of the [`Settings`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Setting {
    /// Moves the outbox, with its unsent messages, to this virtual host.
    VirtualHost(String),
    /// Turn this off once no service has a confirm hook any more.
    ConfirmHook(bool),
    /// `None` turns keeping off, and deletes what was kept.
    KeepSent(Option<Duration>),
    /// `None` keeps discarded letters until they are purged.
    KeepDiscarded(Option<Duration>),
}

impl Settings {
    pub(crate) fn pauses_queue(&self, queue: &str) -> bool {
        let covers = |pause: &Pause| match pause {
            Pause::All => true,
            Pause::Exchange(_) => false,
            Pause::Queue(name) => name == queue,
        };
        self.paused.iter().any(covers)
    }

    /// Fails if the outbox serves a virtual host other than `ours`.
    pub(crate) fn check_virtual_host(&self, ours: Option<&str>) -> Result<(), Error> {
        match (self.virtual_host.as_deref(), ours) {
            (Some(served), Some(ours)) if served != ours => {
                Err(Error::WrongVirtualHost { served: served.to_owned(), given: ours.to_owned() })
            }
            _ => Ok(()),
        }
    }
}

impl Setting {
    /// Selects what this setting has deleted, if it is made when the database's clock reads `now`.
    pub(crate) fn deletes(&self, now: i64) -> Filter {
        let (state, before) = match self {
            Self::KeepSent(period) => (State::Sent, now + 1 - period.map_or(0, millis::of)),
            Self::KeepDiscarded(Some(period)) => (State::Discarded, now + 1 - millis::of(*period)),
            _ => return Filter::all().states([]),
        };
        let mut older = Filter::all().state(state);
        older.as_of = Some(before);
        older
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let check_period = |name, period: &Option<Duration>| {
            let is_period = |period: Duration| !period.is_zero() && period <= LONGEST_DELAY;
            let expected = "off, or above zero and up to 100 years";
            ConfigError::unless(period.is_none_or(is_period), name, expected)
        };
        match self {
            Self::VirtualHost(name) => {
                let is_name = !name.is_empty() && short_string("vhost", name).is_ok();
                ConfigError::unless(is_name, "vhost", "1 to 255 bytes, with no NUL")
            }
            Self::KeepSent(period) => check_period("keep-sent", period),
            Self::KeepDiscarded(period) => check_period("keep-discarded", period),
            Self::ConfirmHook(_) => Ok(()),
        }
    }
}
