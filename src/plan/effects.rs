//! What each operation does to a cluster. The gate, the snapshot before, the comparison with the preview and the
//! plan's summary all read this, and keep no list of their own.

#![deny(clippy::wildcard_enum_match_arm)]

use std::collections::BTreeSet;

use super::{AccessOp, Change, ClusterOp, Op, Origin, Repair, Scope, TakeDown, VersionOp};
use crate::etcd::Id;
use crate::host::edit::{Content, Edit};
use crate::kubernetes::KUBELET_UNIT;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    pub stops: Option<Stop>,
    pub starts: Option<Start>,
    pub changes_members: Option<Membership>,
    pub discards: Option<Loss>,
    /// It makes a snapshot or a new member from a member's data.
    pub copies_data: bool,
    /// It changes the CAs that a member trusts.
    pub changes_trust: bool,
    pub restarts_api_server: bool,
    /// It closes clients' connections to a member that goes on serving.
    pub disconnects: bool,
    /// It changes etcd's users or their rights, or whether it asks for a login.
    pub changes_access: bool,
    pub removes_user: bool,
    /// If leadership has to move for it, an nftables table on each member makes requests wait meanwhile.
    pub holds_requests: bool,
    /// It stops or starts a static pod, for which the kubelet may be restarted or lose its connections.
    pub disturbs_kubelet: bool,
    /// It deletes a host's snapshots, once another host has them.
    pub moves_snapshots: bool,
    /// It runs a site's own command, which may do anything.
    pub is_opaque: bool,
    /// It only looks, so a failure in it leaves the hosts as they were.
    pub only_looks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// One member, while the others keep the quorum.
    Member { id: Id, how: Interruption, allow_downtime: bool },
    /// Whatever the host has, which is no longer in the cluster. With the member whose data it has, if that is known.
    FormerMember(Option<Id>),
    /// The member that a recovery starts from, which is in order only while there is no quorum.
    Survivor,
    /// Together with every other member.
    WholeCluster,
    /// A member of another cluster than the one that stays, after a split brain.
    OtherSide,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    Restart,
    /// It is meant to be down, but is guarded like a restart in case it no longer is.
    Start,
    /// It stays down.
    Hold,
    /// It runs, but answers nothing for a while.
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The step ends when it serves.
    Awaited,
    /// It cannot serve until others have been started too.
    Unawaited,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Membership {
    /// A new cluster of these members.
    Bootstrap(BTreeSet<Id>),
    /// These are the members after a restore or a recovery.
    Rebuilt(BTreeSet<Id>),
    /// A voter at this peer URL, which may be a learner already.
    Add {
        peer_url: String,
        is_new: bool,
    },
    Remove {
        id: Id,
        votes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Loss {
    /// The earlier values of keys.
    History,
    /// The present values of some keys.
    Values,
    /// What only the newer version can store.
    NewerFormat,
    /// A member's data is moved out of use, and kept.
    SetAside,
    /// The data that a restore made, which has never served.
    Unused,
    Purge,
}

/// An effect as a person consents to it, apart from the IDs that change between two plans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disruption {
    Restart,
    Stop,
    Pause,
    Bootstrap,
    Add,
    Remove,
    Discard(Loss),
    Trust,
    Disconnect,
    UserRemoval,
    ApiServer,
    RequestsHeld,
    Kubelet,
    SnapshotsMoved,
    Command,
}

impl Effects {
    pub fn disruptions(&self) -> Vec<Disruption> {
        let stop = self.stops.and_then(|stop| match stop {
            Stop::Member { how: Interruption::Start, .. } => None,
            Stop::Member { how: Interruption::Restart, .. } => Some(Disruption::Restart),
            Stop::Member { how: Interruption::Pause, .. } => Some(Disruption::Pause),
            Stop::Member { how: Interruption::Hold, .. } | Stop::Survivor | Stop::WholeCluster | Stop::OtherSide => {
                Some(Disruption::Stop)
            }
            // Its removal, or the loss of its data, is what counts.
            Stop::FormerMember(_) => None,
        });
        let membership = self.changes_members.as_ref().and_then(|change| match change {
            Membership::Bootstrap(_) => Some(Disruption::Bootstrap),
            Membership::Add { is_new, .. } => is_new.then_some(Disruption::Add),
            Membership::Remove { .. } => Some(Disruption::Remove),
            Membership::Rebuilt(_) => None,
        });
        let is_start = matches!(self.stops, Some(Stop::Member { how: Interruption::Start, .. }));
        let others = [
            self.changes_trust.then_some(Disruption::Trust),
            self.disconnects.then_some(Disruption::Disconnect),
            self.removes_user.then_some(Disruption::UserRemoval),
            self.restarts_api_server.then_some(Disruption::ApiServer),
            (self.holds_requests && !is_start).then_some(Disruption::RequestsHeld),
            self.disturbs_kubelet.then_some(Disruption::Kubelet),
            self.moves_snapshots.then_some(Disruption::SnapshotsMoved),
            self.is_opaque.then_some(Disruption::Command),
        ];
        [stop, membership, self.discards.map(Disruption::Discard)].into_iter().chain(others).flatten().collect()
    }

    /// If a snapshot must come before it, the words that finish "before ...".
    pub fn needs_snapshot(&self) -> Option<&'static str> {
        if matches!(self.stops, Some(Stop::Member { how: Interruption::Restart, .. })) {
            Some("the restarts")
        } else if self.stops == Some(Stop::WholeCluster) {
            Some("every member stops")
        } else if matches!(self.changes_members, Some(Membership::Remove { votes: true, .. })) {
            Some("a member is removed")
        } else {
            (self.discards == Some(Loss::History)).then_some("its history is dropped")
        }
    }

    /// Whether it would do harm if the members held different data.
    pub fn relies_on_data(&self) -> bool {
        let stops = matches!(self.stops, Some(Stop::Member { how: Interruption::Restart | Interruption::Hold, .. }));
        stops || self.copies_data || matches!(self.changes_members, Some(Membership::Remove { votes: true, .. }))
    }

    /// Whether the cluster must be found serving, with the expected members, once this is done.
    pub fn must_be_survived(&self) -> bool {
        match self.stops {
            Some(Stop::Survivor | Stop::WholeCluster | Stop::OtherSide) => false,
            Some(Stop::Member { how: Interruption::Hold, allow_downtime, .. }) => !allow_downtime,
            Some(Stop::Member { .. } | Stop::FormerMember(_)) => true,
            None => self.changes_members.is_some() || matches!(self.discards, Some(Loss::History | Loss::NewerFormat)),
        }
    }
}

