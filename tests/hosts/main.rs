//! Tests on hosts with real systemd, sshd and etcd. `scripts/test` runs them; docs/testing.md explains the lab.

pub mod lab;

mod harness;
