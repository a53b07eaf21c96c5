//! Finds and erases the messages that consumers have handled, of which only an entry in the inbox is left.

use super::backend::{Access, Param};
use super::matching::Matching;
use super::row::Row;
use super::session::Sql;
use super::{Database, Store};
use crate::error::Error;
use crate::model::filter::Filter;
use crate::model::found::Found;
use crate::model::outlook::Outlook;
use crate::model::state::State;
use crate::tuning::PAGE;
use crate::util::millis;

impl Matching<'_> {
    /// `FROM … WHERE …`, for the ids `i` in the inbox that match. `None` if none can: the inbox knows a
    /// message's id, its reference, its consumer and when it came, and nothing else.
    pub(super) fn inbox_rows(&self) -> Option<String> {
        let filter = self.filter;
        let asks_for_more = [&filter.ordering_key, &filter.exchange, &filter.routing_key]
            .iter()
            .any(|text| text.is_some())
            || filter.reason.is_some()
            || filter.only_outgoing
            || filter.after.checked_add(1) == Some(filter.through)
                && filter.handled_after.is_none();
        if asks_for_more || !self.is_possible || !filter.takes(State::Received) {
            return None;
        }
        // Consumers of schema 1 are known only from the inbox, where each name takes one descent.
        let by_id = |parameter| {
            format!(
                "SELECT consumer, id FROM outbox_inbox WHERE id = {parameter} AND consumer = ANY(ARRAY(
                     WITH RECURSIVE names (name) AS (
                         SELECT (SELECT consumer FROM outbox_inbox ORDER BY consumer LIMIT 1)
                         UNION ALL
                         SELECT (SELECT consumer FROM outbox_inbox WHERE consumer > names.name ORDER BY consumer LIMIT 1)
                         FROM names WHERE name IS NOT NULL)
                     SELECT name FROM names))"
            )
        };
        let by_reference = |parameter| {
            format!("SELECT consumer, id FROM outbox_inbox WHERE reference = {parameter}")
        };
        let named = match filter {
            Filter { id: Some(_), .. } => by_id("$1"),
            Filter { reference: Some(_), .. } => by_reference("$2"),
            Filter { name: Some(_), .. } => format!("{} UNION {}", by_id("$4"), by_reference("$4")),
            _ => return None,
        };
        let moment =
            |sign, at: Option<i64>| at.map(|at| format!("coalesce(i.received_at, 0) {sign} {at}"));
        let conditions = [
            filter.reference.as_ref().map(|_| "i.reference = $2".to_owned()),
            filter.name.as_ref().map(|_| "(i.id = $4 OR i.reference = $4)".to_owned()),
            filter.queue.as_ref().map(|_| {
                "i.consumer IN (SELECT name FROM outbox_consumers WHERE queue = $7)".to_owned()
            }),
            moment(">=", filter.since.map(millis::since_epoch)),
            moment("<", filter.until.map(millis::since_epoch)),
            moment("<", filter.as_of),
        ];
        let conditions: String =
            conditions.iter().flatten().map(|sql| format!(" AND {sql}")).collect();
        // An id is in the inbox from when its message is stored, so it may not be handled yet.
        let its_own =
            "id = i.id AND (lane IN (SELECT id FROM outbox_consumers WHERE name = i.consumer)";
        Some(format!(
            "FROM ({named}) AS named CROSS JOIN outbox_inbox AS i
             WHERE i.ctid = (SELECT ctid FROM outbox_inbox WHERE consumer = named.consumer AND id = named.id)
               AND (i.is_erased IS NULL {conditions}
               AND (SELECT 1 FROM outbox_messages WHERE {its_own}) IS TRUE LIMIT 1) IS NULL
               AND (SELECT 1 FROM outbox_dead_letters WHERE {its_own} AND reason <> 'duplicate_id') IS TRUE LIMIT 1) IS NULL
               ) IS TRUE"
        ))
    }
}

impl<DB: Database> Store<DB> {
    /// The first messages that consumers have handled, each with its consumer's name.
    pub(super) async fn handled(
        &self,
        filter: &Filter,
        limit: usize,
    ) -> Result<Vec<(String, Found)>, Error> {
        let matching = Matching::new(filter);
        let Some(rows) = matching.inbox_rows() else { return Ok(Vec::new()) };
        let sql = format!(
            "SELECT i.consumer, i.id, i.reference, i.received_at, i.expires_at,
                 (SELECT CASE WHEN count(*) = 1 THEN min(queue) END FROM outbox_consumers WHERE name = i.consumer)
             {rows} AND (named.consumer, named.id) > ($8, $9) ORDER BY named.consumer, named.id LIMIT {limit}"
        );
        let (consumer, id) = filter.handled_after.clone().unwrap_or_default();
        let params = [&matching.params[..], &[Param::Text(&consumer), Param::Text(&id)]].concat();
        let handled = |row: &Row<DB>| {
            let mut found = Found {
                is_handled: true,
                reference: row.maybe_text(2)?,
                stored_at: row.maybe_time(3)?,
                queue: row.maybe_text(5)?,
                ..Found::new(row.text(1)?, State::Received)
            };
            Outlook { due_at: Some(millis::to_time(row.int(4)?)), ..Outlook::default() }
                .explain(&mut found);
            Ok((row.text(0)?, found))
        };
        self.read(Access::Page, &sql, &params).await?.iter().map(handled).collect()
    }

    /// Hides one batch of the handled messages that match, and returns how many that was.
    pub(crate) async fn erase_handled(&self, filter: &Filter) -> Result<u64, Error> {
        let matching = Matching::new(filter);
        let Some(rows) = matching.inbox_rows() else { return Ok(0) };
        let sql = format!(
            "UPDATE outbox_inbox SET is_erased = 1, reference = NULL
             WHERE ctid = ANY(ARRAY(SELECT i.ctid {rows} LIMIT {PAGE}))"
        );
        self.execute(Access::Write, Sql::Fresh(&sql), &matching.params).await
    }
}