impl Change {
    pub fn effects(&self) -> Effects {
        let none = Effects::default();
        match &self.op {
            Op::Edit(edit) => Effects { changes_trust: changes_trust(edit), ..none },
            Op::Issue(_) | Op::ProveBackups { .. } | Op::UpdateKubeadmConfig(_) => none,
            Op::Release(release) => match release.origin {
                Origin::Archive { .. } | Origin::Copies(_) => none,
                Origin::Image(_) => Effects { disturbs_kubelet: true, ..none },
            },
            Op::MoveSnapshots(_) => Effects { moves_snapshots: true, ..none },
            Op::RestartApiServer(_) => Effects { restarts_api_server: true, disturbs_kubelet: true, ..none },
            Op::CheckPorts(_) => Effects { only_looks: true, ..none },
            Op::Command(_) => Effects { is_opaque: true, ..none },
            Op::Cluster(cluster, op) => {
                let effects = op.effects();
                let moves_lead = matches!(effects.stops, Some(Stop::Member { .. }))
                    || matches!(effects.changes_members, Some(Membership::Remove { .. }))
                    || effects.copies_data && !cluster.unproven.is_empty();
                let is_paused = matches!(effects.stops, Some(Stop::Member { how: Interruption::Pause, .. }));
                let stops_or_starts = effects.stops.is_some() && !is_paused
                    || effects.starts.is_some()
                    || matches!(**op, ClusterOp::Remove { stop: true, .. });
                Effects {
                    holds_requests: moves_lead && cluster.has_api_servers,
                    disturbs_kubelet: stops_or_starts && cluster.runtime.unit() == KUBELET_UNIT,
                    ..effects
                }
            }
        }
    }
}

fn changes_trust(edit: &Edit) -> bool {
    match edit {
        Edit::Write { content, .. } => matches!(content, Content::Trust(_)),
        Edit::User(_)
        | Edit::Group(_)
        | Edit::Dir { .. }
        | Edit::Permissions { .. }
        | Edit::Record(_)
        | Edit::Link { .. }
        | Edit::HardLink { .. }
        | Edit::Pin { .. }
        | Edit::Delete(_)
        | Edit::DeleteTree(_)
        | Edit::HandOver { .. }
        | Edit::Enable(_)
        | Edit::Disable(_)
        | Edit::StopJob(_)
        | Edit::ForgetFailure(_)
        | Edit::Arm(_)
        | Edit::RebuildSystemTrust => false,
    }
}

