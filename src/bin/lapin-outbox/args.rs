//! The command line's grammar.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use lapin_outbox::{Filter, Reason};

macro_rules! examples {
    ($($call:literal),*) => { concat!("Examples:", $("\n  lapin-outbox ", $call),*) };
}

/// Reliable publishing to RabbitMQ through an outbox in Postgres or SQLite.
#[derive(Parser)]
#[command(version, after_help = examples!(
    "migrate --database-url sqlite:outbox.db",
    "status                 # what is stuck, and why",
    "dead summary           # what has died, and why",
    "dead replay --reason unroutable"
))]
pub struct Cli {
    /// Print results as JSON, one object a line
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    #[command(flatten)]
    pub target: Target,
    #[command(subcommand)]
    pub command: Command,
}

// URLs are plain strings here, so that clap never repeats a password in an error or in the help.
#[derive(Args)]
#[command(next_help_heading = "Where")]
pub struct Target {
    /// postgres://user:password@host/database, or sqlite:FILE
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// amqp://user:password@host/%2f; for a cluster, several with spaces between
    #[arg(long, global = true, env = "AMQP_URL", hide_env_values = true, value_name = "URL")]
    pub amqp_url: Option<String>,
    /// Trust the certificate authorities in this PEM file too, for amqps://
    #[arg(long, global = true, env = "AMQP_CA", value_name = "FILE")]
    pub amqp_ca: Option<PathBuf>,
    /// Present the client certificate in this PEM file
    #[arg(long, global = true, env = "AMQP_CERT", value_name = "FILE")]
    pub amqp_cert: Option<PathBuf>,
    /// The client certificate's private key, unless it is in the same file
    #[arg(long, global = true, env = "AMQP_KEY", value_name = "FILE")]
    pub amqp_key: Option<PathBuf>,
    /// The outbox's name, which prefixes its tables [default: outbox]
    #[arg(long, global = true)]
    pub name: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Create or upgrade the tables, and a missing SQLite file
    #[command(after_help = examples!("migrate --database-url sqlite:outbox.db", "migrate --database-url postgres:// --print > outbox.sql", "migrate --database-url postgres:// --print --from 1 > upgrade.sql"))]
    Migrate {
        /// Print the SQL for another migration tool instead; the URL only chooses the dialect
        #[arg(long)]
        print: bool,
        /// With --print: the schema version that the database has, if it has the tables already
        #[arg(
            long,
            value_name = "VERSION",
            requires = "print",
            default_value_t = 0,
            hide_default_value = true
        )]
        from: u32,
    },
    /// Store messages from JSON Lines, all or nothing
    #[command(after_help = crate::line::HELP)]
    Enqueue {
        /// The file to read; - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        /// Refuse bodies over this size
        #[arg(long, value_name = "BYTES", default_value_t = 16 << 20)]
        max_body_size: usize,
    },
    /// Send messages to the broker until SIGINT or SIGTERM
    #[command(after_help = examples!("relay --config sidecar.toml", "relay --metrics-addr 127.0.0.1:9464", "relay --until-empty --max-attempts 3"))]
    Relay(RelayArgs),
    /// Count what is pending and dead, and say what is retrying or parked and why
    #[command(after_help = examples!("status", "status --json | jq .pending"))]
    Status,
    /// Print the settings that all processes share, or change one
    #[command(after_help = examples!("set", "set keep-sent 7d", "set confirm-hook off", "set vhost /"))]
    Set {
        /// The setting to change
        #[arg(requires = "value")]
        setting: Option<crate::set::Name>,
        /// For keep-sent, a duration or off; for vhost, a name; for confirm-hook, on or off
        value: Option<String>,
    },
    /// See, replay and clear dead letters
    #[command(subcommand, after_help = examples!("dead summary", "dead replay --reason unroutable --dry-run"))]
    Dead(DeadCommand),
    /// Withdraw a message, or all with a reference
    #[command(after_help = examples!("cancel 0198a5c2-7e10-7c3a-9f4e-5b1d2c3e4f60", "cancel --reference order-42-timeout"))]
    Cancel {
        /// The message's id
        #[arg(required_unless_present = "reference")]
        id: Option<String>,
        /// Withdraw every message with this reference instead
        #[arg(long, conflicts_with = "id")]
        reference: Option<String>,
    },
    /// Check or declare RabbitMQ's definitions JSON
    #[command(subcommand, after_help = examples!("topology check definitions.json"))]
    Topology(TopologyCommand),
    /// Move a broker-side dead-letter or unrouted queue into the dead-letter table
    #[command(after_help = examples!("archive --queue billing.dead", "archive --queue orders.unrouted --until-empty"))]
    Archive {
        /// The queue to empty
        #[arg(long)]
        queue: String,
        /// Exit once it is empty, or at the first error; otherwise run until SIGINT or SIGTERM
        #[arg(long)]
        until_empty: bool,
        /// The most messages to leave unacked at once
        #[arg(long, value_name = "N", default_value_t = 500, value_parser = clap::value_parser!(u16).range(1..))]
        prefetch: u16,
    },
    /// Serve web pages on which to see, replay and discard dead letters
    #[command(after_help = examples!("dashboard", "dashboard --listen 0.0.0.0:8642   # with DASHBOARD_PASSWORD set"))]
    Dashboard {
        /// The IP address and port; any but loopback needs a password
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8642")]
        listen: SocketAddr,
        /// Ask browsers for this password; other users of the machine can see it if given as a flag
        #[arg(long, env = "DASHBOARD_PASSWORD", hide_env_values = true)]
        password: Option<String>,
    },
    /// Print a script that completes these commands in a shell
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/lapin-outbox"))]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
pub enum TopologyCommand {
    /// Declare the file's exchanges, queues and bindings in the URL's virtual host
    #[command(after_help = examples!("topology apply definitions.json"))]
    Apply {
        /// The definitions file; - for standard input
        file: PathBuf,
    },
    /// Print the ways in which the file can lose a message, and exit with 1 if there are any
    #[command(after_help = examples!("topology check definitions.json --waive no-alternate-exchange:logs"))]
    Check {
        /// The definitions file; - for standard input
        file: PathBuf,
        /// Leave out a finding by its name (RULE:NAME), or all of one RULE or about one NAME
        #[arg(long, value_name = "FINDING")]
        waive: Vec<String>,
    },
}

