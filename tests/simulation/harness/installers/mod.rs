//! Clusters of three that etcdform did not build, and has not seen yet.

mod kubeadm;
mod pki;
mod units;

use std::sync::OnceLock;

use super::Story;
use super::model::disk::Disk;
use super::model::process::TOOLS;
use super::model::{World, formats};

const MEMBERS: [&str; 3] = ["host1", "host2", "host3"];
pub const VERSION: &str = "3.5.37";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Installer {
    /// Static pods, each beside an API server.
    Kubeadm,
    /// `etcd.service` with `/etc/etcd.env`, and the CA's key on every member.
    Kubespray,
    /// The same, but the unit starts a script that runs a container.
    Docker,
    /// Debian's unit in `/lib`, with `/etc/default/etcd` and plain HTTP.
    Package,
    /// `kv-store.service`, with a YAML file, its own user, folders and ports, and no key for its CA.
    ByHand,
}

impl Story {
    pub fn built_by(installer: Installer) -> Self {
        static BUILT: [OnceLock<Story>; 5] = [const { OnceLock::new() }; 5];
        let install = match installer {
            Installer::Kubeadm => kubeadm::install,
            Installer::Kubespray => units::install_as_kubespray,
            Installer::Docker => units::install_in_docker,
            Installer::Package => units::install_package,
            Installer::ByHand => units::install_by_hand,
        };
        let build = || {
            let story = Self::blank(MEMBERS.len()).group("etcd_clients", &[]).then(install);
            assert_eq!(story.serving("etcd"), MEMBERS, "{installer:?}");
            story
        };
        BUILT[installer as usize].get_or_init(build).clone()
    }
}

pub fn put_programs(disk: &mut Disk, folder: &str) {
    for name in ["etcd"].into_iter().chain(TOOLS) {
        disk.write(&format!("{folder}/{name}"), formats::program(VERSION)).mode = 0o755;
    }
}

/// `name=url` for each of these hosts, named by `prefix` and its number.
fn initial_cluster(world: &World, hosts: &[&str], prefix: &str, scheme: &str, port: u16) -> String {
    let entry =
        |host: &&str| format!("{}={scheme}://{}:{port}", host.replace("host", prefix), world.hosts[*host].address);
    hosts.iter().map(entry).collect::<Vec<_>>().join(",")
}
