//! RabbitMQ's own definitions file.

mod check;
mod file;
mod finding;
mod import;
mod model;
mod policy;
mod routes;
mod trie;

pub use finding::{Finding, Rule};

use super::{Arguments, Binding, Declaration, Exchange, Queue, Topology};
use crate::error::ConfigError;
use crate::message::HeaderValue;
use file::{File, Object, Resource};
use import::VirtualHost;
use model::Model;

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

    /// The ways in which it can lose a message, given its policies, operator policies and default
    /// queue types. It needs no server.
    pub fn check(&self) -> Result<Vec<Finding>, ConfigError> {
        let mut findings = Vec::new();
        let operator_policies = self.0.operator_policies()?;
        for (name, host) in VirtualHost::all(&self.0, &operator_policies)? {
            let model = Model::new(&host, self.0.limits_deliveries_by_default())?;
            findings.extend(check::check(name, &model));
        }
        Ok(findings)
    }

    /// Its exchanges, queues and bindings for one virtual host, as the broker's import would create
    /// them. Those that name no virtual host are for any.
    pub fn topology(&self, vhost: &str) -> Result<Topology, ConfigError> {
        let host = VirtualHost::to_declare(&self.0, vhost);
        let mut topology = Topology::new();
        for exchange in &host.exchanges {
            let plain = Exchange::new("", &exchange.exchange_type);
            let declaration = declaration(exchange)?;
            topology.exchanges.push(Exchange { declaration, internal: exchange.internal, ..plain });
        }
        for queue in &host.queues {
            let mut declaration = declaration(queue)?;
            if let Some(kind) = host.queue_type(queue) {
                declaration.arguments.insert("x-queue-type".into(), HeaderValue::from(kind).0);
            }
            topology.queues.push(Queue::declared(declaration));
        }
        for binding in &host.bindings {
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
            (file.users.get(), "user", "users"),
            (file.permissions.get() + file.topic_permissions.get(), "permission", "permissions"),
            (
                file.vhosts.iter().filter(|one| one.name != vhost).count(),
                "virtual host",
                "virtual hosts",
            ),
            (file.policies.len(), "policy", "policies"),
            (file.parameters.len() + file.global_parameters.get(), "parameter", "parameters"),
        ];
        let kinds = kinds.into_iter().filter(|(count, ..)| *count > 0);
        let kinds = kinds.map(|(n, one, many)| format!("{n} {}", if n == 1 { one } else { many }));
        let others = import::names_in_use(file).into_iter().filter(|other| *other != vhost);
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
