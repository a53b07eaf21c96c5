//! `lapin-outbox dead`.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin_outbox::{Database, DeadLetter, DeadLetters, Filter};
use serde_json::{Value, json};

use crate::args::DeadCommand;
use crate::output::{Output, count, name, printable, progress, table, time};
use crate::status;

/// How many letters a table shows.
const SHOWN: usize = 100;

pub async fn run<DB: Database>(
    letters: DeadLetters<DB>,
    command: DeadCommand,
    out: Output,
) -> Result<()> {
    match command {
        DeadCommand::Summary(selection) => summarize(&letters, selection.filter(), out).await,
        DeadCommand::List(selection) if !out.json => list(&letters, selection.filter()).await,
        DeadCommand::List(selection) => {
            let mut out = BufWriter::new(io::stdout());
            let print = |letter: &_| writeln!(out, "{}", printable(&object(letter).to_string()));
            each(&letters, selection.filter(), print).await?;
            Ok(out.flush()?)
        }
        DeadCommand::Show { id } => {
            let filter = Filter::all().with_discarded().id(&id);
            let shown = each(&letters, filter, |letter| show(letter, out)).await?;
            ensure!(shown > 0, "no dead letter has the id {id:?}");
            Ok(())
        }
        DeadCommand::Replay { change, to_exchange: exchange, to_routing_key: key } => {
            let (exchange, key) = (exchange.as_deref(), key.as_deref());
            let replay = async |letters: DeadLetters<DB>, filter| {
                letters.replay_to(filter, exchange, key).await
            };
            let filter = change.selection.filter();
            apply(letters, filter, change.dry_run, ["replay", "replayed"], out, replay).await
        }
        DeadCommand::Discard(change) => {
            let discard = async |letters: DeadLetters<DB>, filter| letters.discard(filter).await;
            let filter = change.selection.filter();
            apply(letters, filter, change.dry_run, ["discard", "discarded"], out, discard).await
        }
        DeadCommand::Purge(change) => {
            let purge = async |letters: DeadLetters<DB>, filter| letters.purge(filter).await;
            let filter = change.selection.filter().with_discarded();
            apply(letters, filter, change.dry_run, ["purge", "purged"], out, purge).await
        }
    }
}

async fn apply<DB: Database>(
    letters: DeadLetters<DB>,
    filter: Filter,
    dry_run: bool,
    [verb, past]: [&str; 2],
    out: Output,
    act: impl AsyncFnOnce(DeadLetters<DB>, Filter) -> Result<u64, lapin_outbox::Error>,
) -> Result<()> {
    let is_counted = dry_run || io::stderr().is_terminal();
    let matching = if is_counted { letters.count(filter.clone()).await? } else { 0 };
    if dry_run {
        let text = format!("would {verb} {}", count(matching, "dead letter"));
        return Ok(out.say(text, json!({"matching": matching}))?);
    }
    let bar = progress(Some(matching), "{human_pos} of {human_len}, {eta} left");
    let done = act(letters.with_progress(move |done| bar.set_position(done)), filter).await?;
    Ok(out.say(format!("{past} {}", count(done, "dead letter")), json!({past: done}))?)
}

async fn summarize<DB: Database>(
    letters: &DeadLetters<DB>,
    filter: Filter,
    out: Output,
) -> Result<()> {
    let groups = letters.summary(filter).await?;
    if out.json {
        groups.iter().try_for_each(|group| out.say("", status::group_object(group)))?;
    } else if groups.is_empty() {
        writeln!(io::stdout(), "no dead letters")?;
    } else {
        status::groups("DEAD", &groups)?;
    }
    Ok(())
}

/// Returns how many letters there were.
async fn each<DB: Database>(
    letters: &DeadLetters<DB>,
    filter: Filter,
    mut print: impl FnMut(&DeadLetter) -> io::Result<()>,
) -> Result<usize> {
    let (mut next, mut total) = (Some(filter), 0);
    while let Some(filter) = next {
        let page = letters.list(filter, usize::MAX).await?;
        page.letters.iter().try_for_each(&mut print)?;
        (next, total) = (page.next, total + page.letters.len());
    }
    Ok(total)
}

async fn list<DB: Database>(letters: &DeadLetters<DB>, filter: Filter) -> Result<()> {
    let page = letters.list(filter, SHOWN).await?;
    if page.letters.is_empty() {
        return Ok(writeln!(io::stdout(), "no dead letters")?);
    }
    let heading = ["ID", "EXCHANGE", "ROUTING KEY", "REASON", "ATTEMPTS", "DIED"].map(String::from);
    let rows = page.letters.iter().map(|letter| {
        let (message, attempts, died) = (&letter.message, letter.attempts, time(letter.died_at));
        let [exchange, key] = [message.exchange(), message.routing_key()].map(name);
        let reason = letter.reason.as_str();
        [message.id(), &exchange, &key, reason, &attempts.to_string(), &died].map(String::from)
    });
    table(std::iter::once(heading).chain(rows))?;
    if let Some(rest) = page.next {
        let more = letters.count(rest).await?;
        writeln!(io::stdout(), "and {more} more; add a filter, or --json for all")?;
    }
    Ok(())
}

fn object(letter: &DeadLetter) -> Value {
    let message = &letter.message;
    json!({
        "id": message.id(),
        "sequence": letter.sequence,
        "exchange": message.exchange(),
        "routing_key": message.routing_key(),
        "published_to": letter.published_to,
        "ordering_key": message.ordering_key(),
        "reference": message.reference(),
        "reason": letter.reason,
        "detail": letter.detail,
        "attempts": letter.attempts,
        "enqueued_at": time(letter.enqueued_at),
        "first_failed_at": letter.history.first().map(|failure| time(failure.at)),
        "died_at": time(letter.died_at),
        "discarded_at": letter.discarded_at.map(time),
    })
}

/// JSON in any case, and indented for people.
fn show(letter: &DeadLetter, out: Output) -> io::Result<()> {
    let (mut whole, message) = (object(letter), &letter.message);
    let history = letter.history.iter().map(|failure| {
        let mut entry = json!(failure);
        entry["at"] = time(failure.at).into();
        entry
    });
    whole["history"] = history.collect();
    let mut properties = message.properties_json();
    whole["headers"] = properties.remove("headers").unwrap_or(json!({}));
    whole["properties"] = properties.into();
    if let Some(bytes) = &letter.unreadable_properties {
        whole["properties"] = json!({ "unreadable_base64": BASE64_STANDARD.encode(bytes) });
    }
    match str::from_utf8(message.body()) {
        Ok(text) => whole["body"] = text.into(),
        Err(_) => whole["body_base64"] = BASE64_STANDARD.encode(message.body()).into(),
    }
    let json = if out.json { whole.to_string() } else { format!("{whole:#}") };
    let escaped = json.lines().map(|line| printable(line) + "\n");
    io::stdout().write_all(escaped.collect::<String>().as_bytes())
}
