//! Reads `DATABASE_URL`. Every part of the URL is obeyed or refused, and no error repeats a secret.

use std::fmt::Display;

use lapin_outbox::sqlx::ConnectOptions;
use lapin_outbox::sqlx::postgres::{PgConnectOptions, PgSslMode};
use lapin_outbox::sqlx::sqlite::SqliteConnectOptions;
use tracing::subscriber::NoSubscriber;
use url::{Url, form_urlencoded};

use super::WrongCall;

/// The parameters that sqlx obeys, besides `options[NAME]`. It ignores all others.
const SQLX_PARAMETERS: [&str; 18] = [
    "application_name",
    "dbname",
    "host",
    "hostaddr",
    "options",
    "password",
    "port",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "ssl-mode",
    "ssl-root-cert",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
    "statement-cache-capacity",
    "user",
];

pub fn bad_url(why: impl Display) -> WrongCall {
    let forms = "postgres://user:password@host/database or sqlite:FILE";
    WrongCall::new(format!("bad database URL: {why}; write it like {forms}"))
}

/// Reads a `postgres://` URL.
pub fn postgres(text: &str) -> Result<PgConnectOptions, WrongCall> {
    let rest = text.split_once(':').and_then(|(_, rest)| rest.strip_prefix("//"));
    let rest = rest.ok_or(bad_url("// is missing"))?;
    // Otherwise part of such a password would be read, and printed, as the database's name.
    let after_host = rest.split_once(['/', '?', '#']).map_or("", |(_, after)| after);
    if after_host.split_once('@').is_some_and(|(before, _)| !before.contains('=')) {
        return Err(bad_url("percent-encode any / ? or # in the password"));
    }
    let mut url = Url::parse(text).map_err(bad_url)?;
    if url.fragment().is_some() {
        return Err(bad_url("percent-encode any #, or what follows it would be ignored"));
    }

    let query = url.query().unwrap_or_default().to_owned();
    let (mut schemas, mut ssl_values, mut has_ssl_mode) = (Vec::new(), Vec::new(), false);
    url.set_query(None);
    for (index, (name, value)) in form_urlencoded::parse(query.as_bytes()).enumerate() {
        let is_server_setting = name.starts_with("options[") && name.ends_with(']');
        match &*name {
            "schema" | "currentSchema" | "search_path" => schemas.push((name, value)),
            "ssl" => ssl_values.push(value),
            _ if is_server_setting || SQLX_PARAMETERS.contains(&&*name) => {
                has_ssl_mode |= matches!(&*name, "sslmode" | "ssl-mode");
                url.query_pairs_mut().append_pair(&name, &value);
            }
            _ => return Err(unsupported(&query, index, &name)),
        }
    }
    // sqlx would log a malformed line of the password file.
    let parse = || PgConnectOptions::from_url(&url);
    let mut options =
        tracing::subscriber::with_default(NoSubscriber::default(), parse).map_err(bad_url)?;
    for (name, value) in schemas {
        options = with_schema(options, &name, &value)?;
    }
    for (index, value) in ssl_values.iter().enumerate() {
        options = with_ssl(options, value, has_ssl_mode || index > 0)?;
    }
    Ok(options)
}

/// Obeys Prisma's `schema`, which is one exact name, or JDBC's `currentSchema` or pgx's
/// `search_path`, which are lists as in `SET search_path`.
fn with_schema(
    options: PgConnectOptions,
    name: &str,
    value: &str,
) -> Result<PgConnectOptions, WrongCall> {
    // The server splits its startup options at tabs and line ends, which sqlx does not escape.
    if value.is_empty() || value.contains(char::is_control) {
        return Err(bad_url(format!("`{name}` must be the name of a schema")));
    }
    if options.get_options().is_some_and(|set| set.contains("search_path")) {
        return Err(bad_url(format!(
            "`{name}` sets the search path, which another parameter or PGOPTIONS sets too"
        )));
    }
    let quoted = format!("\"{}\"", value.replace('"', "\"\""));
    Ok(options.options([("search_path", if name == "schema" { &*quoted } else { value })]))
}

/// Obeys `ssl=true` as psql does, by requiring TLS, and `ssl=false`. `is_mode_given` says whether
/// the URL has chosen a mode already.
fn with_ssl(
    options: PgConnectOptions,
    value: &str,
    is_mode_given: bool,
) -> Result<PgConnectOptions, WrongCall> {
    use PgSslMode::{Disable, Require, VerifyCa, VerifyFull};
    let wanted = match value {
        "true" | "1" => Require,
        "false" | "0" => Disable,
        _ => return Err(bad_url("`ssl` must be true or false; for other choices use `sslmode`")),
    };
    match (wanted, options.get_ssl_mode()) {
        (Require, Require | VerifyCa | VerifyFull) | (Disable, Disable) => Ok(options),
        _ if is_mode_given => {
            Err(bad_url("`ssl` contradicts another parameter; give only `sslmode`"))
        }
        _ => Ok(options.ssl_mode(wanted)),
    }
}

/// Reads a `sqlite:` URL, which must name a file that can be written.
pub fn sqlite(text: &str) -> Result<SqliteConnectOptions, WrongCall> {
    let query = text.split_once('?').map_or("", |(_, query)| query);
    for (index, (name, value)) in form_urlencoded::parse(query.as_bytes()).enumerate() {
        match (&*name, &*value) {
            ("mode", "rw" | "rwc") => {}
            ("mode", _) => return Err(bad_url("SQLite must be a writable file, so remove `mode`")),
            _ => return Err(unsupported(query, index, &name)),
        }
    }
    let options: SqliteConnectOptions = text.parse().map_err(bad_url)?;
    // To SQLite, no name is a temporary database, and `file:` begins a URI with rules of its own.
    let name = options.get_filename().to_string_lossy();
    if name.trim().is_empty() || name.starts_with("file:") || name == ":memory:" {
        return Err(bad_url("SQLite must be a writable file, so put a file's path after sqlite:"));
    }
    Ok(options)
}

/// Refuses the parameter at `index` of `query`: by name, or by position where the name could be a
/// piece of a password whose `?` or `&` is not percent-encoded.
fn unsupported(query: &str, index: usize, name: &str) -> WrongCall {
    let mut earlier = form_urlencoded::parse(query.as_bytes()).take(index);
    if query.contains('@') || earlier.any(|(name, _)| name == "password") {
        let position = index + 1;
        bad_url(format!(
            "parameter number {position} is not supported; remove it, or percent-encode any ? or & in the password"
        ))
    } else {
        bad_url(format!("the parameter `{name:.64}` is not supported; remove it"))
    }
}
