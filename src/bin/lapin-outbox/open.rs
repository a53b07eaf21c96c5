//! Opens what the arguments name, without ever repeating a URL.

mod database_url;

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lapin_outbox::sqlx::postgres::PgPoolOptions;
use lapin_outbox::sqlx::sqlite::SqliteConnectOptions;
use lapin_outbox::sqlx::{ConnectOptions, Connection, Postgres, Sqlite, SqlitePool};
use lapin_outbox::{Broker, Error, Outbox};
use tokio::net::TcpListener;

use crate::args::{Cli, Command, Target};
use database_url::bad_url;

const SCHEMES: &str = "it must start with postgres:// or sqlite:";

/// A mistake in the arguments, which exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongCall(String);

impl WrongCall {
    pub fn new(why: impl Display) -> Self {
        Self(why.to_string())
    }
}

pub enum AnyOutbox {
    Postgres(Outbox<Postgres>),
    Sqlite(Outbox<Sqlite>),
}

/// `archivers` is how many will run beside a relay.
pub async fn outbox(cli: &Cli, archivers: usize) -> Result<AnyOutbox> {
    let url = cli.target.database_url.as_deref();
    let url = url.ok_or(WrongCall::new("give --database-url, or set DATABASE_URL"))?;
    match url.split_once(':') {
        Some(("postgres" | "postgresql", _)) => postgres(url, &cli.command, archivers).await,
        Some(("sqlite", _)) => sqlite(url, &cli.command).await,
        _ => Err(bad_url(SCHEMES).into()),
    }
}

pub fn check_database_url(url: &str) -> Result<(), WrongCall> {
    match url.split_once(':') {
        Some(("postgres" | "postgresql", _)) => database_url::postgres(url).map(drop),
        Some(("sqlite", _)) => database_url::sqlite(url).map(drop),
        _ => Err(bad_url(SCHEMES)),
    }
}

async fn postgres(url: &str, command: &Command, archivers: usize) -> Result<AnyOutbox> {
    let options = database_url::postgres(url)?;
    if !matches!(command, Command::Migrate { print: true, .. }) {
        // A pool would retry for half a minute, and then hide the cause.
        let connect = tokio::time::timeout(std::time::Duration::from_secs(30), options.connect());
        let place = format!("cannot connect to {}:{}", options.get_host(), options.get_port());
        let connection =
            connect.await.context(place.clone())?.map_err(Error::from).context(place)?;
        connection.close().await.map_err(Error::from)?;
    }
    // A relay's job, its heartbeat, its housekeeping, and a count or a page. They open when needed.
    let pool =
        PgPoolOptions::new().max_connections(4 + archivers as u32).test_before_acquire(false);
    Ok(AnyOutbox::Postgres(Outbox::new(pool.connect_lazy_with(options))))
}

async fn sqlite(url: &str, command: &Command) -> Result<AnyOutbox> {
    if matches!(command, Command::Migrate { print: true, .. }) {
        // The URL only chooses the dialect, and this pool is never used.
        let pool = SqlitePool::connect_lazy_with(SqliteConnectOptions::new());
        return Ok(AnyOutbox::Sqlite(Outbox::new(pool)));
    }
    let file = database_url::sqlite(url)?.get_filename().to_owned();
    let may_create = matches!(command, Command::Migrate { .. });
    ensure!(
        may_create || file.exists(),
        "{file:?} does not exist; `lapin-outbox migrate` creates it"
    );
    let outbox = Outbox::open_sqlite(&file).await;
    Ok(AnyOutbox::Sqlite(outbox.with_context(|| format!("cannot open {file:?}"))?))
}

pub fn broker(target: &Target) -> Result<Broker> {
    let urls =
        target.amqp_url.as_deref().ok_or(WrongCall::new("give --amqp-url, or set AMQP_URL"))?;
    let mut broker = Broker::urls(urls.split_whitespace()).map_err(WrongCall::new)?;
    if let Some(ca) = &target.amqp_ca {
        broker = with_ca(broker, ca)?;
    }
    match (&target.amqp_cert, target.amqp_key.as_deref()) {
        (Some(certificate), key) => with_certificate(broker, certificate, key),
        (None, Some(_)) => Err(WrongCall::new("--amqp-key needs --amqp-cert").into()),
        (None, None) => Ok(broker),
    }
}

pub fn read(file: &Path) -> Result<Vec<u8>> {
    std::fs::read(file).with_context(|| format!("cannot read {file:?}"))
}

pub fn with_ca(broker: Broker, ca: &Path) -> Result<Broker> {
    Ok(broker.with_ca(read(ca)?).map_err(WrongCall::new)?)
}

/// With no `key`, that is in the certificate's file.
pub fn with_certificate(broker: Broker, certificate: &Path, key: Option<&Path>) -> Result<Broker> {
    let key = read(key.unwrap_or(certificate))?;
    Ok(broker.with_client_certificate(read(certificate)?, key).map_err(WrongCall::new)?)
}

pub async fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