impl ClusterOp {
    fn effects(&self) -> Effects {
        let none = Effects::default();
        let starting = Effects { starts: Some(Start::Awaited), ..Effects::default() };
        let member =
            |id: &Id, how, allow_downtime: &bool| Some(Stop::Member { id: *id, how, allow_downtime: *allow_downtime });
        match self {
            Self::Snapshot(_) => Effects { copies_data: true, ..none },
            Self::Version(VersionOp::CheckV2(_) | VersionOp::SaveIndex | VersionOp::Settle(_)) => none,
            Self::CheckServed { .. } => Effects { only_looks: true, ..none },
            Self::TryCertificates(_) => none,
            Self::Disconnect { .. } => Effects { disconnects: true, ..none },
            Self::Access(op) => {
                Effects { changes_access: true, removes_user: matches!(op, AccessOp::RemoveUser { .. }), ..none }
            }
            Self::Version(VersionOp::Lower(_)) => Effects { discards: Some(Loss::NewerFormat), ..none },
            Self::Bootstrap { bootstrap, .. } => {
                Effects { changes_members: Some(Membership::Bootstrap(bootstrap.member_ids())), ..starting }
            }
            Self::Join { launch, joiner } => Effects {
                stops: joiner.stop(),
                copies_data: true,
                changes_members: Some(Membership::Add { peer_url: launch.peer_url.clone(), is_new: joiner.is_blank() }),
                discards: matches!(joiner, super::Joiner::Superseded(_)).then_some(Loss::SetAside),
                ..starting
            },
            Self::Restart(restart) => {
                let how = if restart.was_running { Interruption::Restart } else { Interruption::Start };
                Effects { stops: member(&restart.member, how, &restart.allow_downtime), ..starting }
            }
            Self::Start => Effects { starts: Some(Start::Unawaited), ..none },
            Self::Stop { member: id, allow_downtime, .. } => {
                Effects { stops: member(id, Interruption::Hold, allow_downtime), ..none }
            }
            Self::Remove { member: id, votes, .. } => {
                Effects { changes_members: Some(Membership::Remove { id: *id, votes: *votes }), ..none }
            }
            Self::TakeDown(step, scope) => {
                let stop = match scope {
                    Scope::FormerMember(id) => Stop::FormerMember(*id),
                    Scope::WholeCluster => Stop::WholeCluster,
                    Scope::OtherSide => Stop::OtherSide,
                };
                match step {
                    TakeDown::Kill | TakeDown::Halt => Effects { stops: Some(stop), ..none },
                    TakeDown::SetAside(_) => Effects { discards: Some(Loss::SetAside), ..none },
                    TakeDown::Purge(_) => Effects { discards: Some(Loss::Purge), ..none },
                }
            }
            Self::Repair(repair) => match repair {
                Repair::Unpack { .. }
                | Repair::NoteLocks { .. }
                | Repair::CarryLocks(_)
                | Repair::Discard(_)
                | Repair::SetPeerUrl { .. }
                | Repair::Disarm { .. }
                | Repair::DisarmCorrupt => none,
                Repair::Fork(_) => Effects { copies_data: true, ..none },
                Repair::Halt { is_survivor: true, .. } => Effects { stops: Some(Stop::Survivor), ..none },
                Repair::Halt { is_survivor: false, .. } => Effects { stops: Some(Stop::WholeCluster), ..none },
                Repair::Swap { has_data, .. } => Effects { discards: has_data.then_some(Loss::SetAside), ..none },
                Repair::PutBack { .. } => Effects { discards: Some(Loss::Unused), ..none },
                Repair::Launch { members, .. } => {
                    Effects { changes_members: Some(Membership::Rebuilt(members.clone())), ..starting }
                }
                Repair::PutKeys(writes) => Effects {
                    discards: writes.iter().flatten().any(|write| write.replaces != 0).then_some(Loss::Values),
                    ..none
                },
                Repair::Compact => Effects { discards: Some(Loss::History), ..none },
                Repair::Defragment { member: id, allow_downtime, .. } => {
                    Effects { stops: member(id, Interruption::Pause, allow_downtime), ..none }
                }
            },
        }
    }
}
