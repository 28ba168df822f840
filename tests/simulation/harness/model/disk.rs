//! A host's files.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::data::Data;
use super::formats;

/// Below a member's folder. One file stands for the whole log, and the database is made from it when read.
const LOG: &str = "/wal/0000000000000000-0000000000000000.wal";
const DATABASE: &str = "/snap/db";

#[derive(Clone)]
pub enum Body {
    Dir,
    File(Arc<[u8]>),
    Link(String),
    Log(Box<Data>),
    Database,
}

#[derive(Clone)]
pub struct Node {
    pub body: Body,
    pub owner: String,
    pub group: String,
    pub mode: u32,
    pub inode: u64,
}

#[derive(Clone, Default)]
pub struct Disk {
    nodes: BTreeMap<String, Node>,
    inodes: u64,
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

impl Disk {
    /// Replaces what is there with something of root's, and makes the folders above it.
    pub fn put(&mut self, path: &str, body: Body, mode: u32) -> &mut Node {
        self.make_dir(parent(path));
        self.inodes += 1;
        let node = Node { body, owner: "root".into(), group: "root".into(), mode, inode: self.inodes };
        self.nodes.entry(path.to_owned()).insert_entry(node).into_mut()
    }

    pub fn write(&mut self, path: &str, bytes: impl AsRef<[u8]>) -> &mut Node {
        self.put(path, Body::File(bytes.as_ref().into()), 0o644)
    }

    pub fn make_dir(&mut self, path: &str) {
        if !path.is_empty() && !self.nodes.contains_key(path) {
            self.put(path, Body::Dir, 0o755);
        }
    }

    /// The entry itself, even if it is a link.
    pub fn node(&self, path: &str) -> Option<&Node> {
        self.nodes.get(path)
    }

    pub fn node_mut(&mut self, path: &str) -> Option<&mut Node> {
        self.nodes.get_mut(path)
    }

    /// Follows links, in a path's last part only.
    pub fn resolve(&self, path: &str) -> Option<(&String, &Node)> {
        let found = self.nodes.get_key_value(path)?;
        match &found.1.body {
            Body::Link(target) if target.starts_with('/') => self.resolve(target),
            Body::Link(target) => self.resolve(&format!("{}/{target}", parent(path))),
            _ => Some(found),
        }
    }

    pub fn has(&self, path: &str) -> bool {
        self.resolve(path).is_some()
    }

    pub fn inode(&self, path: &str) -> Option<u64> {
        Some(self.resolve(path)?.1.inode)
    }

    pub fn read(&self, path: &str) -> Option<Arc<[u8]>> {
        match &self.resolve(path)?.1.body {
            Body::File(bytes) => Some(bytes.clone()),
            Body::Log(data) => Some(formats::log(data).into()),
            Body::Database => self
                .data(path.strip_suffix(DATABASE)?)
                .map(|data| formats::database(&data.replica, data.applied()).into()),
            Body::Dir | Body::Link(_) => None,
        }
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        if let Body::File(bytes) = &self.resolve(path)?.1.body { std::str::from_utf8(bytes).ok() } else { None }
    }

    fn below(&self, folder: &str) -> impl Iterator<Item = &String> + use<'_> {
        // `0` is the character after `/`.
        self.nodes.range(format!("{folder}/")..format!("{folder}0")).map(|(path, _)| path)
    }

    /// The paths directly inside a folder, in order.
    pub fn list(&self, folder: &str) -> Vec<String> {
        self.below(folder).filter(|path| parent(path) == folder).cloned().collect()
    }

    /// A path and all below it.
    pub fn tree(&self, path: &str) -> Vec<String> {
        self.nodes.get_key_value(path).map(|(path, _)| path).into_iter().chain(self.below(path)).cloned().collect()
    }

    pub fn remove(&mut self, path: &str) {
        self.tree(path).iter().for_each(|path| drop(self.nodes.remove(path)));
    }

    /// Makes `to` what `from` is on `source`, inodes included.
    pub fn copy_from(&mut self, source: &Self, from: &str, to: &str) {
        self.remove(to);
        self.make_dir(parent(to));
        for path in source.tree(from) {
            self.nodes.insert(format!("{to}{}", &path[from.len()..]), source.nodes[&path].clone());
        }
    }

    pub fn hard_link(&mut self, from: &str, to: &str) {
        let nodes = self.tree(from).into_iter().map(|path| (path.clone(), self.nodes[&path].clone())).collect();
        self.copy_from(&Self { nodes, inodes: 0 }, from, to);
    }

    /// Does nothing if `from` is not there.
    pub fn rename(&mut self, from: &str, to: &str) {
        if self.nodes.contains_key(from) {
            self.hard_link(from, to);
            self.remove(from);
        }
    }

    /// Differs after any change but that of a member's data.
    pub fn fingerprint(&self) -> Vec<String> {
        let line = |(path, node): (&String, &Node)| {
            format!("{path} {} {} {}:{}", node.inode, node.mode, node.owner, node.group)
        };
        self.nodes.iter().map(line).collect()
    }

    pub fn names_of(&self, node: &Node) -> usize {
        self.nodes.values().filter(|other| other.inode == node.inode).count()
    }

    pub fn data(&self, member_dir: &str) -> Option<&Data> {
        if let Body::Log(data) = &self.nodes.get(&[member_dir, LOG].concat())?.body { Some(data) } else { None }
    }

    pub fn data_mut(&mut self, member_dir: &str) -> Option<&mut Data> {
        if let Body::Log(data) = &mut self.nodes.get_mut(&[member_dir, LOG].concat())?.body { Some(data) } else { None }
    }

    pub fn put_data(&mut self, member_dir: &str, data: Data) {
        self.put(&[member_dir, LOG].concat(), Body::Log(Box::new(data)), 0o600);
        self.put(&[member_dir, DATABASE].concat(), Body::Database, 0o600);
    }
}
