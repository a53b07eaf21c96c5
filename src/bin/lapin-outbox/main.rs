//! The `lapin-outbox` command: a thin layer over the library.

mod archive;
mod args;
mod config;
mod dashboard;
mod dead;
mod enqueue;
mod exporter;
mod find;
mod input;
mod line;
mod open;
mod output;
mod relay;
mod selection;
mod set;
mod sidecar;
mod signal;
mod status;
mod steer;
mod topology;

use std::io::{IsTerminal, Write, stderr, stdout};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser};
use lapin_outbox::{Archiver, Cancellation, Database, Filter, Outbox};
use serde_json::json;
use tracing_subscriber::EnvFilter;

use args::{Cli, Command, RelayArgs};
use config::Config;
use open::{AnyOutbox, WrongCall};
use output::{Output, printable};

/// lapin logs every return and every failed connection, at no bounded rate.
const DEFAULT_LOGS: &str = "warn,lapin=off,sqlx=error,lapin_outbox=info";

// A relay is one task, so more threads make it no faster. It would move between them, and the allocator
// would keep a window's worth of memory for each.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| DEFAULT_LOGS.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
    logs.with_ansi(stderr().is_terminal()).init();

    dispatch(cli).await.unwrap_or_else(|error| {
        let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        if kind == Some(std::io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let _ = writeln!(stderr(), "error: {}", printable(&with_causes(&error)));
        ExitCode::from(if error.is::<WrongCall>() { 2 } else { 1 })
    })
}

/// Some errors quote their own causes, which are not said twice.
fn with_causes(error: &anyhow::Error) -> String {
    let add = |said: String, cause: String| {
        if said.ends_with(&cause) { said } else { format!("{said}: {cause}") }
    };
    error.chain().map(ToString::to_string).reduce(add).unwrap_or_default()
}

async fn dispatch(mut cli: Cli) -> Result<ExitCode> {
    let config = match &cli.command {
        Command::Relay(RelayArgs { config: Some(file), .. }) => {
            Config::load(file, &mut cli.target)?
        }
        _ => Config::default(),
    };
    let out = Output { json: cli.json };
    match &cli.command {
        Command::Topology(command) => topology::run(command, &cli.target, out).await,
        Command::Completions { shell } => {
            // It would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "lapin-outbox", &mut script);
            Ok(stdout().write_all(&script).map(|()| ExitCode::SUCCESS)?)
        }
        _ => match open::outbox(&cli, config.archive.len()).await? {
            AnyOutbox::Postgres(outbox) => run(outbox, cli, &config, out).await,
            AnyOutbox::Sqlite(outbox) => run(outbox, cli, &config, out).await,
        },
    }
}

async fn run<DB: Database>(
    outbox: Outbox<DB>,
    cli: Cli,
    config: &Config,
    out: Output,
) -> Result<ExitCode> {
    let outbox = cli
        .target
        .name
        .as_deref()
        .into_iter()
        .try_fold(outbox, Outbox::with_name)
        .map_err(WrongCall::new)?;
    match cli.command {
        Command::Migrate { print: true, from } => {
            write!(stdout(), "{}", outbox.migration_sql_from(from))?
        }
        Command::Migrate { print: false, .. } => {
            outbox.migrate().await?;
            let name = outbox.name();
            out.say(format!("the schema of {name} is up to date"), json!({"migrated": name}))?;
        }
        Command::Enqueue { file, max_body_size } => {
            enqueue::run(outbox, &file, max_body_size, out).await?
        }
        Command::Relay(args) => {
            return relay::run(outbox, open::broker(&cli.target)?, args, config, out).await;
        }
        Command::Set { setting, value, dry_run } => {
            set::run(&outbox, setting.zip(value), dry_run, out).await?
        }
        Command::Status => status::run(&outbox, out).await?,
        Command::Find { name, selection, newest_first } => {
            let filter = name.into_iter().fold(selection.filter()?, Filter::named);
            find::run(&outbox, if newest_first { filter.newest_first() } else { filter }, out)
                .await?
        }
        Command::Retry(change) => steer::retry(outbox, change, out).await?,
        Command::Pause(what) => steer::pause(&outbox, what, true, out).await?,
        Command::Resume(what) => steer::pause(&outbox, what, false, out).await?,
        Command::Redirect { change, to } => steer::redirect(outbox, change, to, out).await?,
        Command::Resend { change, to_queue } => {
            steer::resend(outbox, change, to_queue, out).await?
        }
        Command::Erase(change) => steer::erase(outbox, change, out).await?,
        Command::Dead(command) => dead::run(outbox, command, out).await?,
        Command::Cancel { id, reference } => cancel(&outbox, id, reference, out).await?,
        Command::Archive { queue, until_empty, prefetch } => {
            let archiver = Archiver::new(outbox, open::broker(&cli.target)?, queue);
            archive::run(archiver.with_prefetch(prefetch), until_empty, out).await?;
        }
        Command::Dashboard { listen, password } => {
            dashboard::run(outbox, listen, password, out).await?
        }
        Command::Topology(_) | Command::Completions { .. } => {
            unreachable!("these need no database")
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn cancel<DB: Database>(
    outbox: &Outbox<DB>,
    id: Option<String>,
    reference: Option<String>,
    out: Output,
) -> Result<()> {
    let mut tx = outbox.begin().await?;
    let (found, name) = match (reference, id.unwrap_or_default()) {
        (Some(reference), _) => (outbox.cancel_by_reference(&mut tx, &reference).await?, reference),
        (None, id) => (outbox.cancel(&mut tx, &id).await?, id),
    };
    tx.commit().await.map_err(lapin_outbox::Error::from)?;
    let said = match found {
        Cancellation::Cancelled => "cancelled; it was never sent",
        Cancellation::NotFound => bail!("no message {name:?} is left; it may have been delivered"),
        _ => "cancelled, but it may have been sent already",
    };
    Ok(out.say(
        said,
        json!({"cancelled": name, "may_have_been_sent": found != Cancellation::Cancelled}),
    )?)
}
