//! `lapin-outbox set`.

use std::time::Duration;

use anyhow::Result;
use lapin_outbox::{Database, Error, Outbox, Setting};
use serde_json::json;

use crate::open::WrongCall;
use crate::output::{Output, count, hint, table};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Name {
    /// How long confirmed messages are kept
    KeepSent,
    /// How long discarded letters are kept; off keeps them until they are purged
    KeepDiscarded,
    /// The virtual host that the outbox serves
    Vhost,
    /// Whether confirmed messages wait for a relay that has a confirm hook
    ConfirmHook,
}

fn parse(name: Name, value: String) -> Result<Setting, WrongCall> {
    Ok(match (name, &*value) {
        (Name::Vhost, _) => Setting::VirtualHost(value),
        (Name::ConfirmHook, "on" | "off") => Setting::ConfirmHook(value == "on"),
        (Name::ConfirmHook, _) => return Err(WrongCall::new("`confirm-hook` must be on or off")),
        (Name::KeepSent, _) => Setting::KeepSent(period("keep-sent", &value)?),
        (Name::KeepDiscarded, _) => Setting::KeepDiscarded(period("keep-discarded", &value)?),
    })
}

fn period(setting: &str, value: &str) -> Result<Option<Duration>, WrongCall> {
    let wrong = |_| WrongCall::new(format!("`{setting}` must be off, or a duration like 7d"));
    (value != "off").then(|| humantime::parse_duration(value).map_err(wrong)).transpose()
}

/// Makes the change, if one is given, and prints all settings.
pub async fn run<DB: Database>(
    outbox: &Outbox<DB>,
    change: Option<(Name, String)>,
    dry_run: bool,
    out: Output,
) -> Result<()> {
    if let Some((name, value)) = change {
        let setting = parse(name, value)?;
        let too_old = match outbox.would_delete(&setting).await {
            Err(Error::Config(why)) => return Err(WrongCall::new(why).into()),
            outcome => outcome?,
        };
        if dry_run {
            return Ok(out.say(
                format!("would delete {}", count(too_old, "message")),
                json!({"matching": too_old}),
            )?);
        }
        outbox.set(setting).await?;
        if too_old > 0 {
            hint(format!(
                "{} will be deleted, as soon as a relay or a consumer prunes",
                count(too_old, "message")
            ));
        }
    }
    let settings = outbox.settings().await?;
    let [keep_sent, keep_discarded] = [settings.keep_sent, settings.keep_discarded].map(|period| {
        period.map_or("off".into(), |period| humantime::format_duration(period).to_string())
    });
    let confirm_hook = if settings.confirm_hook { "on" } else { "off" };
    if out.json {
        let object = json!({
            "keep-sent": keep_sent, "keep-discarded": keep_discarded,
            "vhost": settings.virtual_host, "confirm-hook": confirm_hook,
        });
        return Ok(out.say("", object)?);
    }
    let vhost = settings.virtual_host.as_deref().unwrap_or("(none yet)");
    let rows = [
        ["keep-sent", &keep_sent],
        ["keep-discarded", &keep_discarded],
        ["vhost", vhost],
        ["confirm-hook", confirm_hook],
    ];
    Ok(table(rows.map(|row| row.map(String::from)))?)
}
