//! Adding members to running clusters.

use crate::lab::{BOTH, Cluster, ETCD, EVENTS, Lab, Listed, wait_until};

fn founded_on(members: &[u8], hosts: u8) -> Lab {
    let mut lab = Lab::new(hosts);
    lab.inventory.members(members);
    lab.converge("apply");
    lab
}

#[track_caller]
fn the_learner(lab: &Lab, cluster: Cluster) -> Listed {
    let listed = lab.host(1).member(cluster).list();
    listed.iter().find(|member| member.learner).unwrap_or_else(|| panic!("no learner in {listed:#?}")).clone()
}

#[test]
#[ignore = "needs root and test hosts"]
fn one_member_grows_to_three_and_five_without_a_restart_or_a_lost_quorum() {
    let mut lab = founded_on(&[1], 5);
    for hosts in [&[1, 2, 3][..], &[1, 2, 3, 4, 5]] {
        let (old, pids, load) = (lab.all_members(), lab.pids(), lab.load());
        lab.inventory.members(hosts);

        lab.converge("apply");

        load.finish();
        lab.assert_healthy();
        assert_eq!(old.iter().map(|member| member.pid()).collect::<Vec<_>>(), pids);
    }
    // A voter that is added before it runs costs a small cluster its quorum; a learner cannot.
    for cluster in BOTH {
        let first = lab.host(1).member(cluster);
        assert_eq!(first.journal().matches(r#""msg":"promote member""#).count(), 4, "{first}");
        assert_eq!(first.etcdctl("endpoint status --write-out fields | grep RaftTerm | sort -u"), r#""RaftTerm" : 2"#);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_join_that_is_killed_before_or_after_the_start_is_finished() {
    let mut lab = founded_on(&[1], 3);
    for (hosts, step) in [(&[1, 2][..], "added as learner"), (&[1, 2, 3], "started")] {
        lab.inventory.members(hosts);
        for cluster in BOTH {
            let pattern = format!("join {}: {step}", cluster.name);
            lab.spawn(&format!("apply --cluster {}", cluster.name)).kill_at_line(&pattern);
        }
        let learners = BOTH.map(|cluster| the_learner(&lab, cluster).id);

        lab.converge("apply");

        lab.assert_healthy();
        let joiner = lab.host(hosts[hosts.len() - 1]);
        assert_eq!(BOTH.map(|cluster| joiner.member(cluster).status().member_id), learners);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_join_is_retried_while_the_quorum_shifts() {
    let mut lab = founded_on(&[1, 2, 3], 4);
    lab.inventory.members(&[1, 2, 3, 4]);
    let (leader, successors) = (lab.host(1).member(ETCD), [2, 3].map(|host| lab.host(host).member(ETCD)));
    lab.move_leader(ETCD, 1);
    // etcd refuses to add a member until the voters have been connected for five seconds.
    lab.host(3).member(EVENTS).systemctl("restart");
    lab.host(3).member(EVENTS).put("back", "again");

    let mut run = lab.spawn("apply");
    run.wait_for_line("node4: join etcd ");
    leader.systemctl("kill --signal STOP");
    wait_until("another member leads", || successors.iter().any(|member| member.status().leads));
    leader.systemctl("kill --signal CONT");

    run.finish().succeeds();
    lab.assert_healthy();
    lab.run("plan --exit-code").succeeds();
}
