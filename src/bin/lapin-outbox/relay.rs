//! `lapin-outbox relay`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::future::OptionFuture;
use lapin_outbox::{Broker, Database, Outbox, ReliablePublisher};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::args::RelayArgs;
use crate::config::Config;
use crate::exporter::Exporter;
use crate::output::{Output, following, progress};
use crate::sidecar::Sidecar;
use crate::signal::interrupted;

/// Fits the 10 s that Docker gives a container to stop.
const SHUTDOWN: Duration = Duration::from_secs(8);

pub async fn run<DB: Database>(
    outbox: Outbox<DB>,
    broker: Broker,
    args: RelayArgs,
    config: &Config,
    out: Output,
) -> Result<ExitCode> {
    let interrupted = interrupted()?;
    let sidecar = Sidecar::new(&outbox, &broker, &args, config)?;
    // The recorder comes first, or what is counted at the start would be lost.
    let exporter = OptionFuture::from(sidecar.metrics.map(Exporter::bind)).await.transpose()?;
    let dashboard = match sidecar.dashboard {
        Some((address, access)) => Some((crate::open::listen(address).await?, access)),
        None => None,
    };
    let publisher = sidecar.publisher.start().await?;
    exporter.into_iter().for_each(|exporter| exporter.serve(publisher.clone()));
    let stopping = watch::Sender::new(false);
    let mut helpers = JoinSet::new();
    for archiver in sidecar.archivers {
        let stopped = stopped(&stopping);
        helpers.spawn(async move { Ok(archiver.run_until(stopped).await?) });
    }
    if let Some((listener, access)) = dashboard {
        let (stopped, served) =
            (stopped(&stopping), crate::dashboard::serve(outbox, listener, access, out));
        helpers.spawn(async move {
            tokio::select! {
                () = stopped => Ok(()),
                failed = served => failed,
            }
        });
    }

    let settled = || {
        let health = publisher.health();
        health.confirmed + health.dead_lettered
    };
    let emptied = async {
        following(progress(None, "{human_pos} settled"), settled, until_empty(&publisher)).await
    };
    let ending = tokio::select! {
        () = interrupted => Ok(None),
        why = wrong_virtual_host(&publisher) => Err(anyhow!(why)),
        Some(failed) = helpers.join_next() => failed?.map(|()| None),
        parked = emptied, if args.until_empty => Ok(Some(parked)),
    };
    stopping.send_replace(true);
    let (report, _) = tokio::join!(publisher.shutdown(SHUTDOWN), helpers.join_all());
    let (parked, report) = (ending?, report?);
    let health = publisher.health();
    let (confirmed, dead) = (health.confirmed, health.dead_lettered);
    let pending = report.pending.map_or_default(|pending| format!(", {pending} pending"));
    let code = match parked {
        Some(parked) if parked + dead > 0 => 3,
        None if args.until_empty => 1,
        _ => 0,
    };
    // A closed pipe must not hide the status.
    let json = serde_json::json!({"confirmed": confirmed, "dead_lettered": dead, "pending": report.pending});
    let _ = out.say(format!("{confirmed} confirmed, {dead} dead-lettered{pending}"), json);
    Ok(ExitCode::from(code))
}

fn stopped(stopping: &watch::Sender<bool>) -> impl Future<Output = ()> + use<> {
    let mut stopping = stopping.subscribe();
    async move { drop(stopping.wait_for(|stops| *stops).await) }
}

/// Ends if the outbox turns out to serve another virtual host, which no waiting would mend.
async fn wrong_virtual_host<DB: Database>(publisher: &ReliablePublisher<DB>) -> String {
    loop {
        if let Some(why) = publisher.health().wrong_virtual_host {
            return why;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Returns how many messages are parked.
async fn until_empty<DB: Database>(publisher: &ReliablePublisher<DB>) -> u64 {
    loop {
        let began = Instant::now();
        // Counting takes time, so it waits until the relay has nothing in hand. The relay itself
        // reports, and outlasts, a database that does not answer.
        if publisher.health().in_flight == 0
            && let Ok(stats) = publisher.outbox().stats().await
            && let Ok(settings) = publisher.outbox().settings().await
            && stats.pending
                <= stats.scheduled
                    + stats.parked
                    + stats.awaiting_hook * u64::from(settings.confirm_hook)
        {
            return stats.parked;
        }
        tokio::time::sleep(Duration::from_millis(20).max(began.elapsed() * 4)).await;
    }
}
