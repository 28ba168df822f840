//! The one script that gathers a host's facts. It only reads, and starts few processes.
//!
//! Its output is a series of sections, each opened by a line that starts with a record separator.
//! The last is a tar archive of the files whose contents matter.

use std::collections::BTreeSet;

use crate::host::backup_job::{self, BackupJob};
use crate::host::paths::{self, RUN_DIR, Storage};
use crate::host::quote::{shell, shell_words};
use crate::host::wal;
use crate::spec::{Host, KINDS, Kind, Spec};

/// What a site's own tasks need to know about a host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    pub contents: BTreeSet<String>,
    pub presence: BTreeSet<String>,
    pub checks: BTreeSet<String>,
}

const SYSTEM: &str = r#"set +e
exec 2>/dev/null
section() { printf '\n\036%s\n' "$*"; }
section system
uname -m; date +%s; id -u
read -r name </proc/sys/kernel/hostname; echo "$name"
echo "${SSH_CONNECTION:-}"
if [ -d /run/systemd/system ]; then echo systemd; fi
section tools
for tool in gzip systemd-socket-activate; do command -v "$tool" >/dev/null && echo "$tool"; done
(PATH=$job_path; command -v rclone >/dev/null && echo rclone)
section addresses
# Route look-ups: nothing is sent.
if command -v ip >/dev/null; then
  printf 'address show scope global\nroute get 8.8.8.8\nroute get 2001:4860:4860::8888\n' | ip -o -force -batch -
else
  for address in $(hostname -I); do echo "0: - inet $address"; done
fi
"#;

