//! RabbitMQ's own definitions file.

mod check;
mod file;
mod policy;
mod routes;

use std::collections::BTreeSet;

pub use check::{Finding, Rule};

use super::{Arguments, Binding, Declaration, Exchange, Queue, Topology};
use crate::error::ConfigError;
use crate::message::HeaderValue;
use file::{File, Object, Resource};

/// A definitions file, as RabbitMQ 3 and 4 export it for the whole broker or one virtual host. It
/// keeps nothing of the file's users but their number.
///
/// ```
/// use lapin_outbox::definitions::{Definitions, Rule};
///
/// let file = r#"{"exchanges": [{"name": "orders", "type": "topic", "durable": true}]}"#;
/// let findings = Definitions::parse(file)?.check()?;
/// assert_eq!(findings[0].rule, Rule::NoAlternateExchange);
/// # Ok::<(), lapin_outbox::ConfigError>(())
/// ```
#[derive(Debug)]
pub struct Definitions(File);

fn bad(why: impl std::fmt::Display) -> ConfigError {
    ConfigError::BadDefinitions(crate::util::text::clean(why))
}

impl Definitions {
    /// Reads the file's JSON, with or without a BOM.
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        File::parse(json.trim_start_matches('\u{feff}')).map(Self)
    }

    /// The ways in which it can lose a message, given its policies. It needs no server.
    pub fn check(&self) -> Result<Vec<Finding>, ConfigError> {
        let mut findings = Vec::new();
        for (vhost, host) in self.0.by_vhost() {
            findings.extend(check::check(&routes::Map::new(&self.0, vhost, &host)?));
        }
        Ok(findings)
    }

    /// Its exchanges, queues and bindings for one virtual host, exactly as it has them. Those that
    /// name no virtual host are for any.
    pub fn topology(&self, vhost: &str) -> Result<Topology, ConfigError> {
        let here = |named: &Option<String>| named.as_deref().is_none_or(|named| named == vhost);
        let mut topology = Topology::new();
        // The broker makes its own, and refuses to have them declared.
        for exchange in self.0.exchanges.iter().filter(|one| here(&one.vhost) && !one.is_built_in())
        {
            let kind = exchange.kind.as_deref().unwrap_or("direct");
            let plain = Exchange::new("", kind);
            let declaration = declaration(exchange)?;
            topology.exchanges.push(Exchange { declaration, internal: exchange.internal, ..plain });
        }
        for queue in self.0.queues.iter().filter(|one| here(&one.vhost)) {
            let mut declaration = declaration(queue)?;
            if let Some(kind) = queue.queue_type() {
                declaration.arguments.insert("x-queue-type".into(), HeaderValue::from(kind).0);
            }
            topology.queues.push(Queue::declared(declaration));
        }
        for binding in
            self.0.bindings.iter().filter(|one| here(&one.vhost) && !one.source.is_empty())
        {
            topology.bindings.push(Binding {
                source: binding.source.clone(),
                destination: binding.destination.clone(),
                to_queue: binding.is_to_queue(),
                routing_key: binding.routing_key.clone(),
                arguments: arguments(&binding.arguments)?,
            });
        }
        Ok(topology)
    }

    /// What [`topology`](Self::topology) leaves out, because AMQP cannot declare it or it is for
    /// another virtual host: a phrase such as `2 policies` for each kind.
    pub fn left_out(&self, vhost: &str) -> Vec<String> {
        let file = &self.0;
        let kinds = [
            (file.users.0, "user", "users"),
            (file.permissions.0 + file.topic_permissions.0, "permission", "permissions"),
            (
                file.vhosts.iter().filter(|one| one.name != vhost).count(),
                "virtual host",
                "virtual hosts",
            ),
            (file.policies.len(), "policy", "policies"),
            (file.parameters.len() + file.global_parameters.0, "parameter", "parameters"),
        ];
        let kinds = kinds.into_iter().filter(|(count, ..)| *count > 0);
        let kinds = kinds.map(|(n, one, many)| format!("{n} {}", if n == 1 { one } else { many }));
        let others: BTreeSet<_> = file.by_vhost().into_keys().flatten().collect();
        let others = others.into_iter().filter(|other| *other != vhost);
        kinds.chain(others.map(|other| format!("everything in virtual host {other:?}"))).collect()
    }
}

fn declaration(resource: &Resource) -> Result<Declaration, ConfigError> {
    let Resource { ref name, durable, auto_delete, .. } = *resource;
    Ok(Declaration {
        name: name.clone(),
        durable,
        auto_delete,
        arguments: arguments(&resource.arguments)?,
    })
}

fn arguments(object: &Object) -> Result<Arguments, ConfigError> {
    let fields = object.0.iter().map(|(name, value)| {
        Ok((name.clone(), HeaderValue::try_from(value.clone()).map_err(bad)?.0))
    });
    fields.collect()
}
