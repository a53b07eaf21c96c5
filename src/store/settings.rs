//! Reads and changes the settings that all processes share.

use std::collections::BTreeMap;

use super::backend::{Access, Param};
use super::row::Row;
use super::session::{Session, Sql};
use super::{Database, Store};
use crate::error::Error;
use crate::model::settings::{Pause, Setting, Settings};
use crate::util::millis;

/// The column that [`Row::settings`] reads.
pub(super) const COLUMN: &str =
    "(SELECT CAST(json_object_agg(name, value) AS TEXT) FROM outbox_settings)";

/// The name and the value of a pause's row.
fn row_of(pause: &Pause) -> (String, &str) {
    match pause {
        Pause::All => ("pause all".to_owned(), ""),
        Pause::Exchange(name) => (format!("pause exchange {name}"), name),
        Pause::Queue(name) => (format!("pause queue {name}"), name),
    }
}

impl<DB: Database> Row<DB> {
    fn by_name(&self) -> Result<BTreeMap<String, String>, Error> {
        let all = serde_json::from_slice(self.bytes(0)?.unwrap_or(b"{}"));
        Ok(all.map_err(|error| sqlx::Error::Decode(error.into()))?)
    }

    /// How often [`Session::recall_claims`] has been called.
    pub(super) fn recalls(&self) -> Result<u64, Error> {
        Ok(self.by_name()?.get("recalls").and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    pub(super) fn settings(&self) -> Result<Settings, Error> {
        let all = self.by_name()?;
        let period = |name| all.get(name)?.parse().ok().map(millis::to_duration);
        let pause = |(name, value): (&String, &String)| {
            let kinds = [Pause::All, Pause::Exchange(value.clone()), Pause::Queue(value.clone())];
            kinds.into_iter().find(|pause| row_of(pause).0 == *name)
        };
        Ok(Settings {
            virtual_host: all.get("vhost").cloned(),
            confirm_hook: all.contains_key("confirm-hook"),
            keep_sent: period("keep-sent"),
            keep_discarded: period("keep-discarded"),
            paused: all.iter().filter_map(pause).collect(),
        })
    }
}

impl<DB: Database> Session<'_, '_, DB> {
    /// Has every worker, at its next heartbeat, give back the rows that it holds and has not started on.
    pub(super) async fn recall_claims(&mut self) -> Result<(), Error> {
        let sql = "INSERT INTO outbox_settings AS stored (name, value) VALUES ('recalls', '1')
                   ON CONFLICT (name) DO UPDATE SET value = CAST(CAST(stored.value AS BIGINT) + 1 AS TEXT)";
        self.execute(sql, &[]).await.map(drop)
    }

    pub(super) async fn settings(&mut self) -> Result<Settings, Error> {
        self.fetch_one(Sql::Fresh(&format!("SELECT {COLUMN}")), &[]).await?.settings()
    }
}

impl<DB: Database> Store<DB> {
    pub(crate) async fn settings(&self) -> Result<Settings, Error> {
        self.run(Access::Read, |mut session| Box::pin(async move { session.settings().await }))
            .await
    }

    pub(crate) async fn set(&self, setting: &Setting) -> Result<(), Error> {
        let as_text = |period| millis::of(period).to_string();
        let (name, value) = match setting {
            Setting::VirtualHost(name) => ("vhost", Some(name.clone())),
            Setting::ConfirmHook(on) => ("confirm-hook", on.then(|| "on".to_owned())),
            Setting::KeepSent(period) => ("keep-sent", period.map(as_text)),
            Setting::KeepDiscarded(period) => ("keep-discarded", period.map(as_text)),
        };
        self.write_setting(name, value.as_deref()).await.map(drop)
    }

    /// Says whether that changed anything.
    pub(crate) async fn set_paused(&self, pause: &Pause, is_paused: bool) -> Result<bool, Error> {
        let (name, value) = row_of(pause);
        self.write_setting(&name, is_paused.then_some(value)).await
    }

    /// Says whether anything was paused.
    pub(crate) async fn resume_all(&self) -> Result<bool, Error> {
        let sql = Sql::Fresh("DELETE FROM outbox_settings WHERE name LIKE 'pause %'");
        Ok(self.execute(Access::Write, sql, &[]).await? > 0)
    }

    async fn write_setting(&self, name: &str, value: Option<&str>) -> Result<bool, Error> {
        let upsert = "INSERT INTO outbox_settings AS stored (name, value) VALUES ($1, $2)
                      ON CONFLICT (name) DO UPDATE SET value = excluded.value WHERE stored.value <> excluded.value";
        let (sql, params) = match value {
            Some(value) => (upsert, &[Param::Text(name), Param::Text(value)][..]),
            None => ("DELETE FROM outbox_settings WHERE name = $1", &[Param::Text(name)][..]),
        };
        Ok(self.execute(Access::Write, Sql::Fresh(sql), params).await? > 0)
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
