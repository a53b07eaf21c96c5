//! What a URL asks for. Every page is a query on one path, so links work under any prefix.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use maud::{Html, html};
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::chart::Period;
use super::problem::{Problem, bad};
use crate::model::filter::Filter;
use crate::model::state::State;
use crate::util::{millis, text};

/// In place of a state, stands for all of [`State::WAITING`].
pub(super) const WAITING: &str = "waiting";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum View {
    Messages,
    /// The same list, of dead letters unless another state is chosen.
    Letters,
    #[serde(alias = "letter")]
    Message,
    Body,
    Controls,
    Change,
}

/// An empty text is a field that was left blank. Names are written as [`quoted`] writes them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Params {
    pub(super) page: Option<View>,
    /// Stops the page from loading itself again.
    pub(super) still: Option<bool>,
    pub(super) period: Option<Period>,

    #[serde(alias = "letter")]
    pub(super) sequence: String,
    /// An id, a reference or an ordering key.
    pub(super) q: String,
    pub(super) id: String,
    pub(super) reference: String,
    pub(super) ordering_key: String,
    pub(super) exchange: String,
    pub(super) routing_key: String,
    pub(super) queue: String,
    pub(super) state: String,
    pub(super) reason: String,
    pub(super) since: String,
    pub(super) until: String,
    pub(super) discarded_at: Option<i64>,

    /// `oldest` lists the oldest first.
    pub(super) order: String,
    /// The sequence number that a page of a list follows, or else comes before.
    pub(super) follows: Option<i64>,
    pub(super) precedes: Option<i64>,

    /// A GET with an action asks for its confirmation.
    pub(super) action: Option<Action>,
    pub(super) to_exchange: String,
    pub(super) to_routing_key: String,
    pub(super) to_queue: String,
    pub(super) keep: String,
    #[serde(skip)]
    pub(super) body: Option<String>,
    /// How many messages were confirmed, and when.
    pub(super) count: Option<u64>,
    pub(super) as_of: Option<i64>,
    /// Which ones, where others could take their places.
    pub(super) digest: Option<u64>,
    /// A change that is under way; or how many messages one dealt with.
    pub(super) change: Option<u64>,
    pub(super) done: Option<u64>,
}

/// What can be typed on a confirmation's page.
#[derive(Deserialize)]
struct Form {
    to_exchange: Option<String>,
    to_routing_key: Option<String>,
    to_queue: Option<String>,
    body: Option<String>,
}

/// A name as it is, or as a JSON string if it would not survive a form or catch the eye.
pub(super) fn quoted(name: &str) -> String {
    let is_plain = !name.is_empty()
        && !name.starts_with('"')
        && name.trim() == name
        && !name.contains(char::is_control);
    if is_plain { name.to_owned() } else { serde_json::json!(name).to_string() }
}

pub(super) fn unquoted(field: &str) -> Option<String> {
    let field = Some(field.trim()).filter(|field| !field.is_empty())?;
    Some(serde_json::from_str(field).unwrap_or_else(|_| field.to_owned()))
}

/// A time with no offset is in UTC.
pub(super) fn moment(field: &str) -> Result<Option<SystemTime>, Problem> {
    let read = |text: String| {
        // A `+` that was not escaped in the address has become a space.
        let with_offset = text.parse::<Timestamp>().or_else(|_| text.replace(' ', "+").parse());
        let time = with_offset.or_else(|_| TimeZone::UTC.to_timestamp(text.parse()?)).ok()?;
        Some(millis::to_time(time.as_millisecond()))
    };
    let wrong = || {
        bad(
            "Write a time like 2030-01-31T09:00, in UTC, or with an offset like 2030-01-31T18:00+09:00.",
        )
    };
    unquoted(field).map(|text| read(text).ok_or_else(wrong)).transpose()
}

impl Params {
    pub(super) fn parse(query: &str) -> Result<Self, Problem> {
        serde_urlencoded::from_str(query).map_err(|error| {
            bad(text::clean(format_args!("This address is not one of the dashboard's: {error}.")))
        })
    }

    pub(super) fn with_form(self, form: &[u8]) -> Result<Self, Problem> {
        let form: Form =
            serde_urlencoded::from_bytes(form).map_err(|_| bad("The form cannot be read."))?;
        Ok(Self {
            to_exchange: form.to_exchange.unwrap_or(self.to_exchange),
            to_routing_key: form.to_routing_key.unwrap_or(self.to_routing_key),
            to_queue: form.to_queue.unwrap_or(self.to_queue),
            body: form.body,
            ..self
        })
    }

