//! From what a member said as it died to the cause and its remedy.

use super::host::disk_full;
use super::{Case, bad_setting};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::last_words::{Fatal, LastWords};
use crate::quote::shell;
use crate::runtime::Runtime;
use crate::site::MemberState;

/// As `cause_of_death`, with what is known of the member's files and of who runs it.
pub(super) fn of_member(case: Case<'_>, member: &MemberState, words: &LastWords, replace: Remedy) -> Finding {
    let (host, folder) = (&member.host.name, &member.spec.data_dir);
    let finding = cause_of_death(member.kind.name, host, &*member.runtime, words, replace);
    let restart = member.start_command();
    let owner = case.facts.hosts.get(host).and_then(|facts| facts.files.get(folder)).map(|entry| &entry.owner);
    let is_about_data = words.line.contains(folder) || owner.is_some_and(|owner| *owner != member.user);
    match words.fatal {
        Fatal::BadSetting => {
            finding.with_task(bad_setting::correction(member, case.facts.hosts.get(host), &words.line))
        }
        Fatal::PermissionDenied if is_about_data && !member.is_kubeadms() => finding.with_task(format!(
            "run `chown -R {}: {}` and {restart} on {host}",
            shell(&member.user),
            shell(folder)
        )),
        // `apply` keeps another tool's files as they are.
        Fatal::PermissionDenied | Fatal::FileMissing if member.is_unadopted() => finding.with_task(format!(
            "put that file back on {host}, let the user {} read it, and run {restart}",
            member.user
        )),
        _ => finding,
    }
}

/// `replace` is the way to give this member fresh data.
fn cause_of_death(cluster: &str, host: &str, runtime: &dyn Runtime, words: &LastWords, replace: Remedy) -> Finding {
    let message = |what: &str| format!("{cluster} on {host} {what}");
    let person = |code: Code, what: &str, task: &str| code.for_person(message(what), task);
    let finding = match words.fatal {
        Fatal::OlderData => Code::OlderData
            .finding(message("has older data than it once had, as after a rollback of its disk"), replace),
        Fatal::DamagedDatabase => Code::DamagedData.finding(message("has a damaged database"), replace),
        Fatal::OlderDatabase => {
            Code::DamagedData.finding(message("has a damaged database, which is older than its log"), replace)
        }
        Fatal::Removed => Code::ListedAsRemoved.finding(message("is taken for a removed member by its peers"), replace),
        Fatal::V2Data => person(
            Code::V2Data,
            "was moved to 3.6 with data from the v2 API",
            &format!(
                "put the 3.5 program back on {host} and start it; `etcdform apply` and then `etcdform upgrade` check and clear that data"
            ),
        ),
        Fatal::NeverNotified => person(
            Code::MemberCrashing,
            "serves, but systemd never hears that it does, and ends it",
            "have its unit start etcd itself and not a shell, or give the unit NotifyAccess=all; then run `systemctl daemon-reload`",
        ),
        Fatal::DamagedLog => Code::DamagedData.finding(message("has a damaged log"), replace),
        Fatal::Inconsistent => {
            Code::DataDiffers.finding(message("holds other data than the members that serve"), replace)
        }
        Fatal::DiskFull => disk_full(host, &format!("the data of {cluster}")),
        Fatal::ReadOnly => person(
            Code::ReadOnlyFilesystem,
            "cannot write to a read-only filesystem",
            "mount it read-write, after `dmesg` has shown that no disk error is behind this",
        ),
        Fatal::DiskError => person(
            Code::DiskError,
            "gets errors from its disk",
            &format!("see `dmesg`, and mend or change the disk; then run `etcdform member replace {host}`"),
        ),
        Fatal::PortInUse => {
            person(Code::PortInUse, "finds a port in use", "stop what uses it, which `ss -ltnp` on the host shows")
        }
        Fatal::AddressMissing => {
            Code::AddressMissing.finding(message("is set to listen on an address that the host lacks"), Remedy::apply())
        }
        Fatal::FileMissing => Code::FileMissing.finding(message("lacks a file, or cannot use one"), Remedy::apply()),
        Fatal::DamagedProgram => person(
            Code::MemberCrashing,
            "has a damaged program",
            &format!("delete its version's directory in bin_dir/etcd-releases on {host}, and run `etcdform apply`"),
        ),
        Fatal::PermissionDenied => person(
            Code::PermissionDenied,
            "may not open one of its files",
            &format!(
                "if that file is in its data directory, `chown -R` the directory on {host} to the unit's user; otherwise run `etcdform apply`"
            ),
        ),
        Fatal::BadSetting => person(Code::BadSetting, "refuses a setting", "correct it"),
        Fatal::VersionTooOld => person(
            Code::VersionTooOld,
            "runs an older version than the cluster accepts",
            &format!(
                "run `etcdform upgrade`, or `etcdform member replace {host}` for a member of the cluster's version"
            ),
        ),
        Fatal::OutOfMemory => person(
            Code::OutOfMemory,
            "runs out of memory",
            "raise `memory_max` in etcd_resources and run `etcdform apply`, or give the host more memory",
        ),
        Fatal::Other => person(
            Code::MemberCrashing,
            "keeps crashing",
            &format!(
                "see `{}` on {host}; if its data is at fault, run `etcdform member replace {host}`",
                runtime.logs_command()
            ),
        ),
    };
    finding.detail(format!("its last words: {}", words.line))
}

/// For a run in which a member failed to start. `None` where the run's own hint is the better one.
pub fn cause_of_failure(cluster: &str, host: &str, runtime: &dyn Runtime, log: &str) -> Option<Finding> {
    let words = LastWords::of(log)?;
    let replace = Remedy::command(["member", "replace", host, "--cluster", cluster]);
    match words.fatal {
        Fatal::Other
        | Fatal::Removed
        | Fatal::FileMissing
        | Fatal::AddressMissing
        | Fatal::BadSetting
        | Fatal::VersionTooOld => None,
        // Its own log cannot say on which side the damage is.
        Fatal::Inconsistent => Some(Code::DataDiffers.finding(
            format!("{cluster} on {host} and another member hold different data"),
            Remedy::command(["doctor"]),
        )),
        _ => Some(cause_of_death(cluster, host, runtime, &words, replace)),
    }
}
