//! The flags that select messages, and what every change that takes them does.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use lapin_outbox::{Database, Error, Filter, Outbox, Reason, State};
use serde_json::json;

use crate::open::WrongCall;
use crate::output::{Output, SHOWN, count, hint, progress};

#[derive(Args)]
#[command(mut_group("Selection", |group| group.required(true)))]
pub struct Change {
    #[command(flatten)]
    pub selection: Selection,
    /// Only count what matches
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args, Clone)]
pub struct Selection {
    /// Messages with this id
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Messages with this business reference
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    reference: Option<String>,
    /// Messages with this ordering key
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    ordering_key: Option<String>,
    /// The one message with this sequence number, since ids need not be unique
    #[arg(long, value_name = "N")]
    sequence: Option<i64>,
    /// Messages addressed to this exchange, or first published to it
    #[arg(long)]
    exchange: Option<String>,
    /// Messages with exactly this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Messages that this queue's consumer has, that died in the queue, or that are for it alone
    #[arg(long)]
    queue: Option<String>,
    /// Messages in one of these states
    #[arg(long, value_delimiter = ',', value_parser = states())]
    state: Vec<State>,
    /// Messages that died, or last failed, for this reason
    #[arg(long, value_parser = reasons())]
    reason: Option<Reason>,
    /// Messages that died, were sent, or else were stored, at or after this time (RFC 3339), or within this
    /// long (2h)
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,
    /// The same before this time (RFC 3339), or more than this long ago (30d)
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<SystemTime>,
    /// Only discarded letters, which `dead` otherwise leaves out, except for purge and restore
    #[arg(long)]
    discarded: bool,
    /// The letters of the discard that `dead discards` lists with exactly this time
    #[arg(long, value_name = "TIME", value_parser = crate::line::rfc3339)]
    discarded_at: Option<SystemTime>,
    /// Everything that the command applies to
    #[arg(long, conflicts_with_all = [
        "id", "reference", "ordering_key", "sequence", "exchange", "routing_key", "queue", "state", "reason",
        "since", "until", "discarded_at",
    ])]
    all: bool,
}

impl Selection {
    pub fn filter(self) -> Result<Filter, WrongCall> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since > until) {
            return Err(WrongCall::new("--since is later than --until, so nothing can match"));
        }
        let all = if self.discarded { Filter::all().only_discarded() } else { Filter::all() };
        let filter = if self.state.is_empty() { all } else { all.states(self.state) };
        let filter = self.id.into_iter().fold(filter, Filter::id);
        let filter = self.reference.into_iter().fold(filter, Filter::reference);
        let filter = self.ordering_key.into_iter().fold(filter, Filter::ordering_key);
        let filter = self.sequence.into_iter().fold(filter, Filter::sequence);
        let filter = self.exchange.into_iter().fold(filter, Filter::exchange);
        let filter = self.routing_key.into_iter().fold(filter, Filter::routing_key);
        let filter = self.queue.into_iter().fold(filter, Filter::queue);
        let filter = self.reason.into_iter().fold(filter, Filter::reason);
        let filter = self.since.into_iter().fold(filter, Filter::since);
        let filter = self.discarded_at.into_iter().fold(filter, Filter::discarded_at);
        Ok(self.until.into_iter().fold(filter, Filter::until))
    }
}

/// How a change speaks of itself.
pub struct Words {
    pub verb: &'static str,
    pub past: &'static str,
    pub noun: &'static str,
}

impl Words {
    pub fn would(&self, matching: u64, out: Output) -> io::Result<()> {
        out.say(
            format!("would {} {}", self.verb, count(matching, self.noun)),
            json!({"matching": matching}),
        )
    }

    pub fn did(&self, done: u64, out: Output) -> io::Result<()> {
        out.say(format!("{} {}", self.past, count(done, self.noun)), json!({self.past: done}))
    }
}

impl Change {
    /// Does `act`, and shows its progress; or in a dry run, only `count`s.
    pub async fn apply<DB: Database>(
        self,
        outbox: Outbox<DB>,
        words: Words,
        out: Output,
        count: impl AsyncFnOnce(Outbox<DB>, Filter) -> Result<u64, Error>,
        act: impl AsyncFnOnce(Outbox<DB>, Filter) -> Result<u64, Error>,
    ) -> Result<()> {
        let filter = self.selection.clone().filter()?;
        let is_counted = self.dry_run || io::stderr().is_terminal();
        let mut matching =
            if is_counted { count(outbox.clone(), filter.clone()).await? } else { 0 };
        if self.dry_run {
            words.would(matching, out)?;
        } else {
            let bar = progress(Some(matching), "{human_pos} of {human_len}, {eta} left");
            matching =
                act(outbox.clone().with_progress(move |done| bar.set_position(done)), filter)
                    .await?;
            words.did(matching, out)?;
        }
        if matching == 0 {
            self.selection.explain_miss(&outbox).await?;
        }
        Ok(())
    }
}

impl Selection {
    /// Says what was probably meant, when a change has found nothing to do.
    pub async fn explain_miss<DB: Database>(self, outbox: &Outbox<DB>) -> Result<()> {
        if self.discarded_at.is_some() {
            hint("`dead discards` lists the exact times of the latest discards");
        }
        if self.all {
            return Ok(());
        }
        let name = self.id.clone().or(self.reference.clone()).or(self.ordering_key.clone());
        let found = outbox.find(self.filter()?, SHOWN).await?.messages;
        let states = BTreeSet::from_iter(found.iter().map(|found| found.state));
        if !states.is_empty() {
            let names = Vec::from_iter(states.iter().map(|state| state.as_str())).join(" or ");
            let advice = match states.last() {
                Some(State::Discarded) => "`dead` takes discarded letters only with --discarded",
                _ => "`find` says what happens to them next",
            };
            hint(format!("the messages that match are {names}; {advice}"));
        } else if let Some(name) = name
            && !outbox.find(Filter::all().named(&name), 1).await?.messages.is_empty()
        {
            hint(format!(
                "{name:?} is an id, a reference or an ordering key of other messages; `find` lists them"
            ));
        }
        Ok(())
    }
}

fn reasons() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.as_str()))
        .try_map(|name| name.parse::<Reason>())
}

fn states() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str()))
        .try_map(|name| name.parse::<State>())
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = humantime::parse_duration(text).ok();
    (crate::line::rfc3339(text).ok())
        .or_else(|| SystemTime::now().checked_sub(ago?))
        .ok_or("write a time like 2030-01-31T09:00:00Z, or a duration like 2h")
}
