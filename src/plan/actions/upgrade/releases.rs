//! The releases on the hosts, before and after a change of version.

use std::collections::BTreeSet;

use super::goal::Route;
use super::legacy;
use crate::host::paths;
use crate::observe::HostFacts;
use crate::plan::actions::install;
use crate::plan::draft::Draft;
use crate::refusal::Refusal;
use crate::spec::{Host, KINDS};
use crate::version::Version;

pub fn stage(draft: &mut Draft<'_>, route: &Route, cleaning: Option<Version>) -> Result<(), Refusal> {
    let checkers: Vec<_> = cleaning.into_iter().flat_map(|release| legacy::checkers(route, release)).collect();
    // An image comes first, since it may bring the checker along.
    for (member, checker) in checkers.iter().filter(|(member, _)| !member.runtime.programs().are_in_an_image()) {
        install::with_etcdutl(draft, member, *checker)?;
    }
    for member in &route.state.members {
        route.steps.iter().try_for_each(|step| install::runnable(draft, member, *step))?;
    }
    checkers.iter().try_for_each(|(member, checker)| install::with_etcdutl(draft, member, *checker))
}

pub fn link_tools(draft: &mut Draft<'_>) {
    // Client hosts have no programs, so one that is away has not been left out of anything.
    let undone = draft.plan.left_undone.len();
    install::link_tools(draft);
    draft.plan.left_undone.truncate(undone);
}

/// Deletes the releases that no member of either cluster runs, or ran last.
pub fn prune(draft: &mut Draft<'_>, host: &Host, routes: &[Route]) {
    let members = draft.site.clusters.iter().filter_map(|state| state.member(&host.name));
    let mut running: BTreeSet<Version> = members.map(|member| member.version).collect();
    let previous = routes.iter().filter_map(|route| {
        let before = route.state.member(&host.name)?.version;
        Some((route.to, route.steps.iter().copied().chain([before]).filter(|step| *step < route.to).max()?))
    });
    let previous: Vec<(Version, Version)> = previous.collect();
    draft.edit(&host.name, |files| {
        // A cluster that the inventory does not enable has no member, but has a unit.
        running.extend(KINDS.iter().filter_map(|kind| files.facts.definition(kind).release));
        for version in obsolete(&installed(files.facts, host), &running, &previous) {
            files.delete(&host.layout.release_dir(version), "no member runs it, or ran it last");
        }
    });
}

fn installed(facts: &HostFacts, host: &Host) -> BTreeSet<Version> {
    let named = |path: &String| paths::file_name(path).parse().ok().filter(|v| host.layout.release_dir(*v) == *path);
    facts.entries_in(&host.layout.releases_dir()).filter_map(|(path, _)| named(path)).collect()
}

/// `previous` pairs a running release with one that it replaced. Where none is known, the next older one stands in.
fn obsolete(
    installed: &BTreeSet<Version>,
    running: &BTreeSet<Version>,
    previous: &[(Version, Version)],
) -> Vec<Version> {
    let mut kept = running.clone();
    kept.extend(previous.iter().map(|(_, before)| before));
    let unexplained = running.iter().filter(|release| previous.iter().all(|(after, _)| after != *release));
    kept.extend(unexplained.filter_map(|release| installed.range(..release).next_back()));
    installed.difference(&kept).copied().filter(|version| Some(version) < running.last()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_stays_while_a_member_runs_it_or_ran_it_last() {
        let [a, b, c, d, e] =
            [(4, 23), (5, 16), (5, 36), (6, 17), (7, 4)].map(|(minor, patch)| Version::v3(minor, patch));
        let all = BTreeSet::from([a, b, c, d, e]);
        assert_eq!(obsolete(&all, &[e].into(), &[(e, d)]), [a, b, c]);
        assert_eq!(obsolete(&all, &[e, a].into(), &[(e, d)]), [b, c]);
        assert_eq!(obsolete(&all, &[e, b].into(), &[(e, d)]), [c]);
        assert_eq!(obsolete(&all, &[c].into(), &[(c, a)]), [b]);
        assert_eq!(obsolete(&all, &[d].into(), &[]), [a, b]);
    }
}
