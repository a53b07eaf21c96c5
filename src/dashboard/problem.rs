//! Why a request gets an error page.

use axum::http::StatusCode;
use maud::html;

use super::layout::Page;
use crate::error::{ConfigError, Error};
use crate::util::text;

pub(super) enum Problem {
    /// The request is at fault.
    Refused(StatusCode, String),
    Failed(Error),
    /// No connection can be made.
    Unreachable(Error),
}

pub(super) fn bad(why: impl ToString) -> Problem {
    Problem::Refused(StatusCode::BAD_REQUEST, why.to_string())
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidMessage { cause, .. } => {
                bad(text::clean(format_args!("Not replayed: {cause}.")))
            }
            Error::InvalidDestination(_) | Error::NotOneLetter { .. } | Error::Config(_) => {
                bad(text::clean(error))
            }
            Error::FileMoved { .. } => Self::Unreachable(error),
            _ => Self::Failed(error),
        }
    }
}

impl From<ConfigError> for Problem {
    fn from(error: ConfigError) -> Self {
        bad(error)
    }
}

impl Problem {
    pub(super) fn text(&self) -> String {
        match self {
            Self::Refused(_, why) => why.clone(),
            Self::Failed(error) | Self::Unreachable(error) => text::clean(error),
        }
    }
}

impl From<Problem> for Page {
    fn from(problem: Problem) -> Self {
        let (status, title) = match problem {
            Problem::Refused(StatusCode::NOT_FOUND, _) => (StatusCode::NOT_FOUND, "Not here"),
            Problem::Refused(status, _) => (status, "That cannot be done"),
            Problem::Failed(_) => (StatusCode::SERVICE_UNAVAILABLE, "The database gave an error"),
            Problem::Unreachable(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "Cannot reach the database")
            }
        };
        let page = Self::new(title, html! {}).with_alert(status, &problem.text());
        page.refreshing_if(matches!(problem, Problem::Unreachable(_)))
    }
}
