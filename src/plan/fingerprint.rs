//! What a plan's digest covers.
//!
//! Every variant and field is named here, so a new one does not compile until it is covered or left out. A field is left
//! out, with `_`, only if it is drawn anew for each run, follows a live cluster's size or leader, or repeats another.

#![deny(clippy::wildcard_enum_match_arm)]

use serde_json::{Value, json};

use super::change::*;
use super::{AccessOp, KeyWrite, Plan, Repair, SettingChange, V2Check, VersionOp, Work};
use crate::digest::{sha256, short};
use crate::etcd::access::AccessCall;
use crate::host::backup::Encryption;
use crate::host::edit::{Content, Edit};
use crate::host::paths::Pair;
use crate::host::wal::restored::Opening;
use crate::observe::paths::NetworkPath;
use crate::pki::Request;
use crate::playbook::{Bound, Instruction, SiteChange};
use crate::runtime::File;
use crate::runtime::staging::{Staging, Unpacking};
use crate::runtime::static_pod::ApiServer;
use crate::snapshot::Saving;
use crate::spec::Spec;

impl Plan {
    /// Equal for plans that do the same things to the same hosts and clusters, whoever leads and whichever keys are drawn.
    pub fn digest(&self) -> String {
        let mut parts = [self.archives.clone(), self.commands.clone(), self.subject.names()].concat();
        for step in self.steps.iter().chain(&self.forecast) {
            let throttle = match step.work {
                Work::Roll { changes: _, throttle } => Some(throttle),
                Work::Lanes { lanes: _, width: _ } => None,
            };
            for change @ Change { host, why: _, op } in step.changes() {
                parts.push(sha256(json!([host, change.describe(), throttle, of_op(op)]).to_string()));
            }
        }
        parts.sort();
        short(&sha256(parts.join("\n")), 16)
    }
}

/// A command that is not due now may be due in a later stage of the run.
pub(super) fn commands(spec: &Spec, tasks: &[Bound]) -> Vec<String> {
    let reloads = spec.hosts.iter().filter_map(|host| Some(json!([host.name, host.client_reload_command.as_ref()?])));
    let mut all: Vec<Value> = reloads.collect();
    for task in tasks {
        let Instruction::Site(jobs) = &task.work else { continue };
        for (host, job) in jobs {
            if let SiteChange::Command { script, is_secret: _, creates, unless } = job {
                all.push(json!([host, script, creates, unless]));
            }
        }
    }
    all.iter().map(|command| sha256(command.to_string())).collect()
}

fn of_op(op: &Op) -> Value {
    match op {
        Op::Edit(edit) => of_edit(edit),
        Op::Issue(issue) => {
            let Issue { role, authority: _, request, key, pair, certificate_file, key_file, record } = &**issue;
            let Request { name, is_unnamed, names, serves, lifetime_days } = request;
            let new_key = match key {
                KeySource::Kept(_) => None,
                KeySource::New(kind) => Some(kind),
            };
            let files = [certificate_file, key_file]
                .map(|PairFile { path, permissions }| json!([path, permissions.to_string()]));
            let subject =
                json!([name, is_unnamed, texts(names), each(record, |OnRecord { name, keepers: _ }| json!(name))]);
            json!([role.name(), subject, serves, lifetime_days, new_key, of_pair(pair), files])
        }
        Op::Release(Release { version, dir, origin }) => match origin {
            Origin::Archive { arch, host_has_gzip: _ } => json!([version, dir, "archive", arch.to_string()]),
            // Their paths lead through a process's ID.
            Origin::Copies(_) => json!([version, dir, "copies"]),
            Origin::Image(pod) => json!([version, dir, "image", pod.image]),
        },
        Op::CheckPorts(CheckPorts { listen, paths }) => {
            json!([listen, each(paths, |NetworkPath { from, to, address }| json!([from, to, address]))])
        }
        Op::Command(Command { action: _, target: _, is_secret: _, text, variables }) => {
            json!([text.expose(), variables])
        }
        Op::ProveBackups { job, insist } => json!([job.name, insist]),
        Op::MoveSnapshots(snapshots) => {
            let MoveSnapshots { cluster, installations: _, from, to, spare: _ } = &**snapshots;
            json!([cluster, from, to])
        }
        Op::RestartApiServer(restart) => {
            let ApiServerRestart { api_server: _, edit, stand_ins } = &**restart;
            json!([each(edit, of_edit), hosts(stand_ins)])
        }
        Op::UpdateKubeadmConfig(update) => {
            let KubeadmConfigUpdate { edit, api_servers: _ } = &**update;
            of_edit(edit)
        }
        Op::Cluster(cluster, op) => {
            let ClusterRef { kind, lineage: _, hosts: _, unproven: _, has_api_servers, runtime, peer_port: _ } =
                cluster;
            json!([kind.name, has_api_servers, runtime.unit(), of_cluster_op(op)])
        }
    }
}

