//! A remedy must not be a command that etcdform would refuse, because another tool runs the members.

use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::kubernetes::distribution::{Embedded, Job};
use crate::site::{ClusterState, MemberState};

const CHANGING: [&str; 8] =
    ["apply", "certs rotate", "downgrade", "member", "recover", "restart", "restore", "upgrade"];

/// The finding with a remedy that suits whatever runs these clusters.
pub fn suited(finding: Finding, clusters: &[&ClusterState]) -> Finding {
    let hint = finding.text().hint.clone().unwrap_or_default();
    let would_change = CHANGING.iter().any(|command| hint.contains(&format!("`etcdform {command}")));
    if let Some(embedded) = clusters.iter().find_map(|state| state.embedded()) {
        return match way_of(embedded, finding.code(), would_change, &hint) {
            Some(task) => finding.with_task(task),
            None => finding,
        };
    }
    let look_only = clusters.iter().flat_map(|state| &state.members).find_map(MemberState::why_look_only);
    match look_only.map(|refusal| &refusal.diagnostic) {
        Some(why) if would_change && matches!(finding.diagnosis.remedy, Remedy::Command(_)) => {
            let first = why.hint.clone().unwrap_or_default();
            finding.detail(&why.message).with_task(format!("{first}; only then can you {hint}"))
        }
        _ => finding,
    }
}

fn way_of(embedded: &Embedded, code: Code, would_change: bool, hint: &str) -> Option<String> {
    let way = |job| embedded.way_to(job);
    Some(match code {
        Code::CertificateExpiry | Code::CertificateUnusable | Code::SourceAddressNotInCertificate => {
            way(Job::Certificates)
        }
        Code::CaExpiry => way(Job::RotateCa),
        Code::BadSetting | Code::PeerPortOpen => way(Job::Configure),
        Code::UnlistedMember => {
            format!("add its host to the inventory; if that is gone for good, {}", way(Job::Remove))
        }
        _ if !would_change => return None,
        Code::MemberStopped | Code::MemberHeld => way(Job::Start),
        Code::MemberNotServing | Code::MemberCrashing | Code::FileMissing | Code::PermissionDenied => {
            format!(
                "see `etcdform logs` and `journalctl -u {}`; then {}",
                embedded.distribution.unit(),
                way(Job::Restart)
            )
        }
        Code::MemberNotJoined => {
            format!("if it is no server, take it out of the group etcd; otherwise {}", way(Job::Replace))
        }
        Code::OlderData
        | Code::DamagedData
        | Code::DataDiffers
        | Code::DataDeleted
        | Code::ForeignData
        | Code::DiskError
        | Code::ListedAsRemoved
        | Code::SplitBrain => way(Job::Replace),
        Code::HostUnreachable => {
            let job = if hint.contains("recover") { Job::Recover } else { Job::Remove };
            format!("bring the host back; if it is gone for good, {}", way(job))
        }
        Code::NoQuorum => format!("see `etcdform logs`; if a majority is gone for good, {}", way(Job::Recover)),
        Code::MajorityLost | Code::AddressesChanged => way(Job::Recover),
        Code::AllDataLost | Code::OnlyDatabaseLeft | Code::NotFounded | Code::ClusterInDoubt => way(Job::Restore),
        Code::KnownFault | Code::EndOfLife | Code::MixedVersions | Code::VersionTooOld => way(Job::Version),
        Code::CorruptAlarm => {
            "once `etcdform doctor` shows that the members agree, run `etcdctl alarm disarm`".to_owned()
        }
        _ => way(Job::Configure),
    })
}
