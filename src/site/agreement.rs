//! Which members hold the same data.

use std::collections::{BTreeMap, BTreeSet};

use super::ClusterState;
use crate::etcd::Id;
use crate::etcd::last_words::Fatal;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Agreement {
    /// They were not compared.
    Unknown,
    Unanimous,
    /// A majority agrees, and these members differ from it.
    Outvoted(BTreeSet<Id>),
    /// They differ, and no majority agrees.
    Split,
}

impl Agreement {
    fn of(camps: &BTreeMap<u32, BTreeSet<Id>>) -> Self {
        let compared: usize = camps.values().map(BTreeSet::len).sum();
        let minority = camps.values().filter(|camp| camp.len() * 2 <= compared).flatten();
        match minority.copied().collect::<BTreeSet<Id>>() {
            _ if compared == 0 => Self::Unknown,
            outvoted if outvoted.is_empty() => Self::Unanimous,
            outvoted if outvoted.len() == compared => Self::Split,
            outvoted => Self::Outvoted(outvoted),
        }
    }

    pub fn is_disputed(&self) -> bool {
        matches!(self, Self::Outvoted(_) | Self::Split)
    }
}

impl ClusterState {
    /// The members that were compared and are still in the cluster, by their hash.
    pub fn camps(&self) -> BTreeMap<u32, BTreeSet<Id>> {
        let unlisted = self.unlisted_members.iter().map(|unlisted| unlisted.peer.id);
        let present: BTreeSet<Id> = self.members.iter().filter_map(|member| member.id).chain(unlisted).collect();
        let mut camps: BTreeMap<u32, BTreeSet<Id>> = BTreeMap::new();
        for (id, hash) in self.comparison.iter().flatten().flat_map(|hashes| &hashes.by_member) {
            if present.contains(id) {
                camps.entry(*hash).or_default().insert(*id);
            }
        }
        // A member that would not start beside some has thereby sided with the rest.
        for (id, words) in self.members.iter().filter_map(|member| member.id.zip(member.last_words.as_ref())) {
            let mut unopposed =
                camps.values_mut().filter(|camp| words.differs_from.iter().all(|id| !camp.contains(id)));
            if let (Fatal::Inconsistent, Some(camp), None) = (words.fatal, unopposed.next(), unopposed.next())
                && !words.differs_from.is_empty()
            {
                camp.insert(id);
            }
        }
        camps
    }

    pub fn agreement(&self) -> Agreement {
        Agreement::of(&self.camps())
    }

    /// The members that must not be the source of any copy: the outvoted, and those that alone gave no hash.
    pub fn unproven(&self) -> BTreeSet<Id> {
        let failed = self.comparison.iter().flatten().flat_map(|hashes| hashes.failed.keys().copied());
        self.outvoted().into_iter().chain(failed).collect()
    }

    pub fn outvoted(&self) -> BTreeSet<Id> {
        if let Agreement::Outvoted(members) = self.agreement() { members } else { BTreeSet::new() }
    }

    /// A member's host, or else what the cluster calls it.
    pub fn label(&self, id: Id) -> String {
        let listed = self.members.iter().find(|member| member.id == Some(id)).map(|member| member.host.name.clone());
        let unlisted =
            || self.unlisted_members.iter().find(|unlisted| unlisted.peer.id == id).map(|other| other.label());
        listed.or_else(unlisted).unwrap_or_else(|| id.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agreement(hashes: &[u32]) -> Agreement {
        let mut camps: BTreeMap<u32, BTreeSet<Id>> = BTreeMap::new();
        (1..).zip(hashes).for_each(|(id, hash)| camps.entry(*hash).or_default().extend([Id(id)]));
        Agreement::of(&camps)
    }

    #[test]
    fn only_a_majority_outvotes_a_member() {
        assert_eq!((agreement(&[]), agreement(&[1, 1, 1])), (Agreement::Unknown, Agreement::Unanimous));
        assert_eq!(agreement(&[1, 2, 1]), Agreement::Outvoted([Id(2)].into()));
        for split in [&[1, 2][..], &[1, 2, 3], &[1, 1, 2, 2]] {
            assert_eq!(agreement(split), Agreement::Split, "{split:?}");
        }
    }
}
