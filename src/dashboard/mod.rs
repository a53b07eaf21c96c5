//! Web pages on which an operator sees what is stuck, and replays or discards dead letters.
//!
//! ```
//! # use lapin_outbox::{ConfigError, Database, Outbox};
//! use lapin_outbox::dashboard::{self, Access};
//!
//! fn admin<DB: Database>(outbox: Outbox<DB>, password: &str) -> Result<axum::Router, ConfigError> {
//!     let pages = dashboard::router(outbox, Access::password(password)?);
//!     Ok(axum::Router::new().nest("/admin/outbox", pages))
//! }
//! ```

mod access;
mod action;
mod body;
mod census;
mod chart;
mod layout;
mod letter;
mod letters;
mod overview;
mod params;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::get;

use crate::error::Error;
use crate::outbox::Outbox;
use crate::store::Database;
use census::Counter;
use layout::Page;
use params::{Params, View};

pub use access::Access;

/// The dashboard for `outbox`, for axum 0.8. It can be nested under any path, runs no JavaScript
/// and loads nothing from elsewhere.
///
/// Changes are POSTs, and it refuses those that come from another site.
///
/// The pages show message bodies, so there is no dashboard without an [`Access`] that says who may
/// enter:
///
/// ```compile_fail,E0061
/// fn open_to_all<DB: lapin_outbox::Database>(outbox: lapin_outbox::Outbox<DB>) -> axum::Router {
///     lapin_outbox::dashboard::router(outbox)
/// }
/// ```
pub fn router<DB: Database, S>(outbox: Outbox<DB>, access: Access) -> Router<S> {
    let dashboard = Arc::new(Dashboard { counter: Counter::default(), outbox });
    if tokio::runtime::Handle::try_current().is_ok() {
        dashboard.counter.start_if_due(&dashboard.outbox);
    }
    Router::new()
        .route("/", get(show).post(change))
        .layer(map_response(harden))
        .route_layer(from_fn_with_state(access, access::enforce))
        .with_state(dashboard)
}

struct Dashboard<DB: Database> {
    outbox: Outbox<DB>,
    counter: Counter,
}

/// Why a request gets an error page.
struct Problem(StatusCode, String);

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidDestination(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, crate::util::text::clean(error))
    }
}

async fn show<DB: Database>(
    State(dashboard): State<Arc<Dashboard<DB>>>,
    Query(params): Query<Params>,
) -> Response {
    let outbox = &dashboard.outbox;
    let page = match params.page {
        None => overview::page(outbox, &dashboard.counter).await,
        Some(View::Letters) => letters::page(outbox, &params).await,
        Some(View::Letter) => letter::page(outbox, &params).await,
        Some(View::Confirm) => action::confirm(outbox, &params).await,
        Some(View::Body) => match letter::download(outbox, &params).await {
            Ok(download) => return download,
            Err(problem) => Err(problem),
        },
    };
    page.unwrap_or_else(Page::from).respond(outbox.name())
}

async fn change<DB: Database>(
    State(dashboard): State<Arc<Dashboard<DB>>>,
    Query(params): Query<Params>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let page = if is_same_origin(&uri, &headers) {
        action::carry_out(&dashboard, params).await
    } else {
        Err(Problem(StatusCode::FORBIDDEN, "This request came from another site.".into()))
    };
    page.unwrap_or_else(Page::from).respond(dashboard.outbox.name())
}

/// Browsers send the first of these headers over HTTPS and to loopback, and the second with any
/// POST. A request with none of them is not from a web page.
fn is_same_origin(uri: &Uri, headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site == "same-origin";
    }
    let Some(from) = headers.get(header::ORIGIN).or(headers.get(header::REFERER)) else {
        return true;
    };
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()?.parse().ok());
    let from = Uri::try_from(from.as_bytes()).ok().filter(|from| from.scheme().is_some());
    from.is_some_and(|from| from.authority() == host.as_ref().or(uri.authority()))
}

async fn harden(mut response: Response) -> Response {
    let policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; \
                  frame-ancestors 'none'; base-uri 'none'";
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, header::HeaderValue::from_static(value));
    }
    response
}
