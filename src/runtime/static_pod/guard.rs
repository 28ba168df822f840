//! The unit that keeps a member which has lost its data from starting. See `guard.sh`.

use super::pod::{beside, parked};
use crate::host::paths::Storage;
use crate::quote::unit_argument;
use crate::runtime::systemd::unit_path;
use crate::runtime::{File, Guard};

pub(super) fn unit(cluster: &str) -> String {
    format!("etcdform-guard-{cluster}.service")
}

/// The unit and its script.
pub(super) fn paths(cluster: &str, manifest: &str) -> [String; 2] {
    [unit_path(&unit(cluster)), beside(manifest, "guard")]
}

pub(super) fn of(cluster: &str, manifest: &str, storage: &Storage, permit: &str) -> Guard {
    let [unit_file, script] = paths(cluster, manifest);
    let arguments =
        [manifest, &parked(manifest), &storage.data_dir, &storage.wal_dir(), permit].map(unit_argument).join(" ");
    let text = format!(
        "# Written by etcdform. The script says what it is for.\n\
         [Unit]\n\
         Description=Keep {cluster} from starting without its data\n\
         After=etcdform-resume-{cluster}.service\n\
         Before=kubelet.service\n\
         ConditionPathExists={script}\n\n\
         [Service]\n\
         ExecStartPre=/bin/sh {script} once {arguments}\n\
         ExecStart=/bin/sh {script} always {arguments}\n\
         Restart=on-failure\n\n\
         [Install]\n\
         WantedBy=multi-user.target\n"
    );
    let files = vec![
        File { path: script, text: include_str!("guard.sh").to_owned(), mode: 0o600 },
        File { path: unit_file, text, mode: 0o644 },
    ];
    Guard { unit: unit(cluster), files }
}
