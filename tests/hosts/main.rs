//! Tests on hosts with real systemd, sshd and etcd. `scripts/test` runs them; docs/testing.md explains the lab.

pub mod lab;

mod downloads;
mod harness;
mod ssh_links;
mod ssh_login;
mod ssh_support;
