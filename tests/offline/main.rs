//! Tests that need no root, hosts or network: reading inventories, and the commands that stop there.

mod ansible;
mod ansible_cfg;
mod archives;
#[path = "../support/bolt.rs"]
mod bolt;
mod formats;
mod init;
mod keys;
mod layers;
mod limits;
mod manual;
mod mistakes;
mod playbooks;
mod policies;
mod reference;
mod settings;
mod shell;
mod site;
mod snapshots;
mod templates;
mod unreachable;
mod vault;
