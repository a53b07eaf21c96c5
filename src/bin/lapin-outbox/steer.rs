//! `lapin-outbox retry`, `redirect`, `resend`, `erase`, `pause` and `resume`.

use anyhow::Result;
use lapin_outbox::{Database, Filter, Outbox, Pause, State};
use serde_json::json;

use crate::args::{NewDestination, PauseArgs};
use crate::output::{Output, count, hint};
use crate::selection::{Change, Words};

pub async fn retry<DB: Database>(outbox: Outbox<DB>, change: Change, out: Output) -> Result<()> {
    let words = Words { verb: "retry", past: "retried", noun: "message" };
    let count = async |outbox: Outbox<DB>, filter: Filter| {
        outbox.count(filter.state(State::Retrying)).await
    };
    change.apply(outbox, words, out, count, async |outbox, filter| outbox.retry(filter).await).await
}

pub async fn redirect<DB: Database>(
    outbox: Outbox<DB>,
    change: Change,
    to: NewDestination,
    out: Output,
) -> Result<()> {
    let words = Words { verb: "redirect", past: "redirected", noun: "message" };
    let count = async |outbox: Outbox<DB>, filter: Filter| outbox.count(filter.unsent()).await;
    let redirect = async |outbox: Outbox<DB>, filter| {
        outbox.redirect(filter, to.to_exchange.as_deref(), to.to_routing_key.as_deref()).await
    };
    change.apply(outbox, words, out, count, redirect).await
}

pub async fn resend<DB: Database>(
    outbox: Outbox<DB>,
    change: Change,
    queue: Option<String>,
    out: Output,
) -> Result<()> {
    if outbox.settings().await?.keep_sent.is_none() {
        hint("`keep-sent` is off, so no sent message is kept; `set keep-sent 7d` keeps later ones");
    }
    let words = Words { verb: "resend", past: "resent", noun: "message" };
    let count =
        async |outbox: Outbox<DB>, filter: Filter| outbox.count(filter.state(State::Sent)).await;
    let resend = async |outbox: Outbox<DB>, filter| match &queue {
        Some(queue) => outbox.resend_to_queue(filter, queue).await,
        None => outbox.resend(filter).await,
    };
    change.apply(outbox, words, out, count, resend).await
}

pub async fn erase<DB: Database>(outbox: Outbox<DB>, change: Change, out: Output) -> Result<()> {
    let words = Words { verb: "erase", past: "erased", noun: "message" };
    let count = async |outbox: Outbox<DB>, filter| outbox.count(filter).await;
    change.apply(outbox, words, out, count, async |outbox, filter| outbox.erase(filter).await).await
}

pub async fn pause<DB: Database>(
    outbox: &Outbox<DB>,
    args: PauseArgs,
    pauses: bool,
    out: Output,
) -> Result<()> {
    let what =
        args.exchange.map(Pause::Exchange).or(args.queue.map(Pause::Queue)).unwrap_or(Pause::All);
    let (verb, past) = if pauses { ("pause", "paused") } else { ("resume", "resumed") };
    if args.dry_run {
        let waiting = outbox.count(what.waiting()).await?;
        let text = format!("would {verb} {what}, with {} waiting", count(waiting, "message"));
        return Ok(out.say(text, json!({"matching": waiting}))?);
    }
    let changed = if pauses {
        outbox.pause(what.clone()).await?
    } else {
        outbox.resume(what.clone()).await?
    };
    let text = match (changed, pauses) {
        (true, _) => format!("{past} {what}"),
        (false, true) => format!("{what} was paused already"),
        (false, false) if what == Pause::All => "nothing was paused".to_owned(),
        (false, false) => format!("{what} had no pause of its own"),
    };
    // A mistyped name can be paused like any other.
    match &what {
        _ if !pauses => outbox
            .settings()
            .await?
            .paused
            .iter()
            .for_each(|left| hint(format!("{left} is still paused"))),
        Pause::Queue(queue)
            if !outbox.consumers().await?.iter().any(|one| one.queue.as_ref() == Some(queue)) =>
        {
            hint("no consumer of that queue is running, so check its name");
        }
        Pause::Exchange(exchange)
            if outbox.find(Filter::all().exchange(exchange), 1).await?.messages.is_empty() =>
        {
            hint("no stored message is for that exchange, so check its name");
        }
        _ => {}
    }
    Ok(out.say(text, json!({past: what, "changed": changed}))?)
}
