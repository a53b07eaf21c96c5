//! `lapin-outbox dead`.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin_outbox::{Database, DeadLetter, DeadLetters, Filter, Outbox};
use serde_json::{Value, json};

use crate::args::DeadCommand;
use crate::output::{Output, SHOWN, hint, history, name, printable, table, time};
use crate::selection::Words;
use crate::{input, status};

/// The library's default limit on bodies.
const LARGEST_BODY_MIB: u64 = 16;

pub async fn run<DB: Database>(
    outbox: Outbox<DB>,
    command: DeadCommand,
    out: Output,
) -> Result<()> {
    let letters = outbox.dead_letters();
    let words = |verb, past| Words { verb, past, noun: "dead letter" };
    let count = async |outbox: Outbox<DB>, filter| outbox.dead_letters().count(filter).await;
    match command {
        DeadCommand::Summary(selection) => summarize(&letters, selection.filter()?, out).await,
        DeadCommand::List(selection) if !out.json => list(&letters, selection.filter()?).await,
        DeadCommand::List(selection) => {
            let mut out = BufWriter::new(io::stdout());
            let print = |letter: &_| writeln!(out, "{}", printable(&object(letter).to_string()));
            each(&letters, selection.filter()?, print).await?;
            Ok(out.flush()?)
        }
        DeadCommand::Show { id, body: true } => print_body(&letters, &id).await,
        DeadCommand::Show { id, body: false } => {
            let filter = Filter::all().with_discarded().id(&id);
            let shown = each(&letters, filter, |letter| show(letter, out)).await?;
            ensure!(shown > 0, "no dead letter has the id {id:?}");
            Ok(())
        }
        DeadCommand::Replay { change, to, body_file } => {
            let (exchange, key) = (to.to_exchange.as_deref(), to.to_routing_key.as_deref());
            let words = words("replay", "replayed");
            let Some(file) = body_file else {
                let replay = async |outbox: Outbox<DB>, filter| {
                    outbox.dead_letters().replay_to(filter, exchange, key).await
                };
                return change.apply(outbox, words, out, count, replay).await;
            };
            let (body, filter) =
                (input::read_bytes(&file, LARGEST_BODY_MIB)?, change.selection.clone().filter()?);
            if letters.count(filter.clone()).await? == 0 {
                change.selection.explain_miss(&outbox).await?;
            }
            if change.dry_run {
                letters.check_correction(filter, &body).await?;
                return Ok(words.would(1, out)?);
            }
            letters.replay_with_body(filter, &body, exchange, key).await?;
            Ok(words.did(1, out)?)
        }
        DeadCommand::Discard(change) => {
            let discard = async |outbox: Outbox<DB>, filter| {
                let discard = outbox.dead_letters().undoable_discard(filter).await?;
                if discard.count > 0 {
                    hint(format!("`dead restore --discarded-at {}` undoes this", time(discard.at)));
                }
                Ok(discard.count)
            };
            change.apply(outbox, words("discard", "discarded"), out, count, discard).await
        }
        DeadCommand::Discards => list_discards(&letters, out).await,
        DeadCommand::Restore(change) => {
            let count = async |outbox, filter: Filter| count(outbox, filter.only_discarded()).await;
            let restore =
                async |outbox: Outbox<DB>, filter| outbox.dead_letters().restore(filter).await;
            change.apply(outbox, words("restore", "restored"), out, count, restore).await
        }
        DeadCommand::Purge(change) => {
            let count = async |outbox, filter: Filter| count(outbox, filter.with_discarded()).await;
            let purge =
                async |outbox: Outbox<DB>, filter| outbox.dead_letters().purge(filter).await;
            change.apply(outbox, words("purge", "purged"), out, count, purge).await
        }
    }
}

/// The very bytes, unless a terminal would obey them.
async fn print_body<DB: Database>(letters: &DeadLetters<DB>, id: &str) -> Result<()> {
    let filter = Filter::all().with_discarded().id(id);
    let page = letters.list(filter.clone(), 1).await?;
    let ([letter], None) = (&page.letters[..], page.next) else {
        bail!("--body is for one letter, but {} have the id {id:?}", letters.count(filter).await?);
    };
    let (body, mut stdout) = (letter.message.body(), io::stdout());
    if stdout.is_terminal() {
        return Ok(String::from_utf8_lossy(body)
            .lines()
            .try_for_each(|line| writeln!(stdout, "{}", printable(line)))?);
    }
    Ok(stdout.write_all(body).and_then(|()| stdout.flush())?)
}

async fn list_discards<DB: Database>(letters: &DeadLetters<DB>, out: Output) -> Result<()> {
    let discards = letters.discards().await?;
    if out.json {
        let objects =
            discards.iter().map(|one| json!({"discarded_at": time(one.at), "count": one.count}));
        objects.into_iter().try_for_each(|object| out.say("", object))?;
    } else if discards.is_empty() {
        writeln!(io::stdout(), "no discarded letters")?;
    } else {
        let rows = discards.iter().map(|one| [time(one.at), one.count.to_string()]);
        table(std::iter::once(["DISCARDED AT", "LETTERS"].map(String::from)).chain(rows))?;
    }
    Ok(())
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
    whole["history"] = history(&letter.history);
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
