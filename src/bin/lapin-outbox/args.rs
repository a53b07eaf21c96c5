//! The command line's grammar.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::selection::{Change, Selection};

macro_rules! examples {
    ($($call:literal),*) => { concat!("Examples:", $("\n  lapin-outbox ", $call),*) };
}

/// Reliable publishing to RabbitMQ through an outbox in Postgres or SQLite.
#[derive(Parser)]
#[command(version, after_help = examples!(
    "migrate --database-url sqlite:outbox.db",
    "status                 # what is stuck, and why",
    "find order-1234        # where a message is, and what happens next",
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
    /// Count what is pending and dead, say what is stuck and why, and list the relays and consumers
    #[command(after_help = examples!("status", "status --json | jq .pending"))]
    Status,
    /// Say where messages are, why, and what happens next: the first 100, or with --json all
    #[command(after_help = examples!("find order-1234", "find --state retrying,parked --exchange orders", "find --reference order-1234 --json"))]
    Find {
        /// An id, a reference or an ordering key
        #[arg(id = "any_name", value_name = "NAME")]
        name: Option<String>,
        #[command(flatten)]
        selection: Selection,
        /// Begin with the message that was stored last
        #[arg(long)]
        newest_first: bool,
    },
    /// Make retrying messages due now
    #[command(after_help = examples!("retry --exchange orders", "retry --all"))]
    Retry(Change),
    /// Stop sending to an exchange, or handling a queue, in every process; it costs no attempts
    #[command(after_help = examples!("pause --exchange orders", "pause --queue billing"))]
    Pause(PauseArgs),
    /// End a pause, or with --all every pause
    #[command(after_help = examples!("resume --exchange orders", "resume --all"))]
    Resume(PauseArgs),
    /// Give unsent messages another destination, and replay the dead letters among them
    #[command(after_help = examples!("redirect --ordering-key order-42 --routing-key order.plcaed --to-routing-key order.placed"))]
    #[command(mut_group("NewDestination", |group| group.required(true)))]
    Redirect {
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        to: NewDestination,
    },
    /// Send kept messages again, under their own ids; see `set keep-sent`
    #[command(after_help = examples!("resend --exchange orders --since 1d --to-queue analytics"))]
    Resend {
        #[command(flatten)]
        change: Change,
        /// Send them to this queue alone, with their own routing keys
        #[arg(long, value_name = "QUEUE")]
        to_queue: Option<String>,
    },
    /// Delete messages in any state, bodies and all
    #[command(after_help = examples!("erase --reference customer-7 --dry-run"))]
    Erase(Change),
    /// Print the settings that all processes share, or change one
    #[command(after_help = examples!("set", "set keep-sent 7d", "set confirm-hook off", "set vhost /"))]
    Set {
        /// The setting to change
        #[arg(requires = "value")]
        setting: Option<crate::set::Name>,
        /// For keep-sent and keep-discarded, a duration (7d; 1M is a month, 1m a minute) or off; for vhost, a name; for confirm-hook, on or off
        value: Option<String>,
        /// Only count the kept or discarded messages that the change would delete
        #[arg(long, requires = "value")]
        dry_run: bool,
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
    /// Serve web pages on which to follow messages and steer the outbox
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
    /// Serve /metrics, /healthz and /readyz on this IP address and port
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
        /// Print only its body, byte for byte, to correct it for `dead replay --body-file`
        #[arg(long)]
        body: bool,
    },
    /// Put letters back in the outbox, with their attempts reset
    #[command(after_help = examples!("dead replay --reason unroutable --dry-run", "dead replay --routing-key order.plcaed --to-routing-key order.placed", "dead replay --id order-42 --body-file corrected.json"))]
    Replay {
        #[command(flatten)]
        change: Change,
        #[command(flatten)]
        to: NewDestination,
        /// Replay the one letter that matches with this file's bytes as its body; - for standard input
        #[arg(long, value_name = "FILE")]
        body_file: Option<PathBuf>,
    },
    /// Give letters up, but keep them; this frees their ordering keys
    #[command(after_help = examples!("dead discard --id order-42-timeout"))]
    Discard(Change),
    /// List the latest 20 discards, with the time of each
    #[command(after_help = examples!("dead discards"))]
    Discards,
    /// Undo a discard: make discarded letters dead letters again, and send nothing
    #[command(after_help = examples!("dead restore --discarded-at 2030-01-31T09:00:00.123Z"))]
    Restore(Change),
    /// Delete letters, discarded or not
    #[command(after_help = examples!("dead purge --discarded --until 30d"))]
    Purge(Change),
}

/// Each part that is given replaces the messages' own.
#[derive(Args)]
pub struct NewDestination {
    /// Send them to this exchange instead
    #[arg(long, value_name = "EXCHANGE")]
    pub to_exchange: Option<String>,
    /// Send them with this routing key instead
    #[arg(long, value_name = "KEY")]
    pub to_routing_key: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").args(["exchange", "queue", "all"]).required(true)))]
pub struct PauseArgs {
    /// Sending to this exchange; "" is the default exchange
    #[arg(long)]
    pub exchange: Option<String>,
    /// The consumers of this queue
    #[arg(long)]
    pub queue: Option<String>,
    /// All sending and all consumers
    #[arg(long)]
    pub all: bool,
    /// Only count the messages that are waiting there
    #[arg(long)]
    pub dry_run: bool,
}