/// A member goes by its host, since a new cluster's IDs are drawn. One that is removed may have no host.
fn of_cluster_op(op: &ClusterOp) -> Value {
    match op {
        // Which members could stand in follows their health, and changes nothing that was agreed to.
        ClusterOp::Snapshot(Snapshot { occasion, destination, stand_ins: _ }) => {
            json!([occasion, of_destination(destination)])
        }
        ClusterOp::Bootstrap { launch, bootstrap: _, blank } => json!([of_launch(launch), blank]),
        ClusterOp::Join { launch, joiner } => match joiner {
            Joiner::Blank => json!([of_launch(launch), "blank"]),
            Joiner::Superseded(_) => json!([of_launch(launch), "superseded"]),
            Joiner::Learner(_) => json!([of_launch(launch), "learner"]),
        },
        ClusterOp::Restart(restart) => of_restart(restart),
        ClusterOp::Start | ClusterOp::CheckServed { issuer: _, replaced: _ } => Value::Null,
        ClusterOp::TryCertificates(Trial { as_admin, as_member, undo }) => {
            json!([texts(as_admin), as_member.to_string(), each(undo, of_edit)])
        }
        ClusterOp::Disconnect { ports, spared } => json!([ports, spared]),
        ClusterOp::Access(op) => of_access(op),
        ClusterOp::TakeDown(step, scope) => {
            let scope = match scope {
                Scope::FormerMember(_) => "former member",
                Scope::WholeCluster => "whole cluster",
                Scope::OtherSide => "other side",
            };
            match step {
                TakeDown::Kill | TakeDown::Halt => json!(scope),
                TakeDown::SetAside(storage) | TakeDown::Purge(storage) => json!([scope, storage.arguments()]),
            }
        }
        ClusterOp::Repair(repair) => of_repair(repair),
        ClusterOp::Version(op) => match op {
            VersionOp::CheckV2(V2Check { etcdutl, storage, ignores_keys, snapshot_count }) => {
                json!([etcdutl, storage.arguments(), ignores_keys, snapshot_count])
            }
            VersionOp::SaveIndex => Value::Null,
            VersionOp::Lower(series) | VersionOp::Settle(series) => json!(series),
        },
        ClusterOp::Stop { member: _, edits, allow_downtime } => json!([each(edits, of_edit), allow_downtime]),
        ClusterOp::Remove { member, votes, stop } => json!([member, votes, stop]),
    }
}

fn of_access(op: &AccessOp) -> Value {
    let of_call = |call: &AccessCall| match call {
        // A digest is shown, and a short password could be guessed from it.
        AccessCall::AddUser { user, password: _ } => json!(["add user", user]),
        AccessCall::SetPassword { user, password: _ } => json!(["set password", user]),
        AccessCall::DeleteUser(user) => json!(["delete user", user]),
        AccessCall::AddRole(role) => json!(["add role", role]),
        AccessCall::DeleteRole(role) => json!(["delete role", role]),
        AccessCall::GrantRole { user, role } => json!(["grant role", user, role]),
        AccessCall::RevokeRole { user, role } => json!(["revoke role", user, role]),
        AccessCall::Grant { role, right } => json!(["grant", role, right.to_string()]),
        AccessCall::Revoke { role, right } => json!(["revoke", role, right.to_string()]),
        AccessCall::Enable(is_on) => json!(is_on),
    };
    match op {
        AccessOp::SetUser { user: _, calls, afresh } => json!([each(calls, of_call), each(afresh, of_call)]),
        AccessOp::RemoveUser { user: _, calls } => each(calls, of_call),
        AccessOp::Enable(is_on) => json!(is_on),
    }
}

fn of_restart(restart: &Restart) -> Value {
    let Restart {
        member: _,
        launch,
        check,
        was_running,
        adopts,
        allow_downtime,
        edits,
        settings,
        tidy,
        old_peer_url,
        fallback,
        dependents,
    } = restart;
    let settings: Vec<_> = settings.iter().map(SettingChange::exposed).collect();
    let fallback = each(fallback, |Fallback { edits, version, client_listeners }| {
        json!([each(edits, of_edit), version, texts(client_listeners)])
    });
    let how = json!([of_check(check), was_running, adopts, allow_downtime, old_peer_url, hosts(dependents)]);
    json!([of_launch(launch), how, each(edits, of_edit), settings, each(tidy, of_edit), fallback])
}