    pub(super) fn of(page: View) -> Self {
        Self { page: Some(page), ..Self::default() }
    }

    pub(super) fn message(sequence: i64) -> Self {
        Self { sequence: sequence.to_string(), ..Self::of(View::Message) }
    }

    pub(super) fn in_state(state: State) -> Self {
        Self { state: state.to_string(), ..Self::of(View::Messages) }
    }

    pub(super) fn named(name: &str) -> Self {
        Self { q: quoted(name), ..Self::of(View::Messages) }
    }

    pub(super) fn doing(self, action: Action) -> Self {
        Self { action: Some(action), ..self }
    }

    /// The same messages, from the first, with nothing to do to them.
    pub(super) fn plain(&self) -> Self {
        let (to_exchange, to_routing_key, to_queue, keep, body) = Default::default();
        let (follows, precedes, action, count, as_of, digest, change, done) = Default::default();
        Self {
            follows,
            precedes,
            action,
            to_exchange,
            to_routing_key,
            to_queue,
            keep,
            body,
            count,
            as_of,
            digest,
            change,
            done,
            ..self.clone()
        }
    }

    pub(super) fn sequence(&self) -> Result<Option<i64>, Problem> {
        let wrong = |_| {
            bad("A message's number is a whole number. To find one by its id, use the search box.")
        };
        unquoted(&self.sequence).map(|number| number.parse().map_err(wrong)).transpose()
    }

    /// `None` for any state, and for [`WAITING`].
    pub(super) fn state(&self) -> Result<Option<State>, Problem> {
        if self.state == WAITING {
            return Ok(None);
        }
        let by_default = (self.page == Some(View::Letters)).then_some(State::Dead);
        Ok(unquoted(&self.state).map(|name| name.parse()).transpose()?.or(by_default))
    }

    pub(super) fn filter(&self) -> Result<Filter, Problem> {
        let mut filter = match self.state == WAITING {
            true => Filter::all().states(State::WAITING.iter().copied()),
            false => self.state()?.into_iter().fold(Filter::all(), Filter::state),
        };
        (filter.name, filter.id) = (unquoted(&self.q), unquoted(&self.id));
        (filter.reference, filter.ordering_key) =
            (unquoted(&self.reference), unquoted(&self.ordering_key));
        (filter.exchange, filter.routing_key) =
            (unquoted(&self.exchange), unquoted(&self.routing_key));
        (filter.queue, filter.as_of) = (unquoted(&self.queue), self.as_of);
        (filter.since, filter.until) = (moment(&self.since)?, moment(&self.until)?);
        filter.reason = unquoted(&self.reason).map(|name| name.parse()).transpose()?;
        let filter =
            self.discarded_at.map(millis::to_time).into_iter().fold(filter, Filter::discarded_at);
        Ok(self.sequence()?.into_iter().fold(filter, Filter::sequence))
    }

    fn fields(&self) -> Vec<(String, String)> {
        let query = serde_urlencoded::to_string(self).unwrap_or_default();
        let fields: Vec<(String, String)> = serde_urlencoded::from_str(&query).unwrap_or_default();
        fields.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }

    pub(super) fn link(&self) -> String {
        format!("?{}", serde_urlencoded::to_string(self.fields()).unwrap_or_default())
    }

    /// Carries all of this through a form.
    pub(super) fn hidden(&self) -> Html {
        html! { @for (name, value) in self.fields() { input type="hidden" name=(name) value=(value); } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_with_its_offset_and_else_in_utc() {
        let read = |text| moment(text).ok().flatten().map(millis::since_epoch);
        for same in [
            "1970-01-02T09:00+09:00",
            "1970-01-02T09:00 09:00",
            "1970-01-02T00:00Z",
            "1970-01-02 00:00",
        ] {
            assert_eq!(read(same), Some(86_400_000), "{same}");
        }
    }

    #[test]
    fn any_name_survives_a_form() {
        for name in ["orders", "", "\"\"", "\"", " padded ", "two\nlines", "42", "null"] {
            assert_eq!(unquoted(&quoted(name)).as_deref(), Some(name));
        }
    }
}
