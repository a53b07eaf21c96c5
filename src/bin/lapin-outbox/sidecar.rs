//! Builds what `relay` runs, from its flags and its file. Nothing here starts any work.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use lapin_outbox::dashboard::Access;
use lapin_outbox::{
    Archiver, Broker, Database, Outbox, PublisherBuilder, ReliablePublisher, RetryPolicy, Topology,
};

use crate::args::RelayArgs;
use crate::config::{Config, Period, Rule, Secret};

/// The library's defaults, for a flag or a file that gives only one of a pair.
const RETRY_WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];
const WINDOW: [usize; 2] = [4096, 32 << 20];

pub struct Sidecar<DB: Database> {
    pub publisher: PublisherBuilder<DB>,
    pub archivers: Vec<Archiver<DB>>,
    pub metrics: Option<SocketAddr>,
    pub dashboard: Option<(SocketAddr, Access)>,
}

impl<DB: Database> Sidecar<DB> {
    pub fn new(
        outbox: &Outbox<DB>,
        broker: &Broker,
        args: &RelayArgs,
        config: &Config,
    ) -> Result<Self> {
        let topology = match &config.definitions {
            Some(file) => {
                let read = crate::topology::read(&config.resolve(file));
                config.at(
                    file.span(),
                    read.and_then(|read| crate::topology::to_declare(&read, broker)),
                )?
            }
            None => Topology::new(),
        };
        let archivers = config.archive.iter().map(|archive| {
            let archiver =
                Archiver::new(outbox.clone(), broker.clone(), &archive.queue.get_ref().0);
            let archiver = archiver.with_topology(topology.clone());
            archive.prefetch.map(u16::from).into_iter().fold(archiver, Archiver::with_prefetch)
        });
        let dashboard = config.dashboard.as_ref().map(|dashboard| {
            let in_file =
                dashboard.password.as_ref().map(|Secret::Text(password)| password.clone());
            let password = args.dashboard_password.clone().filter(|password| !password.is_empty());
            let address = *dashboard.listen.get_ref();
            let access = crate::dashboard::access(address, password.or(in_file));
            config.at(dashboard.listen.span(), access.map(|access| (address, access)))
        });
        let builder =
            ReliablePublisher::builder(outbox.clone(), broker.clone()).topology(topology.clone());
        Ok(Self {
            publisher: with_retries(with_limits(builder, config), args, config),
            archivers: archivers.collect(),
            metrics: args.metrics_addr.or(config.metrics.as_ref().map(|metrics| metrics.listen)),
            dashboard: dashboard.transpose()?,
        })
    }
}

fn with_limits<DB: Database>(
    builder: PublisherBuilder<DB>,
    config: &Config,
) -> PublisherBuilder<DB> {
    let builder = config.lease.iter().fold(builder, |builder, lease| builder.lease(lease.0));
    let builder = config
        .confirm_timeout
        .iter()
        .fold(builder, |builder, wait| builder.confirm_timeout(wait.0));
    config.window.iter().fold(builder, |builder, window| {
        let bytes = window.bytes.map_or(WINDOW[1], |bytes| bytes.get() as usize);
        builder
            .window(window.messages.as_ref().map_or(WINDOW[0], |most| most.get_ref().get()), bytes)
    })
}

/// What a more specific policy leaves out is as in the general one.
fn with_retries<DB: Database>(
    builder: PublisherBuilder<DB>,
    args: &RelayArgs,
    config: &Config,
) -> PublisherBuilder<DB> {
    let or = |period: Option<Period>, otherwise| period.map_or(otherwise, |period| period.0);
    let limited = |policy, most: Option<NonZeroU32>| {
        most.map(u32::from).into_iter().fold(policy, RetryPolicy::with_max_attempts)
    };
    let initial = args.retry_initial.unwrap_or(or(config.retry.initial, RETRY_WAITS[0]));
    let max = args.retry_max.unwrap_or(or(config.retry.max, RETRY_WAITS[1]));
    let max_attempts = args.max_attempts.or(config.retry.max_attempts);
    let policy_of = |rule: &Rule| match &rule.delays {
        Some(delays) => {
            limited(RetryPolicy::ladder(delays.iter().map(|delay| delay.0)), rule.max_attempts)
        }
        None => limited(
            RetryPolicy::exponential(or(rule.initial, initial), or(rule.max, max)),
            rule.max_attempts.or(max_attempts),
        ),
    };
    let builder =
        builder.retry_policy(limited(RetryPolicy::exponential(initial, max), max_attempts));
    config.retry.rules.iter().map(|rule| rule.get_ref()).fold(builder, |builder, rule| match &rule
        .routing_key
    {
        Some(key) => {
            builder.retry_policy_for_destination(&rule.exchange.0, &key.0, policy_of(rule))
        }
        None => builder.retry_policy_for_exchange(&rule.exchange.0, policy_of(rule)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_relay_retries_as_the_library_does_by_default() {
        assert_eq!(
            RetryPolicy::exponential(RETRY_WAITS[0], RETRY_WAITS[1]),
            RetryPolicy::default()
        );
    }
}
