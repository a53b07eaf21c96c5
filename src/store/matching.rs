//! A [`Filter`] as SQL, for each of the three tables that hold messages.
//!
//! A name (an id, a reference or an ordering key) is always looked up in its index, whatever the
//! statistics say. The other conditions are then checked row by row: `(…) IS TRUE` hides them from the
//! planner.

use std::time::SystemTime;

use super::backend::Param;
use crate::model::filter::Filter;
use crate::model::state::State;
use crate::util::millis;

/// The tables that share one sequence of row numbers, in the order in which a message passes them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Table {
    Messages,
    Dead,
    Sent,
}

impl Table {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Messages => "outbox_messages",
            Self::Dead => "outbox_dead_letters",
            Self::Sent => "outbox_sent",
        }
    }

    fn states(self) -> &'static [State] {
        match self {
            Self::Messages => State::WAITING,
            Self::Dead => &[State::Dead, State::Discarded],
            Self::Sent => &[State::Sent],
        }
    }

    /// The column that `since` and `until` are about.
    fn time(self) -> &'static str {
        match self {
            Self::Messages => "enqueued_at",
            Self::Dead => "died_at",
            Self::Sent => "sent_at",
        }
    }

    /// The conditions of the indexes that together list its ordering keys.
    fn key_indexes(self) -> &'static [&'static str] {
        match self {
            Self::Messages => &[
                "lane = {lane} AND ordering_key IS NOT NULL AND place = {in_line}",
                "lane = {lane} AND ordering_key IS NOT NULL AND place > 0",
            ],
            Self::Dead => &[
                "lane = {lane} AND {parks}",
                "ordering_key IS NOT NULL AND (discarded_at IS NOT NULL OR reason = 'expired')",
            ],
            Self::Sent => &["ordering_key IS NOT NULL"],
        }
    }
}

const LANES: &str =
    "SELECT id AS number FROM outbox_consumers UNION ALL SELECT 0 UNION ALL SELECT -1";

/// The dead letter that parks the ordering key of the waiting row `t`.
pub(super) const PARKING_LETTER: &str = "
    (SELECT seq FROM outbox_dead_letters
     WHERE lane = t.lane AND {parks} AND ordering_key BETWEEN t.ordering_key AND t.ordering_key
     ORDER BY ordering_key, seq LIMIT 1)";

/// The name of the [`State`] of the waiting row `t`.
pub(super) fn waiting_state() -> String {
    format!(
        "(CASE WHEN ordering_key IS NOT NULL AND {PARKING_LETTER} IS NOT NULL THEN 'parked'
               WHEN lane >= 0 AND EXISTS (SELECT 1 FROM outbox_settings WHERE name = 'pause all')
                 OR lane = 0 AND exchange IN (SELECT value FROM outbox_settings WHERE name LIKE 'pause exchange %')
                 OR lane > 0 AND lane IN (SELECT id FROM outbox_consumers WHERE queue IN (
                     SELECT value FROM outbox_settings WHERE name LIKE 'pause queue %')) THEN 'paused'
               WHEN first_due_at IS NOT NULL THEN 'retrying'
               WHEN lane > 0 THEN 'received'
               WHEN lane = 0 AND {{range}} = 1 AND due_at > (SELECT {{now}}) THEN 'scheduled'
               ELSE 'pending' END)"
    )
}

