//! Keeps back each object on whose return a controller would delete something. Such a deletion does not stop at what was
//! put back: it goes on to a volume's data, to pods that were adopted meanwhile, and to whatever a finalizer stands for.

use std::collections::{BTreeMap, BTreeSet};

use super::Candidate;
use crate::etcd::Value;
use crate::kubernetes::fate::{self, Binding};
use crate::kubernetes::object::{self, Metadata, Owner};
use crate::kubernetes::registry::{CLAIMS, JOBS, ObjectKey, PODS, STATEFUL_SETS, VOLUMES};
use crate::plan::Prerequisite;

/// These record the state of something outside etcd. An old reclaim policy, binding or taint would be acted on.
const NEVER_REPLACED: [&str; 5] =
    [VOLUMES, CLAIMS, "volumeattachments", "snapshot.storage.k8s.io/volumesnapshotcontents", "minions"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Harm {
    Unclaimed,
    UnknownClaim,
    Orphaned,
    Expired,
    ScaledDown,
    Outdated,
}

impl Harm {
    /// What would happen, and what a person can do.
    pub fn explanation(self) -> (&'static str, &'static str) {
        match self {
            Self::Unclaimed => (
                "Kubernetes reclaims a volume that lacks its claim, which can delete its data",
                "bring the claim back first, with --namespace; if it has been created anew, create the volume with kubectl",
            ),
            Self::UnknownClaim => (
                "a volume that lacks its claim can lose its data, and these or their claims cannot be read",
                "create the volumes with kubectl and the reclaim policy Retain, or use `etcdform restore`",
            ),
            Self::Orphaned => (
                "the garbage collector would delete them and all that they hold, for lack of a lasting owner",
                "bring their owners back with them, or first; an owner that was created anew does not count",
            ),
            Self::Expired => (
                "Kubernetes deletes a finished Job that has a time to live, with all that it owns",
                "`etcdform keys get` shows such a Job",
            ),
            Self::ScaledDown => (
                "a StatefulSet could scale down, and delete the claims of the pods beyond its replicas",
                "create or scale it with kubectl",
            ),
            Self::Outdated => (
                "Kubernetes would act on the old state of a live volume, claim, snapshot or node",
                "change them with kubectl",
            ),
        }
    }
}

/// An object that will be there, and stay.
struct Standing<'a> {
    key: &'a [u8],
    object: ObjectKey<'a>,
    value: &'a Value,
    uid: Option<String>,
    /// It is live, or will be, with the value that it had in the source.
    is_from_source: bool,
    is_put_back: bool,
}

impl Standing<'_> {
    fn is(&self, owner: &Owner, of: ObjectKey<'_>) -> bool {
        // The UID of an encrypted one cannot be read, but the source has only one of each kind and name.
        let is_its_kind = || {
            let plural = self.object.kind();
            plural.starts_with(owner.kind.to_lowercase().trim_end_matches('y'))
        };
        self.object.namespace.is_none_or(|namespace| of.namespace == Some(namespace))
            && self.uid.as_ref().map_or_else(|| self.is_from_source && is_its_kind(), |uid| *uid == owner.uid)
    }

    fn prerequisite(&self) -> Prerequisite {
        Prerequisite { key: self.key.to_vec(), value: self.value.clone() }
    }
}

/// By name.
#[derive(Default)]
struct Afterwards<'a> {
    standing: BTreeMap<&'a str, Vec<Standing<'a>>>,
}

impl<'a> Afterwards<'a> {
    fn add(&mut self, one: Standing<'a>) {
        let same_name = self.standing.entry(one.object.name).or_default();
        same_name.retain(|other| other.key != one.key);
        same_name.push(one);
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Standing<'a>> {
        self.standing.get(name).into_iter().flatten()
    }

