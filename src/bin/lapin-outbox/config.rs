//! The file of `relay --config`. `examples/sidecar.toml` describes every key.
//!
//! Everything in it is checked before anything starts, even what a flag overrides. An error names
//! its line, but never quotes it, since the line may hold a password.

use std::fmt::Display;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use lapin_outbox::{Broker, SqlOutbox};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::args::Target;
use crate::open::{self, WrongCall};

/// Far more than any list of policies needs.
const LARGEST_FILE_MIB: u64 = 4;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    database_url: Option<Spanned<Secret>>,
    name: Option<Spanned<String>>,
    broker: BrokerKeys,
    pub definitions: Option<Spanned<FilePath>>,
    pub lease: Option<Timeout>,
    pub confirm_timeout: Option<Timeout>,
    pub window: Option<Window>,
    pub retry: Retry,
    pub archive: Vec<Archive>,
    pub metrics: Option<Metrics>,
    pub dashboard: Option<Dashboard>,
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    text: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BrokerKeys {
    urls: Option<Spanned<Urls>>,
    ca: Option<Spanned<FilePath>>,
    cert: Option<Spanned<FilePath>>,
    key: Option<Spanned<FilePath>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "write a URL in quotes, or a list of them")]
enum Urls {
    One(String),
    Several(Vec<String>),
}

/// Text that an error must not repeat, as serde's would if it had the wrong type.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write this value in quotes")]
pub enum Secret {
    Text(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub messages: Option<Spanned<NonZeroUsize>>,
    pub bytes: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    pub max_attempts: Option<NonZeroU32>,
    pub initial: Option<Period>,
    pub max: Option<Period>,
    #[serde(rename = "for")]
    pub rules: Vec<Spanned<Rule>>,
}

/// The retry policy of one exchange, or of one routing key on it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub exchange: Name,
    pub routing_key: Option<Name>,
    pub max_attempts: Option<NonZeroU32>,
    pub initial: Option<Period>,
    pub max: Option<Period>,
    pub delays: Option<Vec<Period>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub queue: Spanned<Name>,
    pub prefetch: Option<NonZeroU16>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub listen: SocketAddr,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dashboard {
    pub listen: Spanned<SocketAddr>,
    pub password: Option<Secret>,
}

#[derive(Clone, Copy)]
pub struct Period(pub Duration);

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let parsed =
            String::deserialize(from).ok().and_then(|text| humantime::parse_duration(&text).ok());
        parsed.map(Self).ok_or(D::Error::custom("write a duration in quotes, like \"30s\""))
    }
}

/// A period in the range that `PublisherBuilder` takes for a lease and a confirm.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Period")]
pub struct Timeout(pub Duration);

impl TryFrom<Period> for Timeout {
    type Error = &'static str;

    fn try_from(Period(period): Period) -> Result<Self, Self::Error> {
        let sensible = Duration::from_millis(100)..=Duration::from_hours(1);
        sensible.contains(&period).then_some(Self(period)).ok_or("it must be from 100 ms to 1 hour")
    }
}

/// The name of an exchange or a queue, or a routing key.
#[derive(PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let fits = lapin_outbox::lapin::types::ShortString::try_new(name.as_str()).is_ok();
        fits.then_some(Self(name)).ok_or("a name must be at most 255 bytes, with no NUL")
    }
}

/// serde quotes a value that has the wrong type, which may be a URL with its password.
fn without_the_value(complaint: &str) -> String {
    match complaint.rsplit_once(", expected ").filter(|_| complaint.starts_with("invalid type")) {
        Some((_, expected)) if expected.starts_with("struct") => "expected a [table]".to_owned(),
        Some((_, expected)) => format!("expected {expected}"),
        None => complaint.to_owned(),
    }
}

/// A file's path. Errors quote it, so a key that was pasted in its place is refused first.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct FilePath(String);

impl TryFrom<String> for FilePath {
    type Error = &'static str;

    fn try_from(path: String) -> Result<Self, Self::Error> {
        (!path.contains("-----BEGIN"))
            .then_some(Self(path))
            .ok_or("give the file's path, not its text")
    }
}