/// Conditions that indexes serve, and that together cover every waiting row in `state`.
fn superset_of(state: State) -> &'static [&'static str] {
    match state {
        State::Pending => &[
            "place <= 1 AND lane = 0 AND {range} IN (0, 2)",
            "place <= 1 AND lane = 0 AND {range} = 1 AND due_at <= {now}",
            "place <= 1 AND lane = -1",
            "place = {held} AND exchange >= ''",
            "ordering_key IS NOT NULL AND place > 0 AND lane = 0",
        ],
        State::Scheduled => &["place <= 1 AND lane = 0 AND {range} = 1 AND due_at > {now}"],
        State::Retrying => &["first_due_at IS NOT NULL AND lane >= -1"],
        State::Parked => &[
            "ordering_key IS NOT NULL AND place > 0 AND lane >= 0",
            // The rows that no worker has set aside yet.
            "seq = ANY(ARRAY(
                 SELECT m.seq FROM (SELECT DISTINCT lane, ordering_key FROM outbox_dead_letters WHERE {parks} AND lane >= 0) AS letter
                 CROSS JOIN outbox_messages AS m WHERE m.seq = ANY(ARRAY(
                     SELECT seq FROM outbox_messages
                     WHERE lane = letter.lane AND ordering_key IS NOT NULL AND place = {in_line}
                       AND ordering_key BETWEEN letter.ordering_key AND letter.ordering_key
                     ORDER BY ordering_key, seq))))",
        ],
        State::Paused => &["EXISTS (SELECT 1 FROM outbox_settings WHERE name LIKE 'pause %')"],
        State::Received => {
            &["place <= 1 AND lane > 0", "ordering_key IS NOT NULL AND place > 0 AND lane > 0"]
        }
        State::Sent | State::Dead | State::Discarded => &[],
    }
}

/// One index, and the name to look up in it.
struct Lookup {
    column: &'static str,
    parameter: &'static str,
    /// The rest of the index's condition.
    index: &'static str,
}

pub(super) struct Matching<'a> {
    filter: &'a Filter,
    /// `$1` to `$7`. A statement's own values follow.
    pub(super) params: Vec<Param<'a>>,
    /// No name with NUL can be stored, and Postgres would fail over it.
    is_possible: bool,
}

impl<'a> Matching<'a> {
    pub(super) fn new(filter: &'a Filter) -> Self {
        let Filter { id, reference, ordering_key, name, exchange, routing_key, queue, .. } = filter;
        let texts = [id, reference, ordering_key, name, exchange, routing_key, queue];
        let texts = texts.map(|text| text.as_deref().unwrap_or_default());
        let is_possible = !texts.iter().any(|text| text.contains('\0'));
        let params = texts.map(|text| Param::Text(if is_possible { text } else { "" })).to_vec();
        Self { filter, params, is_possible }
    }

