//! `lapin-outbox find`.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use lapin_outbox::{Database, Filter, Found, Outbox};
use serde_json::{Value, json};

use crate::output::{Output, SHOWN, history, name, printable, table, time};

pub async fn run<DB: Database>(outbox: &Outbox<DB>, filter: Filter, out: Output) -> Result<()> {
    if !out.json {
        return list(outbox, filter).await;
    }
    let (mut lines, mut next) = (BufWriter::new(io::stdout()), Some(filter));
    while let Some(filter) = next {
        let page = outbox.find(filter, usize::MAX).await?;
        for found in &page.messages {
            writeln!(lines, "{}", printable(&object(found).to_string()))?;
        }
        next = page.next;
    }
    Ok(lines.flush()?)
}

async fn list<DB: Database>(outbox: &Outbox<DB>, filter: Filter) -> Result<()> {
    let page = outbox.find(filter, SHOWN).await?;
    if page.messages.is_empty() {
        let hint = match outbox.settings().await?.keep_sent {
            None => "; one that the broker has confirmed is not kept, unless you `set keep-sent`",
            Some(_) => "",
        };
        return Ok(writeln!(io::stdout(), "no message matches{hint}")?);
    }
    let heading = ["ID", "STATE", "WHERE", "WHY", "NEXT"].map(String::from);
    let row = |found: &Found| {
        let destination =
            found.destination.iter().flat_map(|to| [name(&to.exchange), name(&to.routing_key)]);
        let place: Vec<_> =
            destination.chain(found.queue.iter().map(|queue| format!("in {queue}"))).collect();
        let next =
            found.next_at.map_or(found.next.clone(), |at| format!("{}: {}", time(at), found.next));
        [found.id.clone(), found.state.to_string(), place.join(" "), found.why.clone(), next]
    };
    table(std::iter::once(heading).chain(page.messages.iter().map(row)))?;
    if page.next.is_some() {
        writeln!(io::stdout(), "and more; add a filter, or --json for all")?;
    }
    Ok(())
}

fn object(found: &Found) -> Value {
    json!({
        "id": found.id,
        "sequence": found.sequence,
        "state": found.state,
        "why": found.why,
        "waits_behind": found.waits_behind,
        "next": found.next,
        "next_at": found.next_at.map(time),
        "exchange": found.destination.as_ref().map(|to| &to.exchange),
        "routing_key": found.destination.as_ref().map(|to| &to.routing_key),
        "queue": found.queue,
        "ordering_key": found.ordering_key,
        "reference": found.reference,
        "handled": found.is_handled,
        "attempts": found.attempts,
        "history": history(&found.history),
        "stored_at": found.stored_at.map(time),
        "expires_at": found.expires_at.map(time),
        "sent_at": found.sent_at.map(time),
        "died_at": found.died_at.map(time),
        "discarded_at": found.discarded_at.map(time),
    })
}