fn of_repair(repair: &Repair) -> Value {
    match repair {
        Repair::Unpack { staging, unpacking, sha256 } => {
            let Unpacking { tool, name, peer_url, bootstrap: _, bump, trial, digest, opening } = unpacking;
            let Opening { index, revoked } = opening;
            json!([
                of_staging(staging),
                tool,
                name,
                peer_url,
                bump.is_some(),
                trial,
                digest,
                sha256,
                index.is_some(),
                revoked
            ])
        }
        Repair::NoteLocks { logs, companions } => {
            json!([each(logs, |(host, storage)| json!([host, storage.wal_dir()])), companions])
        }
        Repair::CarryLocks(stagings) => each(stagings, |(host, staging)| json!([host, of_staging(staging)])),
        Repair::Halt { edits, is_survivor } => json!([each(edits, of_edit), is_survivor]),
        Repair::Fork(staging) => of_staging(staging),
        Repair::Swap { staging, has_data, mark: _ } => json!([of_staging(staging), has_data]),
        Repair::PutBack { storage, mark, is_restored } => json!([storage.arguments(), mark, is_restored]),
        Repair::Discard(storage) => json!(storage.arguments()),
        Repair::Launch { launch, db_size: _, members: _, has_moved, check } => {
            json!([of_launch(launch), has_moved, of_check(check)])
        }
        Repair::SetPeerUrl { member: _, peer_url } => json!(peer_url),
        Repair::PutKeys(writes) => each(writes.iter().flatten(), |KeyWrite { key, value, replaces, prerequisites }| {
            // A live owner's value changes with its status, and its UID is in the key's own value.
            let needed: Vec<String> = prerequisites.iter().map(|needed| hex::encode(&needed.key)).collect();
            json!([hex::encode(key), sha256(&value.0), replaces, needed])
        }),
        Repair::Defragment { member: _, data_dir, allow_downtime } => json!([data_dir, allow_downtime]),
        Repair::Disarm { quota } => json!(quota),
        Repair::Compact | Repair::DisarmCorrupt => Value::Null,
    }
}

fn of_destination(destination: &Destination) -> Value {
    match destination {
        Destination::Host(place) => {
            // The path of etcdctl may lead through a process's ID.
            let OnHost {
                dir,
                installation: _,
                origin: _,
                etcdctl: _,
                keep,
                upgrade,
                is_before_restore,
                encryption,
                uploader,
            } = &**place;
            let encryption =
                each(encryption, |Encryption { recipients, ca, files }| json!([recipients, of_pair(ca), files]));
            json!([dir, keep, upgrade, is_before_restore, encryption, uploader.is_some()])
        }
        Destination::Local(saving) => {
            // The file's name may hold the time.
            let Saving { out: _, recipients, ca, files } = &**saving;
            json!(["the workstation", recipients, ca.is_some(), files])
        }
    }
}

fn of_edit(edit: &Edit) -> Value {
    let details = match edit {
        Edit::Write { path: _, content, permissions, before: _ } => match content {
            Content::Text(_) | Content::Private(_) => json!([permissions.to_string(), content.expose()]),
            Content::Generated(_) | Content::Trust(_) | Content::Bytes(_) => json!(permissions.to_string()),
        },
        Edit::Dir { path: _, permissions } | Edit::Permissions { path: _, permissions } => {
            json!(permissions.to_string())
        }
        Edit::Link { path: _, target } => json!(["symbolic", target]),
        Edit::HardLink { path: _, source } => json!(["hard", source]),
        Edit::Pin { path: _, source } => json!(["pin", source]),
        Edit::HandOver { storage, user } => json!([storage.arguments(), user]),
        Edit::DeleteTree(_) => json!("tree"),
        // The rest of a record holds IDs and tokens that are drawn.
        Edit::Record(record) => json!(record.revoked),
        // These are all in what the plan shows.
        Edit::User(_)
        | Edit::Group(_)
        | Edit::Delete(_)
        | Edit::Enable(_)
        | Edit::Disable(_)
        | Edit::StopJob(_)
        | Edit::ForgetFailure(_)
        | Edit::Arm(_)
        | Edit::RebuildSystemTrust => Value::Null,
    };
    json!([edit.describe(), details])
}

fn of_launch(Launch { name, peer_url, version, client_listeners, storage, files }: &Launch) -> Value {
    let files = each(files, |File { path, text, mode }| json!([path, text, mode]));
    json!([name, peer_url, version, texts(client_listeners), storage.arguments(), files])
}

fn of_staging(Staging { kind: _, runtime: _, storage, user, etcd, quota_backend_bytes, settings }: &Staging) -> Value {
    json!([storage.arguments(), user, etcd, quota_backend_bytes, settings])
}

fn of_check(check: &InitialCheck) -> Value {
    match check {
        InitialCheck::Off => json!("off"),
        InitialCheck::Skippable(settings) => json!(settings),
        InitialCheck::Required => json!("required"),
    }
}

fn of_pair(Pair { certificate, key }: &Pair) -> Value {
    json!([certificate, key])
}

fn hosts(api_servers: &[(String, ApiServer)]) -> Value {
    each(api_servers, |(host, _)| json!(host))
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Value {
    each(items, |item| item.to_string().into())
}

fn each<T>(items: impl IntoIterator<Item = T>, describe: impl Fn(T) -> Value) -> Value {
    items.into_iter().map(describe).collect()
}
