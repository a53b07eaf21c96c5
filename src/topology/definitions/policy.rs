//! What an exchange or a queue is set to, once its policies apply.

use fancy_regex::Regex;
use serde_json::Value;

use super::bad;
use super::file::{LIMITS, Object, Policy};
use crate::error::ConfigError;

/// The policies, or the operator policies, of one virtual host, with the highest priority first.
pub(super) struct Policies<'a>(Vec<(Regex, &'a Policy)>);

impl<'a> Policies<'a> {
    pub(super) fn new(policies: &[&'a Policy]) -> Result<Self, ConfigError> {
        let compiled = policies.iter().map(|&policy| match Regex::new(&policy.pattern) {
            Ok(pattern) => Ok((pattern, policy)),
            Err(error) => Err(bad_pattern(policy, &error)),
        });
        let mut compiled = compiled.collect::<Result<Vec<_>, _>>()?;
        compiled.sort_by_key(|(_, policy)| std::cmp::Reverse(policy.priority));
        Ok(Self(compiled))
    }

    /// Policies do not add up: only one applies. `queue_type` is `None` for an exchange.
    pub(super) fn find(
        &self,
        name: &str,
        queue_type: Option<&str>,
    ) -> Result<Option<&'a Policy>, ConfigError> {
        for (pattern, policy) in &self.0 {
            let applies = matches!(
                (policy.apply_to.as_deref().unwrap_or("all"), queue_type),
                ("all", _)
                    | ("exchanges", None)
                    | ("queues", Some(_))
                    | ("classic_queues", Some("classic"))
                    | ("quorum_queues", Some("quorum"))
                    | ("streams", Some("stream"))
            );
            if applies
                && policy.definition.0.keys().all(|key| supports(queue_type, key))
                && pattern.is_match(name).map_err(|error| bad_pattern(policy, &error))?
            {
                return Ok(Some(policy));
            }
        }
        Ok(None)
    }
}

fn bad_pattern(policy: &Policy, error: &fancy_regex::Error) -> ConfigError {
    bad(format!("the pattern of policy {:?}: {error}", policy.name))
}

/// RabbitMQ passes over a whole policy that has one key which the queue's type does not support.
fn supports(queue_type: Option<&str>, key: &str) -> bool {
    let supported_by: &[&str] = match key {
        "max-age" | "stream-max-segment-size-bytes" | "initial-cluster-size" => &["stream"],
        "max-priority" | "queue-mode" | "queue-master-locator" => &["classic"],
        _ if key.starts_with("ha-") => &["classic"],
        "delivery-limit"
        | "dead-letter-strategy"
        | "max-in-memory-length"
        | "max-in-memory-bytes"
        | "target-group-size" => &["quorum"],
        "expires"
        | "message-ttl"
        | "dead-letter-exchange"
        | "dead-letter-routing-key"
        | "max-length"
        | "overflow" => &["classic", "quorum"],
        _ => return true,
    };
    queue_type.is_none_or(|queue_type| supported_by.contains(&queue_type))
}

/// The three sources of an exchange's or a queue's settings. A setting is asked for by its name in
/// a policy, which lacks the `x-` of a queue's argument.
pub(super) struct Settings<'a> {
    /// `None` for an exchange that the broker declares itself.
    pub(super) arguments: Option<&'a Object>,
    pub(super) policy: Option<&'a Policy>,
    pub(super) operator_policy: Option<&'a Policy>,
    /// `None` for an exchange.
    pub(super) queue_type: Option<&'a str>,
}

impl<'a> Settings<'a> {
    /// The setting in the arguments, the operator policy and the policy, in that order.
    fn values(&self, name: &str) -> [Option<&'a Value>; 3] {
        let prefix = if self.queue_type.is_some() { "x-" } else { "" };
        let in_policy = |policy: Option<&'a Policy>| policy?.definition.0.get(name);
        let argument = self.arguments.and_then(|all| all.0.get(&format!("{prefix}{name}")));
        [argument, in_policy(self.operator_policy), in_policy(self.policy)]
    }

    /// An operator policy beats a policy. An argument beats both, except for the overflow of a
    /// quorum queue.
    pub(super) fn text(&self, name: &str) -> Option<&'a str> {
        let [argument, operator_policy, policy] = self.values(name);
        let policy = operator_policy.or(policy);
        let policy_wins = (self.queue_type, name) == (Some("quorum"), "overflow");
        if policy_wins { policy.or(argument) } else { argument.or(policy) }?.as_str()
    }

    /// The lowest limit holds, wherever it is set. A negative limit means none, and gives way to
    /// any other.
    pub(super) fn limit(&self, name: &str) -> Option<i64> {
        debug_assert!(LIMITS.contains(&name));
        let limits = self.values(name).into_iter().flatten().filter_map(Value::as_i64);
        limits.min_by_key(|limit| (*limit < 0, *limit))
    }
}
