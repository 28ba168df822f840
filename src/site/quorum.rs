//! Quorum arithmetic, shared by the planner and by the engine's check before each step.

use crate::diagnostic::Diagnostic;
use crate::units::{count, list};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    /// Its host, or its name where the host is not known.
    pub label: String,
    /// Unknown counts as down.
    pub healthy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quorum {
    pub cluster: &'static str,
    pub voters: Vec<Voter>,
}

fn majority(voters: usize) -> usize {
    voters / 2 + 1
}

impl Quorum {
    pub fn needed(&self) -> usize {
        majority(self.voters.len())
    }

    pub fn healthy(&self) -> usize {
        self.voters.iter().filter(|voter| voter.healthy).count()
    }

    pub fn holds(&self) -> bool {
        self.healthy() >= self.needed()
    }

    /// How many more members can fail.
    pub fn slack(&self) -> usize {
        self.healthy().saturating_sub(self.needed())
    }

    pub fn is_healthy(&self, label: &str) -> bool {
        self.voters.iter().any(|voter| voter.label == label && voter.healthy)
    }

    pub fn down(&self) -> Vec<&str> {
        self.voters.iter().filter(|voter| !voter.healthy).map(|voter| voter.label.as_str()).collect()
    }

    /// Whether the others keep a quorum while a running member stops. `doing` is, say, "restarting".
    pub fn may_stop(&self, label: &str, doing: &str) -> Result<(), Diagnostic> {
        if self.healthy() - usize::from(self.is_healthy(label)) >= self.needed() {
            return Ok(());
        }
        let problem = self.shortfall(label, doing);
        Err(match self.down().first() {
            _ if !self.holds() => problem.hint("see `etcdform status`; --allow-downtime goes ahead regardless"),
            Some(down) => problem.hint(format!("repair {down}, or run `etcdform member replace {down}`")),
            None => problem.hint("a cluster of fewer than three cannot stay up; pass --allow-downtime to go ahead"),
        })
    }

    /// Whether a quorum can decide a removal, and the smaller cluster still has one.
    pub fn may_remove(&self, label: &str) -> Result<(), Diagnostic> {
        let rest = Self { voters: self.voters.iter().filter(|voter| voter.label != label).cloned().collect(), ..*self };
        if rest.voters.is_empty() {
            return Err(Diagnostic::new(format!("{label} is the last member of {}", self.cluster))
                .hint("add another member first, or take the cluster down with `etcdform reset`"));
        }
        if self.holds() && rest.holds() {
            return Ok(());
        }
        Err(self.shortfall(label, "removing").hint(match rest.down().first() {
            Some(down) if self.holds() => format!("repair or remove {down} first"),
            _ => "start the members that are down; if they are gone for good, run `etcdform recover`".into(),
        }))
    }

    fn shortfall(&self, label: &str, doing: &str) -> Diagnostic {
        let message = match self.holds() {
            true => format!("{doing} {label} would cost {} its quorum", self.cluster),
            false => format!("{doing} {label} is not safe while {} shows no quorum", self.cluster),
        };
        Diagnostic::new(message).detail(self.summary())
    }

    /// `cp3 is down, so 2 of 3 members are healthy and 2 are needed`
    pub fn summary(&self) -> String {
        let verb = |number: usize| if number == 1 { "is" } else { "are" };
        let (down, healthy, needed) = (self.down(), self.healthy(), self.needed());
        // Without a quorum even a member that runs does not serve.
        let state = if self.holds() { "down" } else { "not serving" };
        let cause =
            if down.is_empty() { String::new() } else { format!("{} {} {state}, so ", list(&down), verb(down.len())) };
        let all = count(self.voters.len(), "member");
        format!("{cause}{healthy} of {all} {} healthy and {needed} {} needed", verb(healthy), verb(needed))
    }

    /// Which of the running members in `waiting` to restart next: one that is unwell, else followers
    /// as far as the throttle and the quorum allow, else the leader alone.
    pub fn next_to_restart<'a>(&self, waiting: &[&'a str], leader: Option<&str>, throttle: usize) -> Vec<&'a str> {
        if let Some(unwell) = waiting.iter().find(|label| !self.is_healthy(label)) {
            return vec![unwell];
        }
        let followers = waiting.iter().copied().filter(|label| Some(*label) != leader);
        let followers: Vec<&str> = followers.take(throttle.min(self.slack()).max(1)).collect();
        if followers.is_empty() { waiting.iter().copied().take(1).collect() } else { followers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each member: upper case is healthy.
    fn quorum(members: &str) -> Quorum {
        let voter = |c: char| Voter { label: c.to_ascii_lowercase().into(), healthy: c.is_uppercase() };
        Quorum { cluster: "etcd", voters: members.chars().map(voter).collect() }
    }

    #[test]
    fn a_member_may_stop_only_if_the_others_are_a_majority() {
        for (members, allowed) in [
            ("A", false),
            ("AB", false),
            ("ABC", true),
            ("ABc", false),
            ("aBC", true),
            ("abC", false),
            ("ABCDe", true),
            ("ABCd", false),
        ] {
            assert_eq!(quorum(members).may_stop("a", "restarting").is_ok(), allowed, "{members}");
        }
        assert_eq!(
            quorum("ABc").may_stop("b", "restarting").unwrap_err().to_string(),
            "restarting b would cost etcd its quorum\n  c is down, so 2 of 3 members are healthy and 2 are needed\n\
             hint: repair c, or run `etcdform member replace c`"
        );
    }

    #[test]
    fn a_removal_needs_a_quorum_before_and_after() {
        for (members, allowed) in
            [("A", false), ("AB", true), ("aB", false), ("aBC", true), ("ABc", false), ("ABCd", true), ("aBCd", false)]
        {
            assert_eq!(quorum(members).may_remove("a").is_ok(), allowed, "{members}");
        }
    }

    #[test]
    fn the_unwell_go_first_then_followers_within_the_slack_then_the_leader_alone() {
        let all = ["a", "b", "c", "d", "e"];
        assert_eq!(quorum("ABCdE").next_to_restart(&all, Some("a"), 9), ["d"]);
        assert_eq!(quorum("ABCDE").next_to_restart(&all, Some("a"), 9), ["b", "c"]);
        assert_eq!(quorum("ABCDe").next_to_restart(&all[..4], Some("a"), 2), ["b"]);
        assert_eq!(quorum("ABCDE").next_to_restart(&all[..2], Some("a"), 2), ["b"]);
        assert_eq!(quorum("ABCDE").next_to_restart(&all[..1], Some("a"), 2), ["a"]);
    }
}
