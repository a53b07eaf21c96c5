//! Web pages on which an operator follows any message, sees what is running and what is stuck, and
//! steers the outbox.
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
mod changes;
mod chart;
mod confirm;
mod controls;
mod layout;
mod list;
mod message;
mod overview;
mod params;
mod problem;
mod reach;
mod slow_pages;
mod workers;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

use crate::outbox::Outbox;
use crate::store::Database;
use census::Counter;
use changes::Changes;
use layout::Page;
use params::{Params, View};
use problem::Problem;
use reach::Reach;
use slow_pages::SlowPages;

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
    let (counter, changes, reach, slow_pages) = Default::default();
    let dashboard = Arc::new(Dashboard { outbox, counter, changes, reach, slow_pages });
    if tokio::runtime::Handle::try_current().is_ok() {
        dashboard.count_if_due();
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
    changes: Changes,
    reach: Reach,
    slow_pages: SlowPages,
}

async fn show<DB: Database>(
    State(dashboard): State<Arc<Dashboard<DB>>>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let query = uri.query().unwrap_or_default();
    let params = match Params::parse(query) {
        Ok(params) => params,
        Err(problem) => return dashboard.refuse(problem),
    };
    // Only a browser comes back by itself, and not for a download.
    let accepted = headers.get(header::ACCEPT).and_then(|accepted| accepted.to_str().ok());
    let comes_back = accepted.is_some_and(|accepted| accepted.contains("text/html"))
        && params.page != Some(View::Body);
    let response = dashboard.clone().respond(params);
    if !comes_back {
        return response.await;
    }
    let ready = dashboard.slow_pages.if_ready_in_time(query, response).await;
    ready.unwrap_or_else(|| {
        SlowPages::interim().respond(dashboard.outbox.name(), &Params::default())
    })
}

async fn change<DB: Database>(
    State(dashboard): State<Arc<Dashboard<DB>>>,
    uri: Uri,
    headers: HeaderMap,
    form: Bytes,
) -> Response {
    if !is_same_origin(&uri, &headers) {
        return dashboard.refuse(Problem::Refused(
            StatusCode::FORBIDDEN,
            "This request came from another site.".into(),
        ));
    }
    let params = match Params::parse(uri.query().unwrap_or_default())
        .and_then(|params| params.with_form(&form))
    {
        Ok(params) => params,
        Err(problem) => return dashboard.refuse(problem),
    };
    match dashboard.begin_change(&params).await {
        // So that a reload does not repeat the change.
        Ok(result) => Redirect::to(&result.link()).into_response(),
        // The form again, so that nothing typed there is lost.
        Err(Problem::Refused(status, why)) => match confirm::page(&dashboard.outbox, &params).await
        {
            Ok(page) => page.with_alert(status, &why).respond(dashboard.outbox.name(), &params),
            Err(_) => dashboard.refuse(Problem::Refused(status, why)),
        },
        Err(problem) => dashboard.refuse(problem),
    }
}

impl<DB: Database> Dashboard<DB> {
    async fn respond(self: Arc<Self>, params: Params) -> Response {
        let response = self.reaching_database(|| self.clone().render(params.clone())).await;
        response.unwrap_or_else(|problem| self.refuse(problem))
    }

    async fn render(self: Arc<Self>, params: Params) -> Result<Response, Problem> {
        let outbox = &self.outbox;
        let page = match params.page {
            Some(View::Change) => self.changes.page(&params)?,
            _ if params.action.is_some() => confirm::page(outbox, &params).await?,
            None => overview::page(&self, &params).await?,
            Some(View::Messages | View::Letters) => list::page(outbox, &params).await?,
            Some(View::Message) => message::page(outbox, &params).await?,
            Some(View::Controls) => controls::page(outbox).await?,
            Some(View::Body) => return message::download(outbox, &params).await,
        };
        Ok(page.respond(outbox.name(), &params))
    }

    fn refuse(&self, problem: Problem) -> Response {
        if matches!(problem, Problem::Unreachable(_)) {
            // What comes back may be another database.
            self.counter.forget();
        }
        Page::from(problem).respond(self.outbox.name(), &Params::default())
    }
}

/// Browsers send the first of these headers over HTTPS and to loopback, and the second with any
/// POST. A request with none of them is not from a web page. A proxy may put the host that the browser
/// asked for in `X-Forwarded-Host`, which no other site's page can set.
fn is_same_origin(uri: &Uri, headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get("sec-fetch-site") {
        return site == "same-origin";
    }
    let Some(from) = headers.get(header::ORIGIN).or(headers.get(header::REFERER)) else {
        return true;
    };
    let host = headers.get("x-forwarded-host").or(headers.get(header::HOST));
    let host = host.and_then(|host| host.to_str().ok()?.split(',').next()?.parse().ok());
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