    /// One is not enough. A missing owner has the collector look at the others, and it remembers that those were gone.
    fn owners(&self, key: ObjectKey<'_>, about: Option<&Metadata>) -> Result<Vec<&Standing<'a>>, Harm> {
        // A pod that comes back goes again if its node is gone, or if its controller has replaced it.
        let lasts = |one: &&Standing<'_>| !(key.resource == CLAIMS && one.is_put_back && one.object.resource == PODS);
        let find = |owner: &Owner| self.named(&owner.name).filter(lasts).find(|one| one.is(owner, key));
        about.iter().flat_map(|about| &about.owners).map(|owner| find(owner).ok_or(Harm::Orphaned)).collect()
    }

    fn claim(&self, volume: &str, value: &[u8]) -> Result<Option<&Standing<'a>>, Harm> {
        let wanted = match fate::binding(value).ok_or(Harm::UnknownClaim)? {
            Binding::Unbound => return Ok(None),
            Binding::Released => return Err(Harm::Unclaimed),
            Binding::To(claim) => claim,
        };
        let key = ObjectKey { resource: CLAIMS, namespace: Some(&wanted.namespace), name: &wanted.name };
        let claim = self.named(key.name).find(|one| one.object == key).ok_or(Harm::Unclaimed)?;
        // Kubernetes also deletes a volume whose claim is bound to another.
        let is_mutual = fate::volume_of(&claim.value.0).is_some_and(|name| name == volume);
        if *claim.uid.as_ref().ok_or(Harm::UnknownClaim)? == wanted.uid && is_mutual {
            return Ok(Some(claim));
        }
        Err(Harm::Unclaimed)
    }

    fn judge(&self, one: &Candidate<'_>, pods: &[Pod<'_>]) -> Result<Vec<Prerequisite>, Harm> {
        let Some(key) = one.object else { return Ok(Vec::new()) };
        let value = &one.held.value.0[..];
        if one.live.is_some() && NEVER_REPLACED.contains(&key.resource) {
            return Err(Harm::Outdated);
        }
        if key.resource == JOBS && fate::expires(value) {
            return Err(Harm::Expired);
        }
        if key.resource == STATEFUL_SETS && pods.iter().any(|pod| pod.is_condemned_by(key, value)) {
            return Err(Harm::ScaledDown);
        }
        let owners = self.owners(key, one.metadata.as_ref())?;
        let mut sets = owners.iter().filter(|owner| owner.object.resource == STATEFUL_SETS);
        if Pod::at(key, true).is_some_and(|pod| sets.any(|set| pod.is_condemned_by(set.object, &set.value.0))) {
            return Err(Harm::ScaledDown);
        }
        let claim = if key.resource == VOLUMES { self.claim(key.name, value)? } else { None };
        Ok(owners.into_iter().chain(claim).map(Standing::prerequisite).collect())
    }
}

/// One that is named as a StatefulSet names its own.
struct Pod<'a> {
    namespace: Option<&'a str>,
    set: &'a str,
    ordinal: i64,
    is_in_source: bool,
}

impl<'a> Pod<'a> {
    fn at(key: ObjectKey<'a>, is_in_source: bool) -> Option<Self> {
        let (set, ordinal) = fate::place_in_set(key.name).filter(|_| key.resource == PODS)?;
        Some(Self { namespace: key.namespace, set, ordinal, is_in_source })
    }

    fn is_condemned_by(&self, set: ObjectKey<'_>, value: &[u8]) -> bool {
        if (self.namespace, self.set) != (set.namespace, set.name) {
            return false;
        }
        if object::is_encrypted(value) {
            return !self.is_in_source;
        }
        fate::spared_ordinals(value).is_some_and(|spared| !spared.contains(&self.ordinal))
    }
}

#[derive(Default)]
pub(super) struct Verdict<'c, 'a> {
    pub safe: Vec<&'c Candidate<'a>>,
    /// By key. The engine looks at these again just before it writes that key.
    pub prerequisites: BTreeMap<&'a [u8], Vec<Prerequisite>>,
    pub kept_back: BTreeMap<Harm, Vec<&'a [u8]>>,
}

