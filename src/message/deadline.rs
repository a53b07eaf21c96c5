//! A message's deadline, and how it travels.

use std::time::{Duration, SystemTime};

use super::check::LONGEST_EXPIRATION_MS;
use super::{Message, Schedule};
use crate::util::millis;

/// The header with the deadline, in milliseconds since 1970. It is added on sending.
pub(crate) const DEADLINE_HEADER: &str = "x-outbox-expires-at";
/// The most that a deadline adds to the encoded properties: a table's length (4), the header's name
/// with its length (1), its type (1) and value (8), and an `expiration` of 12 digits with its length.
pub(crate) const DEADLINE_BYTES: usize = 4 + 1 + DEADLINE_HEADER.len() + 1 + 8 + 13;

impl Message {
    /// Sets a deadline, this long after the message is written, by the database's clock. Past it, the
    /// message is neither sent nor given to a [`Consumer`](crate::Consumer)'s handler: it becomes an
    /// `expired` dead letter, which parks no ordering key. A replay clears the deadline.
    ///
    /// The time left goes out as AMQP's `expiration`, unless the message has a shorter one.
    #[must_use]
    pub fn with_expires_in(mut self, lifetime: Duration) -> Self {
        self.deadline = Some(Schedule::After(lifetime));
        self
    }

    /// Like [`with_expires_in`](Self::with_expires_in), for when the database's clock reads `time`.
    #[must_use]
    pub fn with_expires_at(mut self, time: impl Into<SystemTime>) -> Self {
        self.deadline = Some(Schedule::At(time.into()));
        self
    }

    /// What [`with_expires_in`](Self::with_expires_in) set. A message read back from the outbox has
    /// [`expires_at`](Self::expires_at) instead.
    pub fn expires_in(&self) -> Option<Duration> {
        match self.deadline? {
            Schedule::After(lifetime) => Some(lifetime),
            Schedule::At(_) => None,
        }
    }

    /// The deadline. A dead letter has none.
    pub fn expires_at(&self) -> Option<SystemTime> {
        match self.deadline? {
            Schedule::After(_) => None,
            Schedule::At(time) => Some(time),
        }
    }

    /// Whether a stored message's deadline has come, when the database's clock reads `now`.
    pub(crate) fn has_expired(&self, now: i64) -> bool {
        self.expires_at().is_some_and(|time| millis::since_epoch(time) <= now)
    }

    /// A copy to send at `now` that tells the broker and consumers of the deadline, if there is one.
    pub(crate) fn announcing_deadline(&self, now: i64) -> Option<Self> {
        let deadline = millis::since_epoch(self.expires_at()?);
        let own = self.properties.expiration().as_ref().and_then(|own| own.as_str().parse().ok());
        let expiration = deadline.abs_diff(now).min(own.unwrap_or(LONGEST_EXPIRATION_MS));
        let mut copy = self.clone().with_header(DEADLINE_HEADER, deadline);
        copy.properties = copy.properties.with_expiration(expiration.to_string().into());
        Some(copy)
    }
}

#[cfg(test)]
mod tests {
    use lapin::BasicProperties;

    use super::*;
    use crate::message::{LONGEST_DELAY, wire};

    #[test]
    fn the_expiration_is_the_shortest_of_the_time_left_its_own_and_the_brokers_limit() {
        let expiration = |own: Option<&str>, deadline| {
            let properties = own.into_iter().fold(BasicProperties::default(), |properties, own| {
                properties.with_expiration(own.into())
            });
            let stored = Message::new("", "", "").with_properties(properties);
            let sent = stored.clone().with_expires_at(millis::to_time(deadline));
            let sent = sent.announcing_deadline(1000).unwrap();
            let size = |message: &Message| wire::encode(&message.properties).unwrap().len();
            assert!(size(&sent) <= size(&stored) + DEADLINE_BYTES);
            sent.properties.expiration().as_ref().unwrap().to_string()
        };
        assert_eq!(expiration(None, 1500), "500");
        assert_eq!(expiration(Some("60000"), 1500), "500");
        assert_eq!(expiration(Some("20"), 1500), "20");
        assert_eq!(expiration(None, millis::of(LONGEST_DELAY)), "315360000000");
    }
}