impl Config {
    /// Reads the file, and gives `target` what the flags and the environment have left out.
    pub fn load(path: &Path, target: &mut Target) -> Result<Self> {
        let text = crate::input::read_text(path, LARGEST_FILE_MIB)
            .map_err(|error| WrongCall::new(format!("{error:#}")))?;
        let parsed = toml::from_str::<Self>(&text);
        let source = Self { path: path.to_owned(), text, ..Self::default() };
        let config = source.at(
            parsed.as_ref().err().and_then(toml::de::Error::span).unwrap_or_default(),
            parsed.map_err(|error| without_the_value(error.message())),
        )?;
        let config = Self { path: source.path, text: source.text, ..config };
        config.check_values()?;
        config.fill(target)?;
        Ok(config)
    }

    /// Blames an error on the line where `span` begins.
    pub fn at<T>(&self, span: Range<usize>, outcome: Result<T, impl Display>) -> Result<T> {
        outcome.map_err(|why| {
            let line = 1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
            WrongCall::new(format!("{:?}, line {line}: {why:#}", self.path)).into()
        })
    }

    /// A path in the file is relative to the file.
    pub fn resolve(&self, path: &Spanned<FilePath>) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(&path.get_ref().0)
    }

    fn check_values(&self) -> Result<()> {
        let mut covered = std::collections::HashSet::new();
        for spanned in &self.retry.rules {
            let rule = spanned.get_ref();
            let mut check = || {
                let is_first = covered.insert((&rule.exchange, &rule.routing_key));
                ensure!(is_first, "an earlier policy has the same exchange and routing key");
                let doubles = rule.initial.or(rule.max).is_some();
                ensure!(
                    rule.delays.is_none() || !doubles,
                    "give `delays`, or `initial` and `max`, not both"
                );
                Ok(())
            };
            self.at(spanned.span(), check())?;
        }
        if let Some(archive) =
            self.archive.iter().find(|archive| archive.queue.get_ref().0.is_empty())
        {
            return self.at(archive.queue.span(), Err("a queue's name cannot be empty"));
        }
        let messages = self.window.as_ref().and_then(|window| window.messages.as_ref());
        match messages.filter(|messages| messages.get_ref().get() > 1_000_000) {
            Some(messages) => self.at(messages.span(), Err("`messages` must be at most 1,000,000")),
            None => Ok(()),
        }
    }

    fn fill(&self, target: &mut Target) -> Result<()> {
        if let Some(url) = &self.database_url {
            let Secret::Text(text) = url.get_ref();
            self.at(url.span(), open::check_database_url(text))?;
            target.database_url.get_or_insert(text.clone());
        }
        if let Some(name) = &self.name {
            self.at(name.span(), SqlOutbox::sqlite().with_name(name.get_ref()))?;
            target.name.get_or_insert(name.get_ref().clone());
        }
        let BrokerKeys { urls, ca, cert, key } = &self.broker;
        // Certificates can be checked without the real URLs, which may be in the environment.
        let mut broker = Broker::url("amqps://localhost")?;
        if let Some(urls) = urls {
            let joined = match urls.get_ref() {
                Urls::One(url) => url.clone(),
                Urls::Several(urls) => urls.join(" "),
            };
            broker = self.at(urls.span(), Broker::urls(joined.split_whitespace()))?;
            target.amqp_url.get_or_insert(joined);
        }
        if let Some(ca) = ca {
            self.at(ca.span(), open::with_ca(broker.clone(), &self.resolve(ca)))?;
            target.amqp_ca.get_or_insert(self.resolve(ca));
        }
        let key_path = key.as_ref().map(|key| self.resolve(key));
        match (cert, key) {
            (Some(cert), _) => {
                let path = self.resolve(cert);
                self.at(cert.span(), open::read(&path))?;
                let checked = open::with_certificate(broker, &path, key_path.as_deref());
                self.at(key.as_ref().unwrap_or(cert).span(), checked)?;
                // A key belongs to its certificate, so it never goes with one from a flag.
                if target.amqp_cert.is_none() {
                    (target.amqp_cert, target.amqp_key) =
                        (Some(path), target.amqp_key.take().or(key_path));
                }
                Ok(())
            }
            (None, Some(key)) => self.at(key.span(), Err("a `key` needs a `cert`")),
            (None, None) => Ok(()),
        }
    }
}
