//! Tests on hosts with real systemd, sshd and etcd. `scripts/test` runs them; docs/testing.md explains the lab.

pub mod kubespray_fixture;
pub mod lab;

mod addresses;
mod adoption;
mod backup_policy;
mod backups;
mod certs_ca;
mod certs_leaves;
mod certs_support;
mod defragmenting;
mod doctor;
mod downloads;
mod endpoints;
mod evidence;
mod faults;
mod founding;
mod growing;
mod harness;
mod member_removal;
mod member_repair;
mod member_support;
mod partial_management;
mod playbooks;
mod preflight;
mod recovering;
mod released;
mod restoring;
mod rolling;
mod running_settings;
mod sick;
mod ssh_apply;
mod ssh_links;
mod ssh_login;
mod ssh_support;
mod upgrade;
mod version_flags;
