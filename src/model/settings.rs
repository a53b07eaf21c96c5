//! The settings that all processes of an outbox share, as plain values.

use std::time::Duration;

use crate::error::{ConfigError, Error};
use crate::message::{LONGEST_DELAY, short_string};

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
}

impl Settings {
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
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        match self {
            Self::VirtualHost(name) => {
                let is_name = !name.is_empty() && short_string("vhost", name).is_ok();
                ConfigError::unless(is_name, "vhost", "1 to 255 bytes, with no NUL")
            }
            Self::KeepSent(Some(period)) => {
                let is_period = !period.is_zero() && *period <= LONGEST_DELAY;
                ConfigError::unless(
                    is_period,
                    "keep-sent",
                    "off, or above zero and up to 100 years",
                )
            }
            Self::KeepSent(None) | Self::ConfirmHook(_) => Ok(()),
        }
    }
}
