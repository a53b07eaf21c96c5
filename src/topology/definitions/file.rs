//! The shape of a definitions file.

use std::ops::Deref;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::bad;
use crate::error::ConfigError;

/// The queue settings that the broker takes only as whole numbers, by their names in a policy.
pub(super) const LIMITS: [&str; 5] =
    ["message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct File {
    rabbit_version: Option<String>,
    rabbitmq_version: Option<String>,
    /// In an export of one virtual host, that virtual host's metadata.
    pub(super) metadata: Object,
    pub(super) vhosts: Section<Vhost>,
    pub(super) exchanges: Section<Resource>,
    pub(super) queues: Section<Resource>,
    pub(super) bindings: Section<Binding>,
    pub(super) policies: Section<Policy>,
    pub(super) parameters: Section<Parameter>,
    pub(super) users: Count,
    pub(super) permissions: Count,
    pub(super) topic_permissions: Count,
    pub(super) global_parameters: Count,
}

/// A list at the top of the file. One that the file lacks reads as empty.
#[derive(Debug, Deserialize)]
pub(super) struct Section<T>(Option<Vec<T>>);

impl<T> Default for Section<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Deref for Section<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.as_deref().unwrap_or_default()
    }
}

/// The length of a list that may hold secrets. It takes any JSON, so no error can quote it.
#[derive(Debug, Default)]
pub(super) struct Count(Option<usize>);

impl Count {
    pub(super) fn get(&self) -> usize {
        self.0.unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Ok(Self(Some(Value::deserialize(from)?.as_array().map_or(0, Vec::len))))
    }
}

/// An object, which Erlang sometimes exports as a list of pairs.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(super) struct Object(pub(super) Map<String, Value>);

impl Object {
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    /// Refuses a limit such as `"5000"`, as the broker does. Arguments have the `prefix` `x-`.
    fn check_limits(&self, prefix: &str, kind: &str, owner: &str) -> Result<(), ConfigError> {
        let is_limit =
            |name: &str| name.strip_prefix(prefix).is_some_and(|name| LIMITS.contains(&name));
        match self.0.iter().find(|(name, value)| is_limit(name) && !value.is_i64()) {
            Some((name, value)) => Err(bad(format!(
                "`{name}` of {kind} {owner:?} is {value}; write a whole number, with no quotes or decimal point"
            ))),
            None => Ok(()),
        }
    }
}

impl TryFrom<Value> for Object {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::Object(object) => Ok(Self(object)),
            other => serde_json::from_value::<Option<Vec<(String, Value)>>>(other)
                .map(|pairs| Self(pairs.into_iter().flatten().collect()))
                .map_err(|_| "expected an object"),
        }
    }
}

// Not derived: a shovel's parameter holds a password.
impl std::fmt::Debug for Object {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Vhost {
    pub(super) name: String,
    /// The broker's import reads `default_queue_type` only from here, not from beside `name`.
    #[serde(default)]
    pub(super) metadata: Object,
}

/// An exchange or a queue.
#[derive(Debug, Deserialize)]
pub(super) struct Resource {
    pub(super) name: String,
    pub(super) vhost: Option<String>,
    /// An exchange's type. Some exports give queues a `type` too, which the broker's import ignores.
    #[serde(rename = "type", default)]
    pub(super) exchange_type: String,
    #[serde(default = "yes")]
    pub(super) durable: bool,
    #[serde(default)]
    pub(super) auto_delete: bool,
    #[serde(default)]
    pub(super) internal: bool,
    #[serde(default)]
    pub(super) arguments: Object,
}

fn yes() -> bool {
    true
}

impl Resource {
    /// Whether only the broker may declare this name. Its import skips such entries.
    pub(super) fn is_reserved(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("amq.")
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Binding {
    pub(super) vhost: Option<String>,
    pub(super) source: String,
    pub(super) destination: String,
    destination_type: Option<String>,
    #[serde(default)]
    pub(super) routing_key: String,
    #[serde(default)]
    pub(super) arguments: Object,
}

impl Binding {
    pub(super) fn is_to_queue(&self) -> bool {
        self.destination_type.as_deref() != Some("exchange")
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Policy {
    pub(super) vhost: Option<String>,
    #[serde(default)]
    pub(super) name: String,
    pub(super) pattern: String,
    #[serde(rename = "apply-to")]
    pub(super) apply_to: Option<String>,
    #[serde(default)]
    pub(super) priority: i64,
    pub(super) definition: Object,
}

#[derive(Deserialize)]
pub(super) struct Parameter {
    vhost: Option<String>,
    component: String,
    name: String,
    value: Value,
}

impl Parameter {
    fn to_policy(&self) -> Result<Policy, ConfigError> {
        let name = &self.name;
        let policy: Policy = Object::try_from(self.value.clone())
            .ok()
            .and_then(|object| serde_json::from_value(object.0.into()).ok())
            .ok_or_else(|| bad(format!("operator policy {name:?} is malformed")))?;
        policy.definition.check_limits("", "operator policy", name)?;
        Ok(Policy { name: name.clone(), vhost: self.vhost.clone(), ..policy })
    }
}

impl std::fmt::Debug for Parameter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Parameter").field(&self.name).finish()
    }
}

impl File {
    pub(super) fn parse(json: &str) -> Result<Self, ConfigError> {
        // serde would also take an array of the fields, and would quote a lone string.
        if !json.trim_start().starts_with('{') {
            return Err(bad("it is not JSON as RabbitMQ exports it, which begins with {"));
        }
        let file: Self = serde_json::from_str(json).map_err(|error| {
            if error.is_data() { bad(error) } else { bad(format!("it is not JSON: {error}")) }
        })?;
        file.check_entries()?;
        Ok(file)
    }

    fn check_entries(&self) -> Result<(), ConfigError> {
        let has_a_section = self.exchanges.0.is_some()
            || self.queues.0.is_some()
            || self.bindings.0.is_some()
            || self.policies.0.is_some()
            || self.vhosts.0.is_some()
            || self.users.0.is_some();
        if !has_a_section {
            return Err(bad("it has no exchanges, queues or bindings"));
        }
        if self.queues.iter().any(|queue| queue.name.is_empty()) {
            return Err(bad("a queue has an empty `name`"));
        }
        let lacks_type =
            |exchange: &&Resource| exchange.exchange_type.is_empty() && !exchange.is_reserved();
        if let Some(Resource { name, .. }) = self.exchanges.iter().find(lacks_type) {
            return Err(bad(format!("exchange {name:?} has no `type`, such as \"topic\"")));
        }
        for queue in self.queues.iter() {
            queue.arguments.check_limits("x-", "queue", &queue.name)?;
        }
        for policy in self.policies.iter() {
            policy.definition.check_limits("", "policy", &policy.name)?;
        }
        Ok(())
    }

    /// From RabbitMQ 4 on, which is assumed of a file that does not say.
    pub(super) fn limits_deliveries_by_default(&self) -> bool {
        let version = self.rabbitmq_version.as_ref().or(self.rabbit_version.as_ref());
        version.is_none_or(|version| !version.starts_with("3."))
    }

    /// The operator policies of every virtual host, which a file keeps among its parameters.
    pub(super) fn operator_policies(&self) -> Result<Vec<Policy>, ConfigError> {
        let parameters = self.parameters.iter();
        let policies = parameters.filter(|parameter| parameter.component == "operator_policy");
        policies.map(Parameter::to_policy).collect()
    }
}
