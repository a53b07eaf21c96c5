//! Enqueues through any database driver, by way of the view `outbox_enqueue`.

use std::fmt;
use std::sync::Arc;

use serde_json::json;

use crate::error::{ConfigError, Error};
use crate::message::{Checked, DEFAULT_MAX_BODY_SIZE, Message};
use crate::store::sql::{DEFAULT_NAME, Statements, check_name, check_schema_name};
use crate::telemetry::trace;
use crate::util::millis;

/// Times are seconds. Each parameter has one plain type, which every driver can bind.
const POSTGRES: &str = "\
    INSERT INTO outbox_enqueue (exchange, routing_key, id, ordering_key, idempotency_key, reference,
        allow_unroutable, send_at, expires_at, amqp_properties, body)
    SELECT exchange, routing_key, id, ordering_key, idempotency_key, reference, allow_unroutable,
        coalesce(statement_timestamp() + delay * interval '1 second', to_timestamp(send_at)),
        coalesce(statement_timestamp() + expires_in * interval '1 second', to_timestamp(expires_at)),
        CAST($2 AS bytea), CAST($3 AS bytea)
    FROM json_to_record(CAST(CAST($1 AS text) AS json)) AS fields (
        exchange text, routing_key text, id text, ordering_key text, idempotency_key text, reference text,
        allow_unroutable boolean, delay float8, send_at float8, expires_in float8, expires_at float8)";

/// The view takes no time from before 2001, and one so far past means the same as any other. Some
/// drivers bind an empty body as NULL.
const SQLITE: &str = "\
    INSERT INTO outbox_enqueue (exchange, routing_key, id, ordering_key, idempotency_key, reference,
        allow_unroutable, send_at, expires_at, amqp_properties, body)
    SELECT json_extract(?1, '$.exchange'), json_extract(?1, '$.routing_key'), json_extract(?1, '$.id'),
        json_extract(?1, '$.ordering_key'), json_extract(?1, '$.idempotency_key'),
        json_extract(?1, '$.reference'), json_extract(?1, '$.allow_unroutable'),
        coalesce(now + json_extract(?1, '$.delay'), max(json_extract(?1, '$.send_at'), 1e9)),
        coalesce(now + json_extract(?1, '$.expires_in'), max(json_extract(?1, '$.expires_at'), 1e9)),
        ?2, coalesce(?3, x'')
    FROM (SELECT (julianday('now') - 2440587.5) * 86400 AS now)";

/// Turns a [`Message`] into an SQL statement for any driver: SeaORM, Diesel, tokio-postgres, another
/// version of sqlx. It has no connection, needs none of this crate's features, and is cheap to clone.
///
/// ```
/// use lapin_outbox::{Message, SqlOutbox};
///
/// let insert = SqlOutbox::postgres().statement(Message::new("orders", "order.placed", "42"))?;
/// // With tokio-postgres:
/// // tx.execute(&*insert.sql, &[&insert.fields, &insert.properties, &insert.body]).await?;
/// # assert_eq!(insert.body, b"42");
/// # Ok::<(), lapin_outbox::Error>(())
/// ```
///
/// As for any row of `outbox_enqueue`, a body can have 16 MiB and an idempotency key lasts 24 hours.
#[derive(Clone, Debug)]
pub struct SqlOutbox {
    template: &'static str,
    schema: Option<String>,
    name: String,
    sql: Arc<str>,
}

/// One `INSERT` and its three parameters, in order. Run it in the transaction that the message
/// belongs to.
#[derive(Clone)]
#[must_use = "nothing is enqueued until a driver runs the statement"]
#[non_exhaustive]
pub struct Statement {
    /// The same for every message of one outbox, so a driver can prepare it once.
    pub sql: Arc<str>,
    /// The first parameter, of SQL's type `text`.
    pub fields: String,
    /// The second parameter, of the type `bytea` or `BLOB`.
    pub properties: Vec<u8>,
    /// The third parameter, of the type `bytea` or `BLOB`.
    pub body: Vec<u8>,
}

impl SqlOutbox {
    /// For the outbox named `outbox` in Postgres, wherever the transaction's search path finds it.
    pub fn postgres() -> Self {
        Self::new(POSTGRES, None, DEFAULT_NAME)
    }

    /// For the outbox named `outbox` in this schema of Postgres.
    pub fn postgres_in(schema: &str) -> Result<Self, ConfigError> {
        check_schema_name(schema)?;
        Ok(Self::new(POSTGRES, Some(schema), DEFAULT_NAME))
    }

    /// For the outbox named `outbox` in SQLite.
    pub fn sqlite() -> Self {
        Self::new(SQLITE, None, DEFAULT_NAME)
    }

    /// For an outbox with [another name](crate::Outbox::with_name).
    pub fn with_name(self, name: &str) -> Result<Self, ConfigError> {
        check_name(name)?;
        Ok(Self::new(self.template, self.schema.as_deref(), name))
    }

    fn new(template: &'static str, schema: Option<&str>, name: &str) -> Self {
        let sql = Statements::new(schema, name, |sql| sql).build(template).as_str().into();
        Self { template, schema: schema.map(str::to_owned), name: name.to_owned(), sql }
    }

    /// The statement that enqueues `message`, with its AMQP types and the current trace context.
    /// A message that can never be sent is refused here, with [`Error::InvalidMessage`].
    pub fn statement(&self, message: Message) -> Result<Statement, Error> {
        let _span = tracing::debug_span!("enqueue", outbox = self.name).entered();
        let message = Arc::new(trace::creating()(message));
        let Checked { message, properties } =
            Checked::all(vec![message], DEFAULT_MAX_BODY_SIZE)?.remove(0);
        let seconds = |millis: i64| millis as f64 / 1000.0;
        let fields = json!({
            "exchange": message.exchange(),
            "routing_key": message.routing_key(),
            "id": message.id(),
            "ordering_key": message.ordering_key(),
            "idempotency_key": message.idempotency_key(),
            "reference": message.reference(),
            "allow_unroutable": message.allows_unroutable(),
            "delay": message.delay().map(millis::of).map(seconds),
            "send_at": message.send_at().map(millis::since_epoch).map(seconds),
            "expires_in": message.expires_in().map(millis::of).map(seconds),
            "expires_at": message.expires_at().map(millis::since_epoch).map(seconds),
        });
        let (sql, body) = (self.sql.clone(), message.body().to_vec());
        Ok(Statement { sql, fields: fields.to_string(), properties, body })
    }
}

// Not derived: bodies and headers stay out of logs.
impl fmt::Debug for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Statement").field("fields", &self.fields).finish_non_exhaustive()
    }
}
