//! Who may use the dashboard.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::future::BoxFuture;
use subtle::ConstantTimeEq;

use crate::error::ConfigError;

/// Gives the response for a request that is refused, and `None` for one that may enter.
type Check = dyn Fn(Parts) -> BoxFuture<'static, Option<Response>> + Send + Sync;

/// Who may use the dashboard, which shows message bodies and can replay, redirect and erase messages.
/// Every request is checked, before the dashboard reads anything.
#[derive(Clone)]
pub struct Access(Option<Arc<Check>>);

impl Access {
    /// Admits whoever gives `password`, with any user name, by HTTP Basic authentication. Browsers
    /// send the password unencrypted, so serve the dashboard over TLS.
    ///
    /// An empty password is refused, since that is what an unset variable often becomes.
    pub fn password(password: impl Into<String>) -> Result<Self, ConfigError> {
        let password = password.into();
        ConfigError::unless(!password.is_empty(), "password", "at least one character")?;
        Ok(Self::check(move |request| {
            let given = basic_password(&request.headers);
            let is_right = given.is_some_and(|given| given.ct_eq(password.as_bytes()).into());
            let challenge =
                [(header::WWW_AUTHENTICATE, r#"Basic realm="lapin-outbox", charset="UTF-8""#)];
            let refusal =
                (StatusCode::UNAUTHORIZED, challenge, "Give any user name, and the password.\n");
            std::future::ready(if is_right { Ok(()) } else { Err(refusal) })
        }))
    }

    /// Admits a request if `check` returns `Ok`, and otherwise answers with the error, such as a
    /// status code or a redirect to your login page. `check` gets the request's headers, and the
    /// extensions that your own layers have added.
    ///
    /// ```
    /// use axum::http::StatusCode;
    /// use lapin_outbox::dashboard::Access;
    ///
    /// #[derive(Clone)]
    /// struct User { is_admin: bool }
    ///
    /// let admins = Access::check(|request| async move {
    ///     match request.extensions.get::<User>() {
    ///         Some(user) if user.is_admin => Ok(()),
    ///         _ => Err(StatusCode::FORBIDDEN),
    ///     }
    /// });
    /// ```
    pub fn check<F, Refusal>(check: impl Fn(Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Refusal>> + Send + 'static,
        Refusal: IntoResponse,
    {
        Self(Some(Arc::new(move |request| {
            let verdict = check(request);
            Box::pin(async { verdict.await.err().map(IntoResponse::into_response) })
        })))
    }

    /// Admits **every** request that reaches the router. Use this only where a layer or a proxy of
    /// your own has already refused everyone else.
    pub fn already_behind_my_own_login() -> Self {
        Self(None)
    }
}

// Not derived: the check may hold a password.
impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

/// The middleware that applies an [`Access`].
pub(super) async fn enforce(
    State(access): State<Access>,
    request: Request,
    next: Next,
) -> Response {
    let (parts, body) = request.into_parts();
    if let Some(check) = &access.0
        && let Some(refusal) = check(parts.clone()).await
    {
        return refusal;
    }
    next.run(Request::from_parts(parts, body)).await
}

/// The password in an `Authorization: Basic` header.
fn basic_password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let login = BASE64_STANDARD.decode(encoded).ok()?;
    let password = login.splitn(2, |byte| *byte == b':').nth(1)?;
    scheme.eq_ignore_ascii_case("basic").then(|| password.to_vec())
}
