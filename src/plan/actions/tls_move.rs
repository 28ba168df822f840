//! Moves a cluster from plain HTTP to TLS, with a roll for each step.

use crate::diagnostic::Diagnostic;
use crate::env_file;
use crate::host::paths::Role;
use crate::pki::{Demands, Name};
use crate::plan::Consequence;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Lifecycle, MemberState, PeerTls, TlsStage, tls};
use crate::spec::{ClientTls, Host};
use crate::units::list;
use crate::version::Version;

/// Refuses what the inventory asks for and no sequence of rolls would give.
pub fn check(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let Some(least) = TlsStage::least(&state.members) else { return Ok(()) };
    let (name, wanted) = (state.kind.name, &state.spec);
    let running = || state.members.iter().filter_map(|member| member.running_tls);
    let undone = [
        ("peer", wanted.peer_tls == Some(false) && running().any(|own| own.peer == PeerTls::Tls)),
        ("client", wanted.client_tls == Some(ClientTls::Plain) && running().any(|own| own.client != ClientTls::Plain)),
    ];
    if let Some((side, _)) = undone.into_iter().find(|(_, is_undone)| *is_undone) {
        return Err(Reason::Mismatch
            .refuse(format!("{name} uses TLS for its {side}s, and etcdform never takes that away"))
            .hint(format!("leave etcd_{side}_tls out, or set it to true")));
    }
    let changes = least.next(wanted) != least || wanted.client_tls.is_some_and(|client| client != least.client);
    if changes {
        state.require_may_change_schemes()?;
    }
    let opens_both = least.client != ClientTls::Both && wanted.client_tls.is_some_and(|client| client != least.client);
    // These releases may hand the plain gRPC connections of a shared port to their TLS server.
    let mixes_up =
        |version: &Version| *version < Version::v3(4, 25) || (Version::v3(5, 0)..Version::v3(5, 8)).contains(version);
    if let Some(version) = state.members.iter().map(|member| member.version).find(mixes_up).filter(|_| opens_both) {
        draft.warn(
            Diagnostic::new(format!("etcd {version} may drop plain clients when it starts with both schemes"))
                .detail("each restart is checked for that, and taken back; a later reboot is not")
                .hint("upgrade first, to 3.4.25, 3.5.8 or later"),
        );
    }
    let moves_peers = wanted.peer_tls == Some(true) && least.peer != PeerTls::Tls;
    let unfit = state.members.iter().filter_map(|member| peer_fault(draft, state, member));
    let unfit: Vec<String> = unfit.filter(|_| moves_peers && !draft.given.spec.certificates.managed).collect();
    if unfit.is_empty() {
        return Ok(());
    }
    Err(Reason::Certificates
        .refuse(format!("the members of {name} could not reach each other with their certificates"))
        .details(unfit)
        .hint("replace them, or set etcd_ca_dir to have etcdform issue them"))
}

/// A fault that would show only as the last member moves, since until then the others dial that one in plain HTTP.
fn peer_fault(draft: &Draft<'_>, state: &ClusterState, member: &MemberState) -> Option<String> {
    let Host { name, layout, .. } = &member.host;
    let path = layout.leaf(Role::Peer, name).certificate;
    let certificates = draft.hosts.get(name)?.certificates(&path);
    let (leaf, chain) = certificates.split_first()?;
    let (address, _) = env_file::address(&member.addresses.peer_url)?;
    let names = vec![Name::of(&address)];
    let demands = Demands { names, serves: true, authenticates: true, ..Demands::default() };
    if let Some(fault) = demands.faults(leaf, chain).first() {
        return Some(format!("{path} on {name} {fault}"));
    }
    let distrusts = |other: &&Host| {
        let cas = draft.hosts.get(&other.name).map(|facts| facts.certificates(&other.layout.ca_for(Role::Peer)));
        !Demands { cas: cas.as_deref(), ..Demands::default() }.faults(leaf, chain).is_empty()
    };
    let other = state.members.iter().map(|other| &other.host).find(distrusts)?;
    Some(format!("{path} on {name} is from no CA that {} trusts", other.name))
}

/// Gives the members their next step, once the plan so far has brought all of them to the last. False if there is none.
pub fn advance(draft: &mut Draft<'_>, state: &ClusterState) -> bool {
    let state = draft.current(state);
    let Some(least) = TlsStage::least(&state.members).filter(|_| state.lifecycle == Lifecycle::Live) else {
        return false;
    };
    let next = least.next(&state.spec);
    if next == least {
        return false;
    }
    let is_behind = |host: &&String| {
        let member = state.member(host);
        !draft.concerns(host)
            || !draft.hosts.contains_key(*host)
            || member.is_some_and(|m| m.running_tls != Some(m.tls))
    };
    let voters = state.members.iter().filter(|member| member.votes).map(|member| &member.host.name);
    // It has no ID yet, by which its restart could be planned.
    if let Some(joiner) = state.members.iter().find(|member| member.is_established() && member.id.is_none()) {
        let message = format!("the move of {} to TLS goes on once {} has joined", state.kind.name, joiner.host.name);
        draft.leave_undone(Diagnostic::new(message).hint("run `etcdform apply` again"));
        return false;
    }
    if !state.is_whole() || voters.into_iter().any(|host| is_behind(&host)) {
        draft.leave_undone(
            Diagnostic::new(format!("the move of {} to TLS waits for all of its members", state.kind.name))
                .hint("run `etcdform apply` without --limit once each is in the inventory and serves"),
        );
        return false;
    }
    if next.client == ClientTls::Tls && least.client != ClientTls::Tls {
        let cluster = state.kind.name;
        if !may_close(draft, &state) {
            draft.foretell(Consequence::RestartsAfterPause { cluster, purpose: "to close its plain HTTP listeners" });
            return false;
        }
        draft.foretell(Consequence::PlainListenersClose { cluster });
    }
    draft.update_cluster(&state, |state| tls::assign(&state.spec, &mut state.members, true, true));
    true
}

fn may_close(draft: &mut Draft<'_>, state: &ClusterState) -> bool {
    let name = state.kind.name;
    draft.plan.closes_plain_listeners.push(name);
    let Some(clients) = draft.given.facts.plain_clients.get(name) else { return true };
    if !clients.undecided.is_empty() {
        let message =
            format!("whether these clients of {name} use TLS could not be told: {}", list(&clients.undecided));
        draft.warn(Diagnostic::new(message).hint("check them first, since any that uses plain HTTP will be cut off"));
    }
    if clients.plain.is_empty() {
        return true;
    }
    let problem = Diagnostic::new(format!("these clients of {name} still use plain HTTP: {}", list(&clients.plain)));
    if draft.given.request.allow_downtime {
        draft.warn(problem.detail("they will be cut off"));
        return true;
    }
    let has_patroni = clients.plain.iter().any(|client| client.starts_with("patroni "));
    let advice =
        has_patroni.then_some("Patroni picks any advertised URL, unless its etcd3 section has `use_proxies: true`");
    draft.pause_at_end(problem.details(advice).detail("the members go on serving both plain HTTP and TLS").hint(
        "give them certificates from `etcdform certs issue` and https:// endpoints, then apply again; --allow-downtime cuts them off",
    ));
    false
}