const SERVICE: &str = r#"service() {
  if [ -e "/etc/systemd/system/$1.service" ] || [ -e "/etc/$1.env" ]; then
    shown=$(systemctl show -p MainPID,SubState,UnitFileState,User,InvocationID,LoadState "$1.service") || exit 1
    section unit "$1"; printf '%s\n' "$shown"
    pid=${shown#*MainPID=}; pid=${pid%%[!0-9]*}
    if [ "${pid:-0}" != 0 ]; then
      section environment "$1"; cat "/proc/$pid/environ"
      section started "$1"; [ -f "$3" ] && while read -r line; do printf '%s\n' "$line"; done <"$3"
    fi
  fi
  last=
  for log in "$2"/*.wal; do [ -e "$log" ] && last=$log; done
  [ -z "$last" ] || { section log "$1"; [ -f "$last" ] && [ ! -L "$last" ] && od -An -v -tx1 -N "$4" "$last"; }
}
"#;

pub(super) fn write(spec: &Spec, host: &Host, wishes: &Wishes) -> String {
    let layout = &host.layout;
    let storage: Vec<(&Kind, Storage)> = KINDS.iter().map(|kind| (kind, storage(spec, host, kind))).collect();
    let mut script = format!("job_path={}\n{SYSTEM}{SERVICE}", backup_job::PATH);
    for (kind, storage) in &storage {
        let (log, started) = (shell(&storage.wal_dir()), kind.started_file());
        script += &format!("service {} {log} {started} {}\n", kind.name, wal::HEAD_BYTES);
        let job = BackupJob::of(kind);
        let show = format!("section timer {}; systemctl show -p ActiveState,UnitFileState {}", kind.name, job.timer());
        script += &format!("if [ -e {} ]; then {show}; fi\n", job.timer_file());
    }

    let members = spec.clusters.iter().filter_map(|cluster| cluster.member(&host.name));
    let users = shell_words(members.filter_map(|member| member.service_user.as_ref()).chain([&layout.owner]));
    script += &format!("section users; getent passwd root {users}\n");
    script += &format!("section groups; getent group root {}\n", shell(&layout.cert_group));
    if host.is_member {
        let folders = storage.iter().map(|(_, storage)| storage.data_dir.clone());
        script += &member_sections(folders.chain([layout.releases_dir(), layout.backup_dir()]), &layout.bin_dir);
    }
    for (index, check) in wishes.checks.iter().enumerate() {
        let passed = format!("section passed {index}; printf %s {}", shell(check));
        script += &format!("if timeout 20 sh -c {} </dev/null >/dev/null; then {passed}; fi\n", shell(check));
    }
    script + &file_sections(host, &storage, wishes)
}

/// A host that has left the inventory is taken to keep its data where the others do.
fn storage(spec: &Spec, host: &Host, kind: &Kind) -> Storage {
    let member = spec.cluster(kind.name).and_then(|cluster| cluster.member(&host.name).or(cluster.members.first()));
    member.map_or_else(|| Storage { data_dir: kind.data_dir.into(), separate_wal: None }, Storage::of)
}

fn member_sections(folders: impl Iterator<Item = String>, bin_dir: &str) -> String {
    format!(
        r#"section systemd; systemctl --version
section listening; ss -Hltn
section folders; set --
for folder in {folders}; do
  printf '%s\n' "$folder"
  while [ -n "$folder" ] && [ ! -d "$folder" ]; do folder=${{folder%/*}}; done
  set -- "$@" "${{folder:-/}}"
done
section free; stat -f -c '%a %S' "$@"
if [ -f {etcd} ] && [ ! -L {etcd} ]; then section loose; ETCD_UNSUPPORTED_ARCH=arm64 timeout 10 {etcd} --version; fi
if [ -f {RUN_DIR}/lock ] && ! {{ flock -ns 8 && flock -n 9; }} 8<{RUN_DIR}/lock 9<{RUN_DIR}/busy; then
  section locked; cat {RUN_DIR}/holder
fi
"#,
        folders = shell_words(folders),
        etcd = shell(&format!("{bin_dir}/etcd")),
    )
}

fn file_sections(host: &Host, storage: &[(&Kind, Storage)], wishes: &Wishes) -> String {
    let layout = &host.layout;
    let mut contents: Vec<String> = [paths::RECORD, paths::API_SERVER_MANIFEST].map(str::to_owned).into();
    contents.extend(paths::SYSTEM_TRUST.map(str::to_owned));
    contents.extend(paths::PLUGIN_DIRS.iter().flat_map(|dir| paths::PLUGIN_FILES.map(|file| format!("{dir}/{file}"))));
    contents.push(format!("{}/etcdctl.sh", layout.bin_dir));
    contents.extend(wishes.contents.iter().cloned());
    let mut presence = vec![layout.bin_dir.clone(), layout.config_dir.clone(), layout.cert_dir.clone()];
    presence.extend([layout.releases_dir(), layout.backup_dir(), paths::STATE_DIR.to_owned()]);
    presence.extend(paths::TOOLS.map(|tool| format!("{}/{tool}", layout.bin_dir)));
    presence.extend(wishes.presence.iter().cloned());
    for (kind, storage) in storage {
        contents
            .extend([kind.env_file(), kind.unit_file()].into_iter().flat_map(|file| [paths::previous(&file), file]));
        let job = BackupJob::of(kind);
        contents.extend(job.observed_files());
        presence.extend([job.stamp_file(), job.state_dir, job.run_dir]);
        presence.extend([storage.data_dir.clone(), storage.member_dir(), kind.bootstrap_file()]);
        presence.extend(storage.separate_wal.iter().map(|wal| paths::parent(wal).to_owned()));
    }
    let (certificates, releases) = (shell(&layout.cert_dir), shell(&layout.releases_dir()));
    let contents = format!("{} {certificates}/*.pem", shell_words(contents));
    let presence = format!("{} {certificates}/.linked-* {releases}/* {releases}/*/etcd*", shell_words(presence));
    format!(
        r#"section links; set --
for path in {contents} {presence}; do [ -L "$path" ] && set -- "$@" "$path" && printf '%s\n' "$path"; done
section targets; [ $# = 0 ] || readlink "$@"
section entries; stat -L -c '%f %h %d:%i %U %G %s %n' {contents} {presence}
set --
for path in {contents}; do [ -f "$path" ] && set -- "$@" "$path"; done
section archive; [ $# = 0 ] || tar -chPf - "$@"
exit 0
"#
    )
}
