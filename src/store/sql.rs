//! Turns statement templates into one outbox's SQL in one dialect.
//!
//! A template names tables with the prefix `outbox_`, and may use these macros:
//!
//! | Macro | Is |
//! |---|---|
//! | `now!()` | the database's clock in milliseconds, fixed for the statement |
//! | `x in!($1)` | `x` is in a bound list |
//! | `seq is!(x)` | `seq` equals `x`, in a join that must look each row up |
//! | `x among!(SELECT …)` | `x` is in a subquery that runs once, first |
//! | `list!($1)` | a bound list as a table with the column `value` |
//! | `records!($1)` | a bound JSON array as a table with the column `value` |
//! | `place!()` | the column that finds a row fastest within one statement |
//! | `claim!(SELECT place!() …)` | a whole statement: returns those rows, to claim with token `$1` for `$2` ms |
//! | `locked!()`, `skip_locked!()` | locks the selected rows, waiting for or skipping others' locks |

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use crate::error::ConfigError;

pub(crate) const DEFAULT_NAME: &str = "outbox";

pub struct Statements {
    name: String,
    dialect: fn(&str) -> &'static str,
    /// Keyed by the template's address and length.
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

impl Statements {
    /// `name` must have passed [`check_name`].
    pub(super) fn new(name: &str, dialect: fn(&str) -> &'static str) -> Self {
        Self { name: name.to_owned(), dialect, built: RwLock::default() }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Builds `template` once.
    pub(super) fn get(&self, template: &'static str) -> SqlStr {
        let key = (template.as_ptr().addr(), template.len());
        if let Some(sql) = self.built.read().get(&key) {
            return sql.clone();
        }
        self.built.write().entry(key).or_insert(self.build(template)).clone()
    }

    /// `template` must hold no text from outside: values are always bound.
    pub(super) fn build(&self, template: &str) -> SqlStr {
        let mut sql = template.to_owned();
        // From the right, so that a macro's argument is expanded before the macro.
        while let Some(bang) = sql.rfind("!(") {
            let start = sql[..bang].trim_end_matches(|c: char| c.is_alphabetic() || c == '_').len();
            let end = bang + 2 + closing_parenthesis(&sql[bang + 2..]);
            let text = (self.dialect)(&sql[start..bang]).replace('@', &sql[bang + 2..end]);
            sql.replace_range(start..=end, &text);
        }
        let sql = sql.replace("outbox_", &format!("{}_", self.name));
        AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str()
    }
}

fn closing_parenthesis(text: &str) -> usize {
    let mut depth = 1;
    let closes = |c| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        depth == 0
    };
    text.find(closes).expect("templates have balanced parentheses")
}
