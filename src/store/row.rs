//! Reads rows, and the messages in them.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::backend::Backend;
use super::job::{Claimed, Position};
use crate::error::Error;
use crate::message::{Destination, Message, json, wire};
use crate::model::failure::{History, Reason};
use crate::util::millis;

/// Reads leniently, so that a damaged row reaches the dead-letter table instead of failing every
/// batch that it is in.
pub(super) struct Row<DB: Backend>(pub(super) DB::Row);

impl<DB: Backend> Row<DB> {
    pub(super) fn maybe_int(&self, column: usize) -> Result<Option<i64>, Error> {
        Ok(DB::int(&self.0, column)?)
    }

    pub(super) fn int(&self, column: usize) -> Result<i64, Error> {
        Ok(self.maybe_int(column)?.unwrap_or(0))
    }

    pub(super) fn count<T: TryFrom<i64> + Default>(&self, column: usize) -> Result<T, Error> {
        Ok(self.int(column)?.try_into().unwrap_or_default())
    }

    pub(super) fn flag(&self, column: usize) -> Result<bool, Error> {
        Ok(self.int(column)? != 0)
    }

    pub(super) fn bytes(&self, column: usize) -> Result<Option<&[u8]>, Error> {
        Ok(DB::bytes(&self.0, column)?)
    }

    pub(super) fn maybe_text(&self, column: usize) -> Result<Option<String>, Error> {
        Ok(self.bytes(column)?.map(|bytes| text(bytes).into_owned()))
    }

    pub(super) fn text(&self, column: usize) -> Result<String, Error> {
        Ok(self.maybe_text(column)?.unwrap_or_default())
    }

    pub(super) fn maybe_time(&self, column: usize) -> Result<Option<SystemTime>, Error> {
        Ok(self.maybe_int(column)?.map(millis::to_time))
    }

    pub(super) fn reason(&self, column: usize) -> Result<Reason, Error> {
        Ok(self.text(column)?.parse().unwrap_or(Reason::Other))
    }

    /// The numbers in a text that has commas between them, sorted, and each once.
    pub(super) fn ascending(&self, column: usize) -> Result<Vec<i64>, Error> {
        let listed = self.text(column)?;
        let mut numbers: Vec<i64> =
            listed.split(',').filter_map(|number| number.parse().ok()).collect();
        numbers.sort_unstable();
        numbers.dedup();
        Ok(numbers)
    }

    /// The stored bytes of the properties, if `claimed`, which was read from this row, has none of them.
    pub(super) fn unreadable_properties(
        &self,
        claimed: &Claimed,
    ) -> Result<Option<Vec<u8>>, Error> {
        let properties = self.bytes(11)?.unwrap_or_default();
        let is_unreadable = claimed.damage.is_some()
            && (json::is_from_sql(properties) || wire::decode(properties).is_none());
        Ok(is_unreadable.then(|| properties.to_vec()))
    }

    /// Reads a row that begins with the fields of [`Header`], with `properties` and `body` after `history`.
    pub(super) fn claimed(&self) -> Result<Claimed, Error> {
        let header = Header {
            seq: self.int(0)?,
            due_at: self.int(1)?,
            attempts: self.int(2)?,
            hook_attempts: self.int(3)?,
            crashes: self.maybe_int(4)?,
            mandatory: self.int(5)?,
            id: self.text(6)?,
            exchange: self.text(7)?,
            routing_key: self.text(8)?,
            ordering_key: self.maybe_text(9)?,
            history: self.maybe_text(10)?,
            expires_at: self.maybe_int(13)?,
            is_resend: self.int(14)?,
        };
        Ok(header.with(self.bytes(11)?.unwrap_or_default(), self.bytes(12)?.unwrap_or_default()))
    }
}

/// A stored message's columns, apart from its bytes.
#[derive(serde::Deserialize)]
pub(super) struct Header {
    seq: i64,
    due_at: i64,
    attempts: i64,
    hook_attempts: i64,
    crashes: Option<i64>,
    mandatory: i64,
    id: String,
    exchange: String,
    routing_key: String,
    ordering_key: Option<String>,
    history: Option<String>,
    expires_at: Option<i64>,
    is_resend: i64,
}

impl Header {
    pub(super) fn with(self, properties: &[u8], body: &[u8]) -> Claimed {
        let destination = Destination { exchange: self.exchange, routing_key: self.routing_key };
        let mut message = Message::from_parts(self.id, destination, Bytes::copy_from_slice(body));
        (message.ordering_key, message.mandatory) = (self.ordering_key, self.mandatory != 0);
        let mut message = self
            .expires_at
            .map(millis::to_time)
            .into_iter()
            .fold(message, Message::with_expires_at);
        let (mut properties_size, mut damage) = (properties.len(), None);
        if json::is_from_sql(properties) {
            match message.clone().with_properties_from_sql(properties) {
                Ok(whole) => (message, properties_size) = whole,
                Err(flaw) => damage = Some(flaw.to_string()),
            }
        } else {
            match wire::decode(properties) {
                Some(decoded) => message.properties = decoded,
                None => damage = Some("the stored properties are unreadable".to_owned()),
            }
        }
        if let Err(flaw) = message.check_names() {
            damage = Some(format!("the stored row is damaged: {flaw}"));
        }
        Claimed {
            position: Position { due: self.due_at, seq: self.seq },
            message: Arc::new(message),
            properties_size,
            attempts: self.attempts.try_into().unwrap_or(0),
            hook_attempts: self.hook_attempts.try_into().unwrap_or(0),
            crashes: self.crashes.map(|crashes| crashes.try_into().unwrap_or(0)),
            history: History::decode(self.history.as_deref().map(str::as_bytes)),
            damage,
            is_resend: self.is_resend != 0,
        }
    }
}

pub(super) fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    // Checking is several times faster than the lossy conversion.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into)
}
