//! Where k3s, RKE2 or k0s runs a member, its certificates are that distribution's.

use super::Hosts;
use crate::spec::{PkiLayout, Spec};

pub(super) fn complete(spec: &mut Spec, hosts: &Hosts) {
    for cluster in &mut spec.clusters {
        for host in spec.hosts.iter_mut().filter(|host| host.is_member) {
            let setups = hosts.get(&host.name).and_then(|facts| facts.member_host()).map(|own| &own.setups[..]);
            let mut all = setups.unwrap_or_default().iter().filter_map(|setup| setup.embedded.as_ref());
            let is_meant = |folder| cluster.member(&host.name).is_some_and(|member| member.data_dir == folder);
            let Some(embedded) = all.find(|embedded| is_meant(embedded.data_dir())) else { continue };
            host.layout.pki = PkiLayout::Given(Box::new(embedded.pki()));
            spec.certificates.managed = false;
            let needed = embedded.needed_to_restore();
            if !cluster.age_recipients.is_empty() && !cluster.backup_files.contains(&needed) {
                cluster.backup_files.push(needed);
            }
        }
    }
}
