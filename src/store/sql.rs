//! Turns a statement into one outbox's SQL for one database.
//!
//! Statements are written for Postgres, and name tables with the prefix `outbox_`. Plain text
//! replacement does the rest: the [`FRAGMENTS`] that several statements share are filled in, and
//! each database replaces `{now}` and the few idioms that it spells differently.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use crate::error::ConfigError;

pub(crate) const DEFAULT_NAME: &str = "outbox";

const FRAGMENTS: &[(&str, &str)] = &[
    // The second column of the index `outbox_messages_ready`, which it must match to the letter.
    (
        "{range}",
        "(CASE WHEN place = 1 THEN 1 WHEN ordering_key IS NOT NULL THEN 2 WHEN due_at > enqueued_at AND is_replay = 0 THEN 1 ELSE 0 END)",
    ),
    // A row is free if it is unclaimed, or its token's worker is gone. `$1` is the asker's own token.
    // `lease_until` protects a claim by a worker that joined after this statement's snapshot, and a
    // claim by a writer of schema 1, which has no heartbeat. A time more than a minute ahead only
    // shows that the clock was set back.
    (
        "{claimable}",
        "(token < 0 OR token <> $1 AND token NOT IN (SELECT token FROM outbox_workers)
                       AND lease_until NOT BETWEEN {now} AND {now} + 60000)",
    ),
    // Whether a dead letter parks its ordering key: the condition of `outbox_dead_letters_parking`.
    ("{parks}", "ordering_key IS NOT NULL AND discarded_at IS NULL AND reason <> 'expired'"),
    // The body of the trigger of `outbox_cancel`, and its parts. It avoids `= ANY(ARRAY(`, whose
    // translation an older SQLite takes for a single value.
    ("{cancel}", include_str!("../../migrations/0002_cancel.sql")),
    (
        "{withdraw}",
        "INSERT INTO outbox_withdrawn (seq, expires_at)
    SELECT seq, {now} + 90000000 FROM outbox_messages WHERE {named} AND lane + 0 <= 0 FOR UPDATE
    ON CONFLICT (seq) DO NOTHING",
    ),
    ("{named}", "(id = NEW.id OR reference = NEW.reference)"),
    // Whether the message of the idempotency key with this `seq` is unsent, or is a dead letter that
    // may yet be replayed.
    (
        "{is_waiting}",
        "((SELECT 1 FROM outbox_messages WHERE seq = outbox_idempotency_keys.seq) IS NOT NULL
        OR (SELECT discarded_at IS NULL FROM outbox_dead_letters WHERE seq = outbox_idempotency_keys.seq) IS TRUE)",
    ),
    ("{size}", "length(body) + length(properties)"),
    ("{never_claimed}", "-1000000000000000000"),
    // The values of `place`.
    ("{in_line}", "0"),
    ("{retrying}", "1"),
    ("{behind}", "2"),
    ("{held}", "3"),
];

/// A statement that runs all the time. On Postgres the migration wraps it in a function that carries
/// its planner settings and lock timeout, so that it takes one round trip and needs no transaction.
///
/// Those functions are part of the schema: once released, changing a routine needs a migration.
#[cfg_attr(not(feature = "postgres"), allow(dead_code, reason = "only Postgres needs the types"))]
pub(crate) struct Routine {
    pub(super) name: &'static str,
    /// The Postgres types of `$1`, `$2` and so on.
    pub(super) parameters: &'static str,
    pub(super) returns: Returns,
    /// Whether it fails at once rather than wait for a lock.
    pub(super) impatient: bool,
    /// The statement, in pieces, so that routines can share some.
    pub(super) sql: &'static [&'static str],
}

#[cfg_attr(not(feature = "postgres"), allow(dead_code, reason = "only Postgres needs the types"))]
pub(super) enum Returns {
    /// Rows with these Postgres types.
    Rows(&'static [&'static str]),
    /// The number of rows changed.
    Count,
    /// The statement selects the `ctid` of messages. They are claimed for the token `$1`, and returned.
    Claimed,
}

/// Replaces one database's idioms in a statement.
pub(super) type Dialect = fn(String) -> String;

/// One outbox's statements.
pub(crate) struct Statements {
    /// What stands for `outbox_`: the outbox's name, perhaps after its schema's.
    prefix: String,
    dialect: Dialect,
    /// Keyed by the address and length of the constant that the statement was built from.
    built: RwLock<HashMap<(usize, usize), SqlStr>>,
}

/// A name is spliced into SQL, so this check is what makes `AssertSqlSafe` true.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    let starts_well = name.starts_with(|c: char| c.is_ascii_lowercase());
    if starts_well && name.len() <= 32 && name.chars().all(allowed) {
        return Ok(());
    }
    Err(ConfigError::BadName(crate::util::text::cut(name, 64).to_owned()))
}

pub(crate) fn check_schema_name(schema: &str) -> Result<(), ConfigError> {
    /// Postgres cuts longer names short.
    const LONGEST: usize = 63;
    let is_name = (1..=LONGEST).contains(&schema.len()) && !schema.contains('\0');
    ConfigError::unless(is_name, "schema", "1 to 63 bytes, with no NUL")
}

/// Any text, as an SQL identifier.
pub(super) fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

impl Statements {
    /// `name` must have passed [`check_name`].
    pub(crate) fn new(schema: Option<&str>, name: &str, dialect: Dialect) -> Self {
        let schema = schema.map(|schema| quoted(schema) + ".").unwrap_or_default();
        Self { prefix: format!("{schema}{name}_"), dialect, built: RwLock::default() }
    }

    /// The full name of the table of messages.
    pub(super) fn messages_table(&self) -> String {
        format!("{}messages", self.prefix)
    }

    /// Builds the statement that `template` makes once, and remembers it under `constant`.
    pub(super) fn get(&self, constant: &'static str, template: impl FnOnce() -> String) -> SqlStr {
        let key = (constant.as_ptr().addr(), constant.len());
        if let Some(sql) = self.built.read().get(&key) {
            return sql.clone();
        }
        self.built.write().entry(key).or_insert(self.build(template())).clone()
    }

    /// `template` must hold no text from outside: values are always bound.
    pub(crate) fn build(&self, template: impl Into<String>) -> SqlStr {
        let fill = |sql: String, (name, text): &(&str, &str)| sql.replace(name, text);
        let sql = (self.dialect)(FRAGMENTS.iter().fold(template.into(), fill));
        AssertSqlSafe(Arc::<str>::from(sql.replace("outbox_", &self.prefix))).into_sql_str()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schemas_name_stays_text() {
        let statements = Statements::new(Some("a\"; {size} outbox_"), "mine", |sql| sql);
        let sql = statements.build("SELECT 1 FROM outbox_messages");
        assert_eq!(sql.as_str(), r#"SELECT 1 FROM "a""; {size} outbox_".mine_messages"#);
    }

    #[test]
    fn the_token_of_a_row_from_sql_is_that_of_any_new_row() {
        let built = Statements::new(None, DEFAULT_NAME, |sql| sql).build("{never_claimed}");
        assert_eq!(built.as_str(), super::super::job::Token::NEVER_CLAIMED.0.to_string());
    }

    #[test]
    fn fragments_are_spelt_as_in_their_indexes() {
        for migration in [
            include_str!("../../migrations/postgres/0002_shared_state.sql"),
            include_str!("../../migrations/sqlite/0002_shared_state.sql"),
        ] {
            assert!(migration.contains(FRAGMENTS[0].1) && migration.contains(FRAGMENTS[2].1));
        }
    }
}
