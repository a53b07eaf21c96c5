//! A [`Filter`] as SQL, for each of the three tables that hold messages.
//!
//! A name (an id, a reference or an ordering key) is always looked up in its index, whatever the
//! statistics say. The other conditions are then checked row by row: `(…) IS TRUE` hides them from the
//! planner.

use std::time::SystemTime;

use super::backend::Param;
use super::table::{Table, superset_of, waiting_state};
use crate::model::filter::Filter;
use crate::model::state::State;
use crate::util::millis;

const LANES: &str =
    "SELECT id AS number FROM outbox_consumers UNION ALL SELECT 0 UNION ALL SELECT -1";

/// One index, and the name to look up in it.
struct Lookup {
    column: &'static str,
    parameter: &'static str,
    /// The rest of the index's condition.
    index: &'static str,
}

pub(super) struct Matching<'a> {
    pub(super) filter: &'a Filter,
    /// `$1` to `$7`. A statement's own values follow.
    pub(super) params: Vec<Param<'a>>,
    /// No name with NUL can be stored, and Postgres would fail over it.
    pub(super) is_possible: bool,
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
}
