//! What each virtual host holds once the broker has imported a file.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::bad;
use super::file::{Binding, File, Object, Policy, Resource};
use crate::error::ConfigError;

/// The entries of one virtual host that the broker's import keeps, in the file's order.
#[derive(Default)]
pub(super) struct VirtualHost<'a> {
    pub(super) exchanges: Vec<&'a Resource>,
    pub(super) queues: Vec<&'a Resource>,
    pub(super) bindings: Vec<&'a Binding>,
    pub(super) policies: Vec<&'a Policy>,
    pub(super) operator_policies: Vec<&'a Policy>,
    metadata: Option<&'a Object>,
}

impl<'a> VirtualHost<'a> {
    /// The exchanges, queues and bindings that name the virtual host `name`, or name none.
    pub(super) fn to_declare(file: &'a File, name: &str) -> Self {
        let is_here = |vhost: &Option<String>| vhost.as_deref().is_none_or(|vhost| vhost == name);
        let listed = file.vhosts.iter().find(|vhost| vhost.name == name);
        let mut host = Self {
            exchanges: file.exchanges.iter().filter(|entry| is_here(&entry.vhost)).collect(),
            queues: file.queues.iter().filter(|entry| is_here(&entry.vhost)).collect(),
            bindings: file.bindings.iter().filter(|entry| is_here(&entry.vhost)).collect(),
            // An import into one virtual host leaves its default queue type as it is.
            metadata: listed.map(|vhost| &vhost.metadata),
            ..Self::default()
        };
        host.remove_skipped_entries();
        host
    }

    /// Every virtual host of the file, by name. `None` is the only one of a file that names none.
    pub(super) fn all(
        file: &'a File,
        operator_policies: &'a [Policy],
    ) -> Result<BTreeMap<Option<&'a str>, Self>, ConfigError> {
        let mut names = names_in_use(file);
        names.extend(file.vhosts.iter().map(|vhost| &*vhost.name));
        let home = |vhost: &'a Option<String>, entry: &str| match (vhost, names.len()) {
            // An export of one virtual host may name it on its policies alone.
            (_, 0) => Ok(None),
            (Some(vhost), _) => Ok(Some(&**vhost)),
            (None, 1) => Ok(names.first().copied()),
            (None, _) => Err(bad(format!(
                "{entry:?} has no `vhost`, and the file has several virtual hosts"
            ))),
        };
        let mut hosts = BTreeMap::<_, Self>::new();
        for entry in file.exchanges.iter() {
            hosts.entry(home(&entry.vhost, &entry.name)?).or_default().exchanges.push(entry);
        }
        for entry in file.queues.iter() {
            hosts.entry(home(&entry.vhost, &entry.name)?).or_default().queues.push(entry);
        }
        for entry in file.bindings.iter() {
            hosts.entry(home(&entry.vhost, &entry.destination)?).or_default().bindings.push(entry);
        }
        for entry in file.policies.iter() {
            hosts.entry(home(&entry.vhost, &entry.name)?).or_default().policies.push(entry);
        }
        for entry in operator_policies {
            let host = hosts.entry(home(&entry.vhost, &entry.name)?).or_default();
            host.operator_policies.push(entry);
        }
        for vhost in file.vhosts.iter() {
            hosts.entry(Some(&vhost.name)).or_default().metadata = Some(&vhost.metadata);
        }
        for host in hosts.values_mut() {
            host.metadata.get_or_insert(&file.metadata);
            host.remove_skipped_entries();
        }
        Ok(hosts)
    }

    /// Of two exchanges or queues with one name the import keeps the first, and of two policies the
    /// last. It skips reserved names, and the default exchange takes no bindings.
    fn remove_skipped_entries(&mut self) {
        for resources in [&mut self.exchanges, &mut self.queues] {
            let mut seen = HashSet::new();
            resources.retain(|&resource| !resource.is_reserved() && seen.insert(&resource.name));
        }
        for policies in [&mut self.policies, &mut self.operator_policies] {
            let mut seen = HashSet::new();
            policies.reverse();
            policies.retain(|&policy| seen.insert(&policy.name));
            policies.reverse();
        }
        self.bindings.retain(|binding| !binding.source.is_empty());
    }

    /// The type that the import gives `queue`, or `None` if the file leaves that to the broker.
    pub(super) fn queue_type(&self, queue: &'a Resource) -> Option<&'a str> {
        // RabbitMQ exports a type that is not set as this word.
        let is_set = |kind: &&str| !matches!(*kind, "" | "undefined");
        if let Some(kind) = queue.arguments.text("x-queue-type") {
            return Some(kind).filter(is_set);
        }
        let default = self.metadata?.text("default_queue_type").filter(is_set)?;
        // Only a classic queue can be transient or delete itself.
        Some(if queue.durable && !queue.auto_delete { default } else { "classic" })
    }
}

/// The virtual hosts that the file's exchanges, queues and bindings name.
pub(super) fn names_in_use(file: &File) -> BTreeSet<&str> {
    let resources = file.exchanges.iter().chain(file.queues.iter()).map(|entry| &entry.vhost);
    let bindings = file.bindings.iter().map(|entry| &entry.vhost);
    resources.chain(bindings).filter_map(Option::as_deref).collect()
}
