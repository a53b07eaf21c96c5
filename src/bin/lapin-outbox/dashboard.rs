//! `lapin-outbox dashboard`: the library's pages, behind a check of the host name or a password.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use lapin_outbox::dashboard::{self, Access};
use lapin_outbox::{Database, Filter, Outbox};
use tokio::net::TcpListener;

use crate::open::WrongCall;
use crate::output::Output;

pub async fn run<DB: Database>(
    outbox: Outbox<DB>,
    address: SocketAddr,
    password: Option<String>,
    out: Output,
) -> Result<()> {
    let access = access(address, password)?;
    // A missing schema is reported now, rather than on every page.
    outbox.dead_letters().list(Filter::all(), 1).await?;
    let interrupted = crate::signal::interrupted()?;
    let listener = crate::open::listen(address).await?;
    tokio::select! {
        () = interrupted => Ok(()),
        served = serve(outbox, listener, access, out) => served,
    }
}

/// Ends only if it fails.
pub async fn serve<DB: Database>(
    outbox: Outbox<DB>,
    listener: TcpListener,
    access: Access,
    out: Output,
) -> Result<()> {
    let url = format!("http://{}/", listener.local_addr()?);
    let _ = out.say(format!("the dashboard is at {url}"), serde_json::json!({"url": url}));
    Ok(axum::serve(listener, dashboard::router(outbox, access)).await?)
}

/// The password if there is one, and otherwise loopback alone.
pub fn access(address: SocketAddr, password: Option<String>) -> Result<Access> {
    if let Some(password) = password.filter(|password| !password.is_empty()) {
        return Ok(Access::password(password)?);
    }
    if !address.ip().is_loopback() {
        let why =
            format!("{address} is not loopback, so it needs a password; set DASHBOARD_PASSWORD");
        return Err(WrongCall::new(why).into());
    }
    Ok(Access::check(|request| async move {
        match is_for_loopback(&request.headers) {
            Some(true) => Ok(()),
            _ => {
                Err((StatusCode::FORBIDDEN, "With no password, this answers only as localhost.\n"))
            }
        }
    }))
}

/// Another site can make its own name lead to loopback, and would then count as this one. Any port
/// will do, for the sake of tunnels.
fn is_for_loopback(headers: &HeaderMap) -> Option<bool> {
    let authority = Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok()?;
    let host = authority.host().trim_matches(['[', ']']);
    Some(host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().ok()?.is_loopback())
}
