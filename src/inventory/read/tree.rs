//! Inventories that are a tree of groups: Ansible's YAML format, and the JSON of `ansible-inventory --list`.

use std::sync::Arc;

use super::listing::{ALL, GroupId, Listing};
use crate::diagnostic::{Diagnostic, nearest};
use crate::inventory::node::{Data, Map, Node, Origin};

pub fn dynamic_inventory(origin: &Origin) -> Diagnostic {
    origin
        .error("this is a dynamic inventory, which etcdform does not run")
        .hint(format!("run `ansible-inventory -i {} --list > inventory.json`, and pass that file", origin.file))
}

/// `json` allows the lists of names that only `ansible-inventory --list` and inventory scripts write.
pub fn read(document: &Node, json: bool, listing: &mut Listing) {
    let mut reader = Reader { listing, json };
    let Some(groups) = reader.mapping(document, "an inventory", "start with a group's name, such as `etcd:`") else {
        return;
    };
    if let Some(plugin) = groups.get("plugin").filter(|plugin| plugin.scalar().is_some()) {
        return listing.errors.push(dynamic_inventory(&plugin.origin));
    }
    for (name, body) in groups.iter().filter(|(name, _)| name.as_ref() != "_meta") {
        reader.group(name, body);
    }
    if let Some(hostvars) = groups.get("_meta").and_then(Node::as_map).and_then(|meta| meta.get("hostvars")) {
        reader.hostvars(hostvars);
    }
}

struct Reader<'a> {
    listing: &'a mut Listing,
    json: bool,
}

impl Reader<'_> {
    /// `None` for an empty value, which is allowed everywhere, and for a wrong one, which is reported.
    fn mapping<'n>(&mut self, node: &'n Node, what: &str, hint: &str) -> Option<&'n Arc<Map>> {
        if node.as_map().is_none() && !node.is_null() {
            let error = node.origin.error(format!("{what} must be a mapping, not {}", node.kind()));
            self.listing.errors.push(error.hint(hint));
        }
        node.as_map()
    }

    fn group(&mut self, name: &str, body: &Node) -> GroupId {
        let group = self.listing.group(name, &body.origin);
        if self.json && matches!(body.data, Data::List(_)) {
            self.hosts(group, body);
            return group;
        }
        let hint = "a group holds `hosts:`, `vars:` and `children:`; variables go under `vars:`";
        let Some(sections) = self.mapping(body, &format!("the group `{name}`"), hint) else { return group };
        for (key, section) in sections.iter() {
            match key.as_ref() {
                "hosts" => self.hosts(group, section),
                "children" => self.children(group, section),
                "vars" => {
                    let vars = self.mapping(section, "`vars`", "write one `name: value` a line");
                    for (name, value) in vars.into_iter().flat_map(|vars| vars.iter()) {
                        self.listing.set_group_var(group, name.clone(), value.clone());
                    }
                }
                // Ansible only warns, but a host or setting that is silently dropped could cost a member.
                _ => {
                    let hint = match nearest(key, ["hosts", "vars", "children"]) {
                        Some(meant) => format!("did you mean `{meant}`?"),
                        None => "indent it under `hosts:`, `vars:` or `children:`".to_owned(),
                    };
                    let error = section.origin.error(format!("`{key}` does not belong directly in the group `{name}`"));
                    self.listing.errors.push(error.hint(hint));
                }
            }
        }
        group
    }

    /// The names in a section that is a single name or, in JSON, a list of them.
    fn names<'n>(&mut self, section: &'n Node) -> Option<Vec<(String, &'n Origin)>> {
        let items = match &section.data {
            Data::Text(name) if !name.contains(char::is_whitespace) => std::slice::from_ref(section),
            Data::List(items) if self.json || items.is_empty() => items,
            _ => return None,
        };
        items.iter().map(|item| Some((item.scalar()?, &item.origin))).collect()
    }

    fn hosts(&mut self, group: GroupId, section: &Node) {
        if let Some(names) = self.names(section) {
            return names.into_iter().for_each(|(name, origin)| self.listing.add_hosts(group, &name, origin, None));
        }
        let hosts = self.mapping(section, "`hosts`", "write each host on its own line as `name:`, with no dash");
        for (entry, body) in hosts.into_iter().flat_map(|hosts| hosts.iter()) {
            let hint = "put its variables below it, such as `ansible_host: 192.0.2.1`";
            let blank = matches!(&body.data, Data::Text(text) if text.is_empty());
            let vars = if blank { None } else { self.mapping(body, &format!("the host `{entry}`"), hint) };
            self.listing.add_hosts(group, entry, &body.origin, vars);
        }
    }

    fn children(&mut self, parent: GroupId, section: &Node) {
        let children: Vec<GroupId> = match self.names(section) {
            Some(names) => names.into_iter().map(|(name, origin)| self.listing.group(&name, origin)).collect(),
            None => self
                .mapping(section, "`children`", "write each group on its own line as `name:`, with no dash")
                .into_iter()
                .flat_map(|children| children.iter())
                .map(|(name, body)| self.group(name, body))
                .collect(),
        };
        children.into_iter().for_each(|child| self.listing.add_child(parent, child));
    }

    fn hostvars(&mut self, section: &Node) {
        let hint = "write the file again with `ansible-inventory --list`";
        for (name, body) in self.mapping(section, "`hostvars`", hint).into_iter().flat_map(|hosts| hosts.iter()) {
            let vars = self.mapping(body, &format!("the host `{name}`"), hint);
            let host = self.listing.hosts.get_index_of(name).or_else(|| self.listing.add_host(ALL, name, &body.origin));
            if let Some(host) = host {
                self.listing.hosts[host].vars.extend(vars.cloned());
            }
        }
    }
}
