//! What a check of a definitions file reports.

use std::fmt;

/// A kind of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// An exchange drops what no binding matches. Alternate and dead-letter exchanges are exempt.
    NoAlternateExchange,
    /// An alternate or dead-letter exchange is missing, or leads to no queue.
    BrokenNet,
    /// Dead letters come back to their queue with no delay; or they can come back with no reject on
    /// the way, and then RabbitMQ drops them.
    DeadLetterCycle,
    /// An exchange or a queue does not survive a restart, or deletes itself.
    NotDurable,
    /// A queue can drop messages, and has nowhere to put them.
    DropsMessages,
    /// A full queue dead-letters each message that it nacks, and so makes a copy for every retry.
    RejectPublishDlx,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NoAlternateExchange => "no-alternate-exchange",
            Self::BrokenNet => "broken-net",
            Self::DeadLetterCycle => "dead-letter-cycle",
            Self::NotDurable => "not-durable",
            Self::DropsMessages => "drops-messages",
            Self::RejectPublishDlx => "reject-publish-dlx",
        })
    }
}

/// One way in which [`Definitions`](super::Definitions) can lose a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub rule: Rule,
    /// The virtual host, if the file names one.
    pub vhost: Option<String>,
    /// The name of the exchange or queue.
    pub name: String,
    /// What is wrong, as a sentence that names it.
    pub problem: String,
    /// What to change.
    pub fix: String,
}
