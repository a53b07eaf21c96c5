//! What a URL asks for. Every page is a query on one path, so links work under any prefix.

use std::time::SystemTime;

use axum::http::StatusCode;
use jiff::tz::TimeZone;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};

use super::Problem;
use crate::model::letter::Filter;
use crate::model::stats::FailureGroup;
use crate::util::millis;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum View {
    Letters,
    Letter,
    Body,
    Confirm,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Replay,
    Discard,
}

/// An empty text is a field that was left blank. Names are written as [`quoted`] writes them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Params {
    pub(super) page: Option<View>,
    pub(super) letter: Option<i64>,
    pub(super) id: String,
    pub(super) exchange: String,
    pub(super) routing_key: String,
    pub(super) reason: String,
    pub(super) since: String,
    pub(super) until: String,
    pub(super) discarded: Option<bool>,
    /// The sequence numbers that are left for later pages.
    pub(super) after: Option<i64>,
    pub(super) through: Option<i64>,
    pub(super) action: Option<Action>,
    pub(super) to_exchange: String,
    pub(super) to_routing_key: String,
    /// How many letters were confirmed, and when.
    pub(super) count: Option<u64>,
    pub(super) before: Option<i64>,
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

pub(super) fn bad(why: impl ToString) -> Problem {
    Problem(StatusCode::BAD_REQUEST, why.to_string())
}

fn time(field: &str) -> Result<Option<SystemTime>, Problem> {
    let read = |text: String| {
        let time = TimeZone::UTC.to_timestamp(text.parse().ok()?).ok()?;
        Some(millis::to_time(time.as_millisecond()))
    };
    let wrong = || bad("Write a time like 2030-01-31T09:00, in UTC.");
    unquoted(field).map(|text| read(text).ok_or_else(wrong)).transpose()
}

impl Params {
    pub(super) fn of(page: View) -> Self {
        Self { page: Some(page), ..Self::default() }
    }

    pub(super) fn letter(page: View, sequence: i64) -> Self {
        Self { letter: Some(sequence), ..Self::of(page) }
    }

    pub(super) fn group(group: &FailureGroup) -> Self {
        Self {
            reason: group.reason.to_string(),
            exchange: quoted(&group.exchange),
            routing_key: group.routing_key.as_deref().map(quoted).unwrap_or_default(),
            ..Self::of(View::Letters)
        }
    }

    /// The same letters, from the first, on another page.
    pub(super) fn on(&self, page: View) -> Self {
        Self { page: Some(page), after: None, through: None, ..self.clone() }
    }

    pub(super) fn filter(&self) -> Result<Filter, Problem> {
        let all = if self.discarded == Some(true) {
            Filter::all().only_discarded()
        } else {
            Filter::all()
        };
        let filter = Filter {
            id: unquoted(&self.id),
            exchange: unquoted(&self.exchange),
            routing_key: unquoted(&self.routing_key),
            reason: unquoted(&self.reason).map(|name| name.parse()).transpose().map_err(bad)?,
            since: time(&self.since)?,
            until: time(&self.until)?,
            as_of: self.before,
            after: self.after.unwrap_or(all.after),
            through: self.through.unwrap_or(all.through),
            ..all
        };
        Ok(self.letter.into_iter().fold(filter, Filter::sequence))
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
    pub(super) fn hidden(&self) -> Markup {
        html! { @for (name, value) in self.fields() { input type="hidden" name=(name) value=(value); } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_survives_a_form() {
        for name in ["orders", "", "\"\"", "\"", " padded ", "two\nlines", "42", "null"] {
            assert_eq!(unquoted(&quoted(name)).as_deref(), Some(name));
        }
    }
}
