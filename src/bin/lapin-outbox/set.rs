//! `lapin-outbox set`.

use anyhow::Result;
use lapin_outbox::{Database, Error, Outbox, Setting};
use serde_json::json;

use crate::open::WrongCall;
use crate::output::{Output, table};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Name {
    /// How long confirmed messages are kept
    KeepSent,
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
        (Name::KeepSent, "off") => Setting::KeepSent(None),
        (Name::KeepSent, _) => {
            let period = humantime::parse_duration(&value);
            Setting::KeepSent(Some(
                period.map_err(|_| {
                    WrongCall::new("`keep-sent` must be off, or a duration like 7d")
                })?,
            ))
        }
    })
}

/// Makes the change, if one is given, and prints all settings.
pub async fn run<DB: Database>(
    outbox: &Outbox<DB>,
    change: Option<(Name, String)>,
    out: Output,
) -> Result<()> {
    if let Some((name, value)) = change {
        match outbox.set(parse(name, value)?).await {
            Err(Error::Config(why)) => return Err(WrongCall::new(why).into()),
            outcome => outcome?,
        }
    }
    let settings = outbox.settings().await?;
    let keep_sent = settings
        .keep_sent
        .map_or("off".into(), |period| humantime::format_duration(period).to_string());
    let confirm_hook = if settings.confirm_hook { "on" } else { "off" };
    if out.json {
        let object = json!({"keep-sent": keep_sent, "vhost": settings.virtual_host, "confirm-hook": confirm_hook});
        return Ok(out.say("", object)?);
    }
    let vhost = settings.virtual_host.as_deref().unwrap_or("(none yet)");
    let rows = [["keep-sent", &keep_sent], ["vhost", vhost], ["confirm-hook", confirm_hook]];
    Ok(table(rows.map(|row| row.map(String::from)))?)
}
