# shellcheck shell=bash disable=SC2154  # scripts/bench sets its variables.
# The jobs of scripts/bench as Kubespray does them: only its fact gathering and its etcd role, with the archive
# already on the hosts. A job is two functions, JOB_kubespray_prepare and JOB_kubespray.

# Lists so many hosts, to run this version.
describe_to_kubespray() {
  local hosts=$1 version=$2 n archive
  archive=$(echo "$cache/etcd/v$version"/*.tar.gz)
  cat >"$work/kubespray.yml" <<END
- hosts: all
  gather_facts: false
  roles: [dynamic_groups]
- import_playbook: $KUBESPRAY/playbooks/internal_facts.yml
- import_playbook: $KUBESPRAY/playbooks/install_etcd.yml
END
  cat >"$work/kubespray-hosts.yml" <<END
all:
  vars:
    ansible_user: ops
    ansible_ssh_private_key_file: $work/key
    ansible_python_interpreter: /usr/bin/python3
    etcd_deployment_type: host
    etcd_events_cluster_setup: false
    etcd_version: $version
    etcd_download_url: file:///opt/lab/etcd/v$version/${archive##*/}
    etcd_binary_checksum: sha256:$(sha256sum <"$archive" | cut -d' ' -f1)
k8s_cluster:
  children: {kube_control_plane: {}, kube_node: {}, calico_rr: {}}
etcd:
  hosts:
END
  for ((n = 1; n <= hosts; n++)); do
    echo "    node$n: {ansible_host: $(address_of "$n"), ip: $(address_of "$n")}" >>"$work/kubespray-hosts.yml"
    as_root_on "$n" "mkdir -p /tmp/releases; tar -xzf /opt/lab/etcd/v$version/${archive##*/} -C /tmp/releases"
  done
}

# Runs the playbook, after any words that wrap the command.
run_kubespray() {
  ANSIBLE_CONFIG=$KUBESPRAY/ansible.cfg ANSIBLE_CACHE_PLUGIN_CONNECTION=$work/facts ANSIBLE_HOME=$work/ansible \
    LC_ALL=C.UTF-8 ANSIBLE_SSH_CONTROL_PATH_DIR=$work/ansible "$@" \
    ansible-playbook --inventory "$work/kubespray-hosts.yml" \
    --become --skip-tags bootstrap_os ${check:+--check} "$work/kubespray.yml"
}

blank_hosts_for_kubespray() {
  rm -rf "$work/facts" "$work/kubespray-runs"
  IMAGE=with-python blank_hosts
  describe_to_kubespray 3 "$1"
}

kubespray_cluster() {
  [[ $(cat "$work/kubespray-runs" 2>/dev/null) == "$1" ]] && return
  blank_hosts_for_kubespray "$1"
  run_kubespray >"$work/log" 2>&1 </dev/null || die "$(tail -n 60 "$work/log")"
  echo "$1" >"$work/kubespray-runs"
}

create_kubespray_prepare() { blank_hosts_for_kubespray "$etcd_version"; }
create_kubespray() {
  run_kubespray
  echo "$etcd_version" >"$work/kubespray-runs"
}

no_change_kubespray_prepare() { kubespray_cluster "$etcd_version"; }
no_change_kubespray() { run_kubespray; }

dry_run_kubespray_prepare() { kubespray_cluster "$etcd_version"; }
dry_run_kubespray() { check=yes run_kubespray; }

upgrade_kubespray_prepare() {
  "$checkout/scripts/setup" "etcd-$older_version"
  kubespray_cluster "$older_version"
  describe_to_kubespray 3 "$etcd_version"
  borrow_client_files
}
upgrade_kubespray() {
  run_kubespray under_load
  echo "$etcd_version" >"$work/kubespray-runs"
}

grow_kubespray_prepare() {
  kubespray_cluster "$etcd_version"
  rm "$work/kubespray-runs"
  IMAGE=with-python boot_more 4 5
  describe_to_kubespray 5 "$etcd_version"
  borrow_client_files
}
grow_kubespray() { run_kubespray under_load; }
