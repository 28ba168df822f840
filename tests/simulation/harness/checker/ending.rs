//! What an exit code promises.

use std::collections::BTreeSet;

use super::{Checker, Violation};
use crate::harness::model::data::Replica;
use crate::harness::model::process::addresses;
use crate::harness::model::{CLUSTERS, World};

const REFUSED: [u8; 2] = [2, 3];

fn voting_hosts<'w>(world: &'w World, replica: &Replica) -> BTreeSet<&'w str> {
    let host = |url| Some(world.host_at(addresses(url).next()?.0)?.0.as_str());
    replica.voters().filter_map(|voter| host(&voter.peer_url)).collect()
}

impl Checker {
    /// `None` is a run that was killed.
    pub fn end(&mut self, world: &World, exit: Option<u8>) -> Result<(), Violation> {
        if exit.is_some_and(|exit| REFUSED.contains(&exit)) {
            self.successors.retain(|successor| self.earlier.0.contains(successor));
        }
        if exit != Some(0) || self.order.has("--dry-run") {
            return Ok(());
        }
        let order = self.order.clone();
        for cluster in CLUSTERS.into_iter().filter(|cluster| order.covers(cluster)) {
            if order.is("reset") && !self.spared.contains(cluster) {
                self.forget(cluster);
            } else if let Err(problem) = self.check_success(world, cluster) {
                return Err(Violation::FalseSuccess(format!("{cluster} {problem}")));
            }
            self.successors.retain(|(name, _)| *name != cluster);
        }
        if order.is("member") && !order.is("member stop") && order.word_after("--cluster").is_none() {
            self.held.remove(order.subject().unwrap());
        }
        if order.has("--ca") {
            self.trust.settle_on(world.hosts[&order.members[0]].disk.text(world.ca_file).unwrap_or_default());
        }
        Ok(())
    }

    fn check_success(&self, world: &World, cluster: &'static str) -> Result<(), String> {
        let order = &self.order;
        let makes_it = order.is("apply") || order.is("restore");
        let Some(truth) = self.truths.get(cluster) else {
            return if makes_it { Err("does not exist".into()) } else { Ok(()) };
        };
        let voters = voting_hosts(world, &truth.replica);
        let runs = |host: &str| self.voter_on(world, host, cluster).and(world.hosts[host].member(cluster)).is_some();
        let awaits_majority = voters.iter().filter(|host| runs(host)).count() * 2 <= voters.len();
        let is_meant = order.is("backup create")
            || order.is("member stop") && order.has("--allow-downtime")
            || (order.is("member start") || order.is("abort")) && awaits_majority;
        if is_meant || !self.unseen.is_empty() {
            return Ok(());
        }
        let quorum = self.quorum(world, cluster).ok_or("has no quorum")?;
        if world.is_full(quorum) {
            return Err("accepts no writes".into());
        }

        let before = self.earlier.1.get(cluster).map(|truth| &truth.replica);
        let is_new = before.is_none_or(|before| before.lineage != truth.replica.lineage);
        let before = before.filter(|_| !is_new).map(|before| voting_hosts(world, before)).unwrap_or_default();
        let listed = |host: &str| order.members.iter().any(|member| member == host);
        for host in world.hosts.keys().map(String::as_str) {
            let (is_subject, votes) = (order.subject() == Some(host), voters.contains(host));
            let must_serve = match is_subject {
                true => order.is("member replace") || order.is("member start") && before.contains(host),
                false => (makes_it || is_new) && listed(host) && !order.is_lost(host) && !self.held.contains(host),
            };
            let must_go = is_subject && order.is("member remove") || order.has("--prune") && !listed(host);
            if must_serve && !(votes && quorum.members.iter().any(|place| place.host == host)) {
                return Err(format!("lacks {host}"));
            } else if must_go && votes || is_subject && order.is("member stop") && runs(host) {
                return Err(format!("still has {host}"));
            } else if !must_go && !votes && before.contains(host) {
                return Err(format!("has lost {host}"));
            }
        }
        Ok(())
    }
}