/// `relatives` are live objects, which need not be among `all`.
pub(super) fn judge<'c, 'a>(
    registry: &str,
    all: &'c [Candidate<'a>],
    mut due: Vec<&'c Candidate<'a>>,
    relatives: &'a BTreeMap<Vec<u8>, Value>,
) -> Verdict<'c, 'a> {
    let chosen: BTreeSet<&[u8]> = all.iter().map(|one| one.key).collect();
    let others =
        relatives.iter().filter(|(key, _)| !chosen.contains(&key[..])).map(|(key, value)| (&key[..], value, false));
    let live = all.iter().filter_map(|one| one.live.map(|live| (one.key, &live.value, live.value == one.held.value)));
    let (mut afterwards, mut pods) = (Afterwards::default(), Vec::new());
    for (key, value, is_from_source) in live.chain(others) {
        let Some(object) = ObjectKey::parse(registry, key) else { continue };
        pods.extend(Pod::at(object, chosen.contains(key)));
        let about = object::metadata(&value.0);
        if !about.as_ref().is_some_and(|about| about.is_being_deleted) {
            let uid = about.map(|about| about.uid);
            afterwards.add(Standing { key, object, value, uid, is_from_source, is_put_back: false });
        }
    }
    // Each round admits what the earlier ones have given an owner or a claim.
    let mut verdict = Verdict::default();
    loop {
        let waiting = due.len();
        verdict.kept_back.clear();
        for one in std::mem::take(&mut due) {
            match afterwards.judge(one, &pods) {
                Ok(prerequisites) => {
                    verdict.safe.push(one);
                    verdict.prerequisites.insert(one.key, prerequisites);
                    let Some(object) = one.object else { continue };
                    let (value, uid) = (&one.held.value, one.metadata.as_ref().map(|about| about.uid.clone()));
                    let is_put_back = one.live.is_none();
                    afterwards.add(Standing { key: one.key, object, value, uid, is_from_source: true, is_put_back });
                }
                Err(harm) => {
                    verdict.kept_back.entry(harm).or_default().push(one.key);
                    due.push(one);
                }
            }
        }
        if due.len() == waiting {
            return verdict;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::etcd::Stored;
    use crate::keyspace::Held;

    type Object = (&'static str, Json);
    const VOLUME: &str = "persistentvolumes/v";
    const CLAIM: &str = "persistentvolumeclaims/n/c";
    const SET: &str = "statefulsets/n/db";

    fn plain(key: &'static str, uid: &str) -> Object {
        (key, json!({"metadata": {"uid": uid}}))
    }

    fn encrypted(key: &'static str) -> Object {
        (key, json!("k8s:enc:aescbc:v1:key:..."))
    }

    fn with((key, mut object): Object, part: &str, value: Json) -> Object {
        object[part] = value;
        (key, object)
    }

    fn owned((key, mut object): Object, kind: &str, name: &str, uid: &str) -> Object {
        object["metadata"]["ownerReferences"] = json!([{"kind": kind, "name": name, "uid": uid}]);
        (key, object)
    }

    fn volume() -> Object {
        with(plain(VOLUME, "v"), "spec", json!({"claimRef": {"namespace": "n", "name": "c", "uid": "c"}}))
    }

    fn claim(uid: &str, volume: &str) -> Object {
        with(plain(CLAIM, uid), "spec", json!({"volumeName": volume}))
    }

    fn set(replicas: u32, when_scaled: &str) -> Object {
        let spec = json!({"replicas": replicas, "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled}});
        with(plain(SET, "s"), "spec", spec)
    }

    /// What is kept back if all of `held` is to be written over `live`.
    fn harms(held: &[Object], live: &[Object]) -> Vec<Harm> {
        let stored = |(key, object): &Object| {
            let text = object.as_str().map_or_else(|| object.to_string(), str::to_owned);
            (format!("/registry/{key}").into_bytes(), Value(text.as_bytes().into()))
        };
        let live: BTreeMap<_, _> = live.iter().map(stored).collect();
        let both = |(key, value)| {
            let now =
                live.get(&key).map(|value| Stored { value: value.clone(), revision: 2, created: 1, is_leased: false });
            (key, Held { revision: 1, created: 1, size: 0, is_leased: false, value }, now)
        };
        let keys: Vec<(Vec<u8>, _, _)> = held.iter().map(stored).map(both).collect();
        let all: Vec<_> =
            keys.iter().map(|(key, held, now)| Candidate::new("/registry", key, held, now.as_ref())).collect();
        let verdict = judge("/registry", &all, all.iter().collect(), &live);
        verdict.kept_back.iter().flat_map(|(harm, keys)| keys.iter().map(|_| *harm)).collect()
    }

    #[test]
    fn a_volume_goes_back_only_to_the_very_claim_that_it_had() {
        assert_eq!(harms(&[volume(), claim("c", "v")], &[]), []);
        assert_eq!(harms(&[volume()], &[claim("c", "v")]), []);
        assert_eq!(harms(&[with(volume(), "spec", json!({}))], &[]), []);
        let ending = with(claim("c", "v"), "metadata", json!({"uid": "c", "deletionTimestamp": "2026"}));
        for live in [vec![], vec![claim("anew", "v")], vec![claim("c", "other")], vec![ending]] {
            assert_eq!(harms(&[volume()], &live), [Harm::Unclaimed], "{live:?}");
        }
        let released = with(volume(), "status", json!({"phase": "Released"}));
        assert_eq!(harms(&[released, claim("c", "v")], &[]), [Harm::Unclaimed]);
        assert_eq!(harms(&[encrypted(VOLUME), claim("c", "v")], &[]), [Harm::UnknownClaim]);
        assert_eq!(harms(&[volume(), encrypted(CLAIM)], &[]), [Harm::UnknownClaim]);
        assert_eq!(harms(&[volume()], &[volume(), claim("c", "v")]), [Harm::Outdated]);
    }

    #[test]
    fn what_would_be_collected_is_kept_back_with_all_that_hangs_on_it() {
        let under = |owner: &[Object], (kind, name), live: &[Object]| {
            harms(&[&[volume(), owned(claim("c", "v"), kind, name, "s")], owner].concat(), live)
        };
        let (lost, of_set) = ([Harm::Unclaimed, Harm::Orphaned], ("StatefulSet", "db"));
        assert_eq!(under(&[plain(SET, "s")], of_set, &[]), []);
        assert_eq!(under(&[], of_set, &[plain(SET, "s")]), []);
        assert_eq!(under(&[encrypted(SET)], of_set, &[]), []);
        assert_eq!(under(&[], of_set, &[]), lost);
        let owners = json!([{"name": "db", "uid": "s"}, {"name": "gone", "uid": "g"}]);
        let shared = with(plain(CLAIM, "c"), "metadata", json!({"uid": "c", "ownerReferences": owners}));
        assert_eq!(harms(&[shared, plain(SET, "s")], &[]), [Harm::Orphaned]);
        assert_eq!(under(&[], of_set, &[plain(SET, "anew")]), lost);
        assert_eq!(under(&[], of_set, &[encrypted(SET)]), lost);
        assert_eq!(under(&[encrypted("secrets/n/db")], of_set, &[]), lost);
        assert_eq!(under(&[plain("pods/n/p", "s")], ("Pod", "p"), &[]), lost);
        let job =
            with(plain("jobs/n/j", "s"), "status", json!({"conditions": [{"type": "Complete", "status": "True"}]}));
        assert_eq!(under(std::slice::from_ref(&job), ("Job", "j"), &[]), []);
        let job = with(job, "spec", json!({"ttlSecondsAfterFinished": 60}));
        assert_eq!(under(&[job], ("Job", "j"), &[]), [Harm::Unclaimed, Harm::Orphaned, Harm::Expired]);
    }

    #[test]
    fn no_stateful_set_is_made_to_delete_claims() {
        let third = || plain("pods/n/db-2", "p");
        assert_eq!(harms(&[set(2, "Delete")], &[set(3, "Delete"), third()]), [Harm::ScaledDown]);
        assert_eq!(harms(&[set(2, "Delete")], &[third()]), [Harm::ScaledDown]);
        assert_eq!(harms(&[encrypted(SET)], &[third()]), [Harm::ScaledDown]);
        assert_eq!(harms(&[owned(third(), "StatefulSet", "db", "s")], &[set(2, "Delete")]), [Harm::ScaledDown]);
        assert_eq!(harms(&[set(3, "Delete")], &[third()]), []);
        assert_eq!(harms(&[set(2, "Retain")], &[third()]), []);
    }
}