    /// These values, and `page` as `$8`.
    pub(super) fn with_page(&self, page: &'a [i64]) -> Vec<Param<'a>> {
        [&self.params[..], &[Param::Ints(page)]].concat()
    }

    fn states_in(&self, table: Table) -> Vec<State> {
        table.states().iter().copied().filter(|state| self.filter.takes(*state)).collect()
    }

    /// The tables that can have a match.
    pub(super) fn tables(&self) -> Vec<Table> {
        let all = [Table::Messages, Table::Dead, Table::Sent].into_iter();
        all.filter(|table| !self.states_in(*table).is_empty()).collect()
    }

    fn period(&self, table: Table) -> Vec<String> {
        let bound = |sign, time: Option<SystemTime>| {
            Some(format!("{} {sign} {}", table.time(), millis::since_epoch(time?)))
        };
        bound(">=", self.filter.since).into_iter().chain(bound("<", self.filter.until)).collect()
    }

    /// A row matches if it meets any of these. For dead letters, an index can serve each.
    fn alternatives(&self, table: Table) -> Vec<String> {
        let filter = self.filter;
        let queue = match table {
            Table::Messages => {
                "(lane IN (SELECT id FROM outbox_consumers WHERE queue = $7)
                  OR lane <= 0 AND exchange = '' AND routing_key = $7)"
            }
            Table::Dead | Table::Sent => "exchange = '' AND routing_key = $7",
        };
        let fixed = [
            (!self.is_possible, "false"),
            (filter.id.is_some(), "id = $1"),
            (filter.reference.is_some(), "reference = $2"),
            (filter.ordering_key.is_some(), "ordering_key = $3"),
            (filter.name.is_some(), "(id = $4 OR reference = $4 OR ordering_key = $4)"),
            (filter.exchange.is_some(), "#exchange = $5"),
            (filter.routing_key.is_some(), "#routing_key = $6"),
            (filter.queue.is_some(), queue),
            (filter.only_outgoing, "lane + 0 = 0"),
            (filter.only_outgoing && table == Table::Dead, "origin_exchange IS NULL"),
        ];
        let mut all: Vec<_> = fixed
            .iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, sql)| (*sql).to_owned())
            .collect();
        all.extend((filter.after > 0).then(|| format!("seq > {}", filter.after)));
        all.extend((filter.through < i64::MAX).then(|| format!("seq <= {}", filter.through)));
        all.extend(self.period(table));
        all.extend(filter.reason.map(|reason| match table {
            Table::Sent => "false".to_owned(),
            Table::Messages | Table::Dead => format!("reason = '{reason}'"),
        }));
        all.extend(
            filter.discarded_at.map(|at| format!("discarded_at = {}", millis::since_epoch(at))),
        );
        all.extend(filter.as_of.map(|moment| match self.tables()[..] {
            [_] if filter.takes_only(State::Discarded) => format!("discarded_at < {moment}"),
            [_] if !filter.only_outgoing => format!("{} < {moment}", table.time()),
            // A message may move from table to table meanwhile.
            _ => format!("enqueued_at < {moment}"),
        }));
        let states = self.states_in(table);
        let by_state: Vec<String> = match table {
            Table::Dead => {
                let condition = |state: &State| match state {
                    State::Dead => "discarded_at IS NULL".to_owned(),
                    _ => "discarded_at IS NOT NULL".to_owned(),
                };
                states.iter().map(condition).collect()
            }
            _ if states.len() == table.states().len() => vec!["true".to_owned()],
            _ => {
                let names: Vec<_> = states.iter().map(|state| state.as_str()).collect();
                vec![format!("{} IN ('{}')", waiting_state(), names.join("', '"))]
            }
        };
        // A letter that died in a queue is also found by where it was first published.
        let prefixes = if table == Table::Dead { &["", "origin_"][..] } else { &[""] };
        let mut alternatives = Vec::new();
        for state in by_state {
            let sql = [&all[..], &[state]].concat().join(" AND ");
            alternatives.extend(prefixes.iter().map(|prefix| sql.replace('#', prefix)));
        }
        alternatives.dedup();
        alternatives
    }

    /// Whether the row `t` of `table` matches.
    fn condition(&self, table: Table) -> String {
        let alternatives = self.alternatives(table);
        if alternatives.is_empty() {
            "(false)".into()
        } else {
            format!("(({}))", alternatives.join(") OR ("))
        }
    }

    pub(super) fn has_name(&self) -> bool {
        !self.lookups(Table::Sent).is_empty()
    }

    fn lookups(&self, table: Table) -> Vec<Lookup> {
        let ids = |parameter| vec![Lookup { column: "id", parameter, index: "true" }];
        let references = |parameter| {
            vec![Lookup { column: "reference", parameter, index: "reference IS NOT NULL" }]
        };
        let keys = |parameter| {
            let lookup = |&index| Lookup { column: "ordering_key", parameter, index };
            table.key_indexes().iter().map(lookup).collect()
        };
        match self.filter {
            Filter { id: Some(_), .. } => ids("$1"),
            Filter { reference: Some(_), .. } => references("$2"),
            Filter { ordering_key: Some(_), .. } => keys("$3"),
            Filter { name: Some(_), .. } => {
                [ids("$4"), references("$4"), keys("$4")].into_iter().flatten().collect()
            }
            _ => Vec::new(),
        }
    }

    /// `FROM … WHERE …`, for every match in `table`.
    pub(super) fn rows(&self, table: Table) -> String {
        let (name, condition) = (table.name(), self.condition(table));
        let select = |Lookup { column, parameter, index }| {
            let index = index.replace("= {lane}", &format!("= ANY(ARRAY({LANES}))"));
            format!("SELECT seq FROM {name} WHERE {index} AND {column} = {parameter}")
        };
        let named: Vec<_> = self.lookups(table).into_iter().map(select).collect();
        if named.is_empty() {
            return format!("FROM {name} AS t WHERE {condition}");
        }
        format!(
            "FROM {name} AS t WHERE seq IN ({}) AND {condition} IS TRUE",
            named.join(" UNION ALL ")
        )
    }

    /// `WHERE …`, for the rows `t` of `table` that are in the page `$8` and still match.
    pub(super) fn within_page(&self, table: Table) -> String {
        format!("WHERE seq = ANY($8) AND {} IS TRUE", self.condition(table))
    }

    /// Selects, through indexes that have another order, some rows of `table` that include every match.
    /// If they are few, sorting them is far quicker than walking the table.
    pub(super) fn candidates(&self, table: Table) -> Option<String> {
        let states = self.states_in(table);
        let conditions: Vec<String> = match table {
            _ if self.has_name() => return None,
            Table::Messages if states.len() < table.states().len() => {
                states.into_iter().flat_map(superset_of).map(|sql| (*sql).to_owned()).collect()
            }
            Table::Sent if !self.period(table).is_empty() => vec![self.period(table).join(" AND ")],
            _ => return None,
        };
        let select = |condition| format!("SELECT seq FROM {} WHERE {condition}", table.name());
        Some(conditions.into_iter().map(select).collect::<Vec<_>>().join(" UNION ALL "))
    }

    /// Selects the sequence numbers of the first `limit` matches. In the tables that `listed` names, it looks only at
    /// the rows in `$8`, `$9` and so on.
    pub(super) fn first(&self, limit: usize, listed: &[Table]) -> String {
        let direction = if self.filter.newest_first { "DESC" } else { "ASC" };
        let mut pages = vec!["SELECT 0 AS seq WHERE false".to_owned()];
        for table in self.tables() {
            let (name, condition) = (table.name(), self.condition(table));
            let page = |condition: String, order: &str| {
                format!(
                    "SELECT seq FROM {name} AS t WHERE {condition} ORDER BY {order} {direction} LIMIT {limit}"
                )
            };
            // Adding 0 keeps the planner from walking the primary key after all.
            let sorted = |few: String| page(format!("{few} AND {condition} IS TRUE"), "seq + 0");
            let lookups = self.lookups(table);
            if let Some(index) = listed.iter().position(|listed| *listed == table) {
                pages.push(sorted(format!("seq = ANY(${})", self.params.len() + 1 + index)));
            } else if lookups.is_empty() {
                pages.extend(self.alternatives(table).into_iter().map(|one| page(one, "seq")));
            }
            for Lookup { column, parameter, index } in lookups {
                if column == "id" {
                    pages.push(sorted(format!("id = {parameter}")));
                    continue;
                }
                let Filter { after, through, .. } = self.filter;
                let range = format!(
                    "{index} AND ({column}, seq) > ({parameter}, {after}) AND ({column}, seq) <= ({parameter}, {through})
                     AND {condition} IS TRUE"
                );
                let in_order = page(range, &format!("{column} {direction}, seq"));
                pages.push(match index.contains("{lane}") {
                    false => in_order,
                    true => format!(
                        "SELECT m.seq FROM ({LANES}) AS lanes CROSS JOIN {name} AS m WHERE m.seq = ANY(ARRAY({}))",
                        in_order.replace("{lane}", "lanes.number")
                    ),
                });
            }
        }
        let pages: Vec<_> =
            pages.iter().map(|page| format!("SELECT seq FROM ({page}) AS page")).collect();
        format!("{} ORDER BY seq {direction} LIMIT {limit}", pages.join(" UNION "))
    }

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
