//! Reads and changes the settings that all processes share.

use super::backend::{Access, Param};
use super::row::Row;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::error::Error;
use crate::model::settings::{Setting, Settings};
use crate::util::millis;

/// The three columns that [`Row::settings`] reads.
pub(super) const COLUMNS: &str = "
    (SELECT value FROM outbox_settings WHERE name = 'vhost'),
    (SELECT value FROM outbox_settings WHERE name = 'confirm-hook'),
    (SELECT value FROM outbox_settings WHERE name = 'keep-sent')";

impl<DB: Database> Row<DB> {
    pub(super) fn settings(&self) -> Result<Settings, Error> {
        let keep_sent = self.maybe_text(2)?.and_then(|period| period.parse().ok());
        Ok(Settings {
            virtual_host: self.maybe_text(0)?,
            confirm_hook: self.bytes(1)?.is_some(),
            keep_sent: keep_sent.map(millis::to_duration),
        })
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    pub(super) async fn settings(&mut self) -> Result<Settings, Error> {
        self.fetch_one(Sql::Fresh(&format!("SELECT {COLUMNS}")), &[]).await?.settings()
    }
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn settings(&self) -> Result<Settings, Error> {
        self.run(Access::Read, |mut session| Box::pin(async move { session.settings().await }))
            .await
    }

    pub(crate) async fn set(&self, setting: &Setting) -> Result<(), Error> {
        let (name, value) = match setting {
            Setting::VirtualHost(name) => ("vhost", Some(name.clone())),
            Setting::ConfirmHook(on) => ("confirm-hook", on.then(|| "on".to_owned())),
            Setting::KeepSent(period) => {
                ("keep-sent", period.map(|period| millis::of(period).to_string()))
            }
        };
        let upsert = "INSERT INTO outbox_settings (name, value) VALUES ($1, $2)
                      ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        let (sql, params) = match &value {
            Some(value) => (upsert, &[Param::Text(name), Param::Text(value)][..]),
            None => ("DELETE FROM outbox_settings WHERE name = $1", &[Param::Text(name)][..]),
        };
        self.execute(Access::Write, Sql::Fresh(sql), params).await.map(drop)
    }

    /// Records `ours` as the outbox's virtual host unless one is recorded, and returns the settings.
    pub(crate) async fn offer_virtual_host(&self, ours: &str) -> Result<Settings, Error> {
        let settings = self.settings().await?;
        if settings.virtual_host.is_some() {
            return Ok(settings);
        }
        let sql = "INSERT INTO outbox_settings (name, value) VALUES ('vhost', $1) ON CONFLICT (name) DO NOTHING";
        self.execute(Access::Write, Sql::Fresh(sql), &[Param::Text(ours)]).await?;
        self.settings().await
    }
}
