//! `lapin-outbox status`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use lapin_outbox::{Database, FailureGroup, Outbox, ParkedKey, Stats, Stuck, Worker};
use serde_json::{Value, json};

use crate::output::{Output, name, printable, table, time};

pub async fn run<DB: Database>(outbox: &Outbox<DB>, out: Output) -> Result<()> {
    let (stats, stuck) = tokio::try_join!(outbox.stats(), outbox.stuck())?;
    let (relays, consumers) = (outbox.relays().await?, outbox.consumers().await?);
    let paused = outbox.settings().await?.paused;
    if out.json {
        let mut whole = object(&stats, &stuck);
        whole["relays"] = relays.iter().map(worker_object).collect();
        whole["consumers"] = consumers.iter().map(worker_object).collect();
        whole["paused"] = json!(paused);
        return Ok(out.say("", whole)?);
    }
    let seconds = |age: Duration| humantime::format_duration(Duration::from_secs(age.as_secs()));
    let rows = [
        ("pending", stats.pending.to_string()),
        ("  retrying", stats.retrying.to_string()),
        ("  scheduled", stats.scheduled.to_string()),
        ("  parked", stats.parked.to_string()),
        ("  held back or paused", stats.held.to_string()),
        ("  awaiting the hook", stats.awaiting_hook.to_string()),
        ("oldest pending", stats.oldest_pending.map_or("-".into(), |age| seconds(age).to_string())),
        ("received", stats.received.to_string()),
        ("dead", stats.dead.to_string()),
        ("parked keys", stats.parked_keys.to_string()),
    ];
    table(rows.map(|(name, value)| [name.to_owned(), value]))?;
    writeln!(io::stdout())?;
    if relays.is_empty() {
        writeln!(io::stdout(), "no relay is running")?;
    }
    for what in paused {
        writeln!(io::stdout(), "{}", printable(&format!("{what} is paused")))?;
    }
    workers(&[relays, consumers].concat())?;
    if stats.awaiting_hook > 0 {
        let advice = "they have arrived, and wait for a relay with the confirm hook; if no service has one \
                      any more, run `lapin-outbox set confirm-hook off`";
        writeln!(io::stdout(), "\nawaiting the hook: {advice}")?;
    }
    if !stuck.retrying.is_empty() {
        writeln!(io::stdout())?;
        groups("RETRYING", &stuck.retrying)?;
    }
    if !stuck.parked.is_empty() {
        writeln!(io::stdout())?;
        let heading = ["PARKED", "ORDERING KEY", "BEHIND", "REASON", "DETAIL"].map(String::from);
        let shown = stuck.parked.len() as u64;
        let rows = stuck.parked.into_iter().map(
            |ParkedKey { waiting, key, id, reason, detail, .. }| {
                [waiting.to_string(), key, id, reason.to_string(), detail]
            },
        );
        table([heading].into_iter().chain(rows))?;
        if stats.parked_keys > shown {
            writeln!(
                io::stdout(),
                "{shown} of {} parked keys; `find --state parked` lists all that waits",
                stats.parked_keys
            )?;
        }
    }
    Ok(())
}

fn workers(workers: &[Worker]) -> io::Result<()> {
    if workers.is_empty() {
        return Ok(());
    }
    let heading = ["RUNNING", "HOST", "PROCESS", "VERSION", "BROKER", "LAST SEEN", "LAST ERROR"]
        .map(String::from);
    let rows = workers.iter().map(|worker| {
        [
            worker
                .queue
                .as_ref()
                .map_or("relay".to_owned(), |queue| format!("consumer of {queue}")),
            worker.host.clone(),
            worker.process_id.to_string(),
            worker.version.clone(),
            worker.broker.to_string(),
            time(worker.seen_at),
            worker
                .last_error
                .as_ref()
                .map_or("-".to_owned(), |error| format!("{} {}", time(error.at), error.text)),
        ]
    });
    table([heading].into_iter().chain(rows))
}

fn worker_object(worker: &Worker) -> Value {
    json!({
        "queue": worker.queue,
        "host": worker.host,
        "process_id": worker.process_id,
        "version": worker.version,
        "broker": worker.broker.to_string(),
        "last_error": worker.last_error.as_ref().map(|error| &error.text),
        "last_error_at": worker.last_error.as_ref().map(|error| time(error.at)),
        "in_flight": worker.in_flight,
        "confirmed": worker.totals.confirmed,
        "handled": worker.totals.handled,
        "retried": worker.totals.retried,
        "dead_lettered": worker.totals.dead_lettered,
        "started_at": time(worker.started_at),
        "seen_at": time(worker.seen_at),
    })
}

fn object(stats: &Stats, stuck: &Stuck) -> Value {
    let parked = stuck.parked.iter().map(|ParkedKey { key, waiting, id, sequence, reason, detail, .. }| {
        json!({"ordering_key": key, "waiting": waiting, "id": id, "sequence": sequence, "reason": reason, "detail": detail})
    });
    json!({
        "pending": stats.pending,
        "retrying": stats.retrying,
        "scheduled": stats.scheduled,
        "parked": stats.parked,
        "held": stats.held,
        "awaiting_hook": stats.awaiting_hook,
        "received": stats.received,
        "oldest_received_seconds": stats.oldest_received.map(|age| age.as_secs_f64()),
        "parked_keys": stats.parked_keys,
        "dead": stats.dead,
        "oldest_pending_seconds": stats.oldest_pending.map(|age| age.as_secs_f64()),
        "why_retrying": stuck.retrying.iter().map(group_object).collect::<Value>(),
        "why_parked": parked.collect::<Value>(),
    })
}

pub fn group_object(group: &FailureGroup) -> Value {
    let FailureGroup {
        count,
        exchange,
        routing_key,
        reason,
        detail,
        first_failed_at,
        failed_at,
        ..
    } = group;
    json!({"count": count, "exchange": exchange, "routing_key": routing_key, "reason": reason,
           "detail": detail, "first_failed_at": time(*first_failed_at), "failed_at": time(*failed_at)})
}

pub fn groups(title: &str, groups: &[FailureGroup]) -> io::Result<()> {
    let heading =
        [title, "REASON", "EXCHANGE", "ROUTING KEY", "FIRST FAILED", "LAST FAILED", "DETAIL"]
            .map(String::from);
    let rows = groups.iter().map(|group| {
        [
            group.count.to_string(),
            group.reason.to_string(),
            name(&group.exchange),
            group.routing_key.as_deref().map_or("(many)".into(), name),
            time(group.first_failed_at),
            time(group.failed_at),
            group.detail.clone(),
        ]
    });
    table([heading].into_iter().chain(rows))
}