#[derive(Args)]
pub struct RelayArgs {
    /// A TOML file of settings, queues to archive and pages to serve; flags and the environment
    /// override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Exit once only parked or not-yet-due scheduled messages remain; with status 3 if any is
    /// parked or died in this run
    #[arg(long)]
    pub until_empty: bool,
    /// Dead-letter a message after this many attempts [default: 20]
    #[arg(long, value_name = "N")]
    pub max_attempts: Option<NonZeroU32>,
    /// The wait before the first retry; each later one is twice as long [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub retry_initial: Option<Duration>,
    /// The longest wait between retries [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub retry_max: Option<Duration>,
    /// Serve /metrics and /healthz on this IP address and port
    #[arg(long, value_name = "ADDR")]
    pub metrics_addr: Option<SocketAddr>,
    /// The password of the dashboard that the file asks for; other users of the machine can see it
    /// if given as a flag
    #[arg(long, env = "DASHBOARD_PASSWORD", hide_env_values = true, value_name = "PASSWORD")]
    pub dashboard_password: Option<String>,
}

#[derive(Subcommand)]
pub enum DeadCommand {
    /// Count letters by reason and destination: the 100 largest groups
    #[command(after_help = examples!("dead summary --since 1h"))]
    Summary(Selection),
    /// List letters in the order they were enqueued: the first 100, or with --json all
    #[command(after_help = examples!("dead list --exchange orders", "dead list --json | jq -r .id"))]
    List(Selection),
    /// Print a letter whole, with its history and body
    #[command(after_help = examples!("dead show order-42-timeout"))]
    Show {
        /// The message's id
        id: String,
    },
    /// Put letters back in the outbox, with their attempts reset
    #[command(after_help = examples!("dead replay --reason unroutable --dry-run", "dead replay --routing-key order.plcaed --to-routing-key order.placed"))]
    Replay {
        #[command(flatten)]
        change: Change,
        /// Send them to this exchange instead
        #[arg(long, value_name = "EXCHANGE")]
        to_exchange: Option<String>,
        /// Send them with this routing key instead
        #[arg(long, value_name = "KEY")]
        to_routing_key: Option<String>,
    },
    /// Give letters up, but keep them; this frees their ordering keys
    #[command(after_help = examples!("dead discard --id order-42-timeout"))]
    Discard(Change),
    /// Delete letters, discarded or not
    #[command(after_help = examples!("dead purge --discarded --until 30d"))]
    Purge(Change),
}

#[derive(Args)]
#[command(mut_group("Selection", |group| group.required(true)))]
pub struct Change {
    #[command(flatten)]
    pub selection: Selection,
    /// Only count the letters that match
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Selection {
    /// Letters with this message id
    #[arg(long)]
    id: Option<String>,
    /// Letters with this business reference
    #[arg(long)]
    reference: Option<String>,
    /// The one letter with this sequence number, since ids need not be unique
    #[arg(long, value_name = "N")]
    sequence: Option<i64>,
    /// Letters addressed to this exchange, or first published to it
    #[arg(long)]
    exchange: Option<String>,
    /// Letters with exactly this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Letters that died in this queue, or in its consumer
    #[arg(long)]
    queue: Option<String>,
    /// Letters that died for this reason
    #[arg(long, value_parser = reasons())]
    reason: Option<Reason>,
    /// Letters that died at or after this time (RFC 3339), or within this long (2h)
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,
    /// Letters that died before this time (RFC 3339), or more than this long ago (30d)
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<SystemTime>,
    /// Only discarded letters; without this, only purge includes them
    #[arg(long)]
    discarded: bool,
    /// Every letter; discarded ones only for purge, or with --discarded
    #[arg(long, conflicts_with_all = ["id", "reference", "sequence", "exchange", "routing_key", "queue", "reason", "since", "until"])]
    all: bool,
}

impl Selection {
    pub fn filter(self) -> Filter {
        let all = if self.discarded { Filter::all().only_discarded() } else { Filter::all() };
        let filter = self.id.into_iter().fold(all, Filter::id);
        let filter = self.reference.into_iter().fold(filter, Filter::reference);
        let filter = self.sequence.into_iter().fold(filter, Filter::sequence);
        let filter = self.exchange.into_iter().fold(filter, Filter::exchange);
        let filter = self.routing_key.into_iter().fold(filter, Filter::routing_key);
        let filter = self.queue.into_iter().fold(filter, Filter::queue);
        let filter = self.reason.into_iter().fold(filter, Filter::reason);
        let filter = self.since.into_iter().fold(filter, Filter::since);
        self.until.into_iter().fold(filter, Filter::until)
    }
}

fn reasons() -> impl TypedValueParser<Value = Reason> {
    PossibleValuesParser::new(Reason::ALL.iter().map(|reason| reason.as_str()))
        .try_map(|name| name.parse::<Reason>())
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let ago = humantime::parse_duration(text).ok();
    (crate::line::rfc3339(text).ok())
        .or_else(|| SystemTime::now().checked_sub(ago?))
        .ok_or("write a time like 2030-01-31T09:00:00Z, or a duration like 2h")
}
