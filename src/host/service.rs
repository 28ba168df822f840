//! Scripts that start, stop and ask about a member's unit.

use super::paths::{RUN_DIR, Storage};
use super::quote::{env_value, shell};
use crate::spec::Kind;

/// Sets `peers` to a filter for the sockets on which process `$pid` accepts its peers, or to nothing.
const PEER_SOCKETS: &str = r#"peers=$(tr '\0' '\n' 2>/dev/null <"/proc/$pid/environ" | while IFS== read -r name url; do
  [ "$name" = ETCD_LISTEN_PEER_URLS ] || continue
  url=${url%%,*}
  case $url in
    *://0.0.0.0:[0-9]* | *://"[::]":[0-9]*) echo "( sport = :${url##*:} )" ;;
    *://?*:[0-9]*) echo "( src ${url#*://} )" ;;
  esac
done)"#;

/// Stops a member and returns when its process is gone.
///
/// After SIGTERM etcd waits many seconds for watches, which never end. Closing its client sockets
/// lets it finish at once and sends the watchers to another member. Without `ss` it just takes longer.
///
/// At the very end it waits another second for its peers' connections. Those are closed only once it has
/// stopped listening for them, by when it has handed over any lead and left raft.
pub fn stop(kind: &Kind, client_addresses: &[(String, u16)]) -> String {
    let unit = kind.unit();
    let sockets = client_addresses.iter().map(|(address, port)| match address.as_str() {
        "0.0.0.0" | "::" => format!("sport = :{port}"),
        _ if address.contains(':') => format!("src [{address}]:{port}"),
        _ => format!("src {address}:{port}"),
    });
    let filter = sockets.collect::<Vec<_>>().join(" or ");
    if filter.is_empty() {
        return format!("systemctl stop {unit}\n");
    }
    format!(
        r#"pid=$(systemctl show -p MainPID --value {unit})
{PEER_SOCKETS}
systemctl stop --no-block {unit}
tries=500
while [ "$pid" != 0 ] && [ "$tries" != 0 ] && sleep 0.03 && [ -d "/proc/$pid" ]; do
  ss -tK state established {} >/dev/null 2>&1 || break
  if [ -n "$peers" ] && listening=$(ss -Hltn "$peers" 2>/dev/null) && [ -z "$listening" ]; then
    ss -tK state established "$peers" >/dev/null 2>&1 || :
  fi
  tries=$((tries - 1))
done
systemctl stop {unit}
"#,
        shell(&format!("( {filter} )"))
    )
}

/// For members that stop together, whose leader would wait many seconds for a successor that is stopping too.
/// Its log already holds every write that it acknowledged, so it is killed if `stop` takes more than a moment.
pub fn or_kill(kind: &Kind, stop: &str) -> String {
    format!(
        "timeout 3 sh -ec {} || systemctl kill --signal=KILL {1} || :\n\
         systemctl stop {1}\n\
         systemctl reset-failed {1} 2>/dev/null || :\n",
        shell(stop),
        kind.unit()
    )
}

/// Does not wait: a unit of `Type=notify` is not started until it has a quorum.
pub fn start(kind: &Kind) -> String {
    format!("systemctl reset-failed {0} 2>/dev/null || :\nsystemctl start --no-block {0}\n", kind.unit())
}

/// The settings that only a member without data reads.
pub struct InitialCluster<'a> {
    pub initial_cluster: &'a str,
    /// Set for an initial member. A joiner learns the cluster's ID from its members.
    pub token: Option<&'a str>,
}

impl InitialCluster<'_> {
    pub fn write(&self, kind: &Kind) -> String {
        let mut text = format!("ETCD_INITIAL_CLUSTER={}\n", env_value(self.initial_cluster));
        if let Some(token) = self.token {
            text += &format!("ETCD_INITIAL_CLUSTER_STATE=new\nETCD_INITIAL_CLUSTER_TOKEN={}\n", env_value(token));
        }
        format!("mkdir -p {RUN_DIR}; printf %s {} >{}\n", shell(&text), kind.bootstrap_file())
    }
}

pub fn forget_bootstrap(kind: &Kind) -> String {
    format!("rm -f {}\n", kind.bootstrap_file())
}

/// Prints something if the member has a raft snapshot, which a joiner can only have got whole from the leader.
pub fn raft_snapshot(storage: &Storage) -> String {
    format!("ls {}/snap/*.snap 2>/dev/null || :\n", shell(&storage.member_dir()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Has a process, or is about to.
    Running,
    /// Stopped, failed, or waiting to be started again after a crash.
    Down,
}

impl State {
    pub fn query(kind: &Kind) -> String {
        format!("systemctl show -p SubState -p Job {}\n", kind.unit())
    }

    pub fn parse(reply: &str) -> Self {
        let property = |name| reply.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let queued = !matches!(property("Job="), "" | "0");
        match property("SubState=") {
            "auto-restart" | "auto-restart-queued" => Self::Down,
            "dead" | "failed" | "dead-before-auto-restart" | "failed-before-auto-restart" if !queued => Self::Down,
            _ => Self::Running,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queued_start_is_not_a_crash_and_an_odd_reply_is_not_down() {
        assert_eq!(State::parse("SubState=dead\nJob=41\n"), State::Running);
        assert_eq!(State::parse("SubState=dead\nJob=\n"), State::Down);
        assert_eq!(State::parse("SubState=auto-restart\nJob=\n"), State::Down);
        assert_eq!(State::parse(""), State::Running);
    }
}
