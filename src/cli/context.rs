//! From the common options to an inventory and a session, and the commands that need no host.

use std::io::Write;
use std::sync::Arc;

use super::args::{Common, FetchArgs};
use super::terminal::{self, Terminal};
use super::{fetch, init, inventory, output};
use crate::diagnostic::Diagnostic;
use crate::inventory::{AnsibleConfig, Gathered, Inventory, Resolved, Sources};
use crate::release::Store;
use crate::run::{Error, Exit, Session};
use crate::secret::Secret;
use crate::spec::{KINDS, Proxy, ReleaseSource, Retries};
use crate::ssh::{self, Prompter};
use crate::transport::OverSsh;

pub fn usage(problem: Diagnostic) -> Error {
    Exit::Usage.because(problem)
}

/// An inventory that is named but missing stays an error, or a slip would turn the command on another cluster.
pub fn read_ansible_cfg(common: &mut Common, is_default_inventory: bool) {
    common.ansible = AnsibleConfig::find();
    if !is_default_inventory || common.inventory.iter().any(|path| path.symlink_metadata().is_ok()) {
        common.ansible.inventory = None;
    }
}

fn ask_vault_password(common: &Common) -> Result<Option<Secret>, Error> {
    common.ask_vault_pass.then(|| terminal::password("vault", "use --vault-password-file")).transpose().map_err(usage)
}

pub fn read_inventory(common: &Common) -> Result<(Inventory, Resolved), Error> {
    common.ansible.warnings.iter().for_each(output::warning);
    let (paths, named_at) = common.ansible.inventory.clone().unzip();
    let refuse = |mut problems: Vec<Diagnostic>| {
        if let (Some(first), Some(place)) = (problems.first_mut(), &named_at) {
            first.details.push(format!("{place} names this inventory; -i names another"));
        }
        Exit::Usage.because_of(problems)
    };
    let sources = Sources {
        paths: paths.unwrap_or_else(|| common.inventory.clone()),
        extra_vars: common.extra_vars.clone(),
        vault_password_files: common.vault_password_file.clone(),
        vault_password: ask_vault_password(common)?,
        user: common.user.clone(),
        private_key: common.private_key.clone(),
        force_become: common.force_become,
        ansible: common.ansible.clone(),
    };
    let inventory = Inventory::load(&sources).map_err(refuse)?;
    let resolved = inventory.resolve(&Gathered::new()).map_err(refuse)?;
    resolved.warnings.iter().for_each(output::warning);
    let disabled = KINDS
        .iter()
        .find(|kind| common.cluster.as_deref() == Some(kind.name) && resolved.spec.cluster(kind.name).is_none());
    match disabled {
        Some(kind) => Err(usage(
            Diagnostic::new(format!("the inventory does not enable {}", kind.name))
                .hint(format!("set {}cluster_enabled: true", kind.variable_prefix)),
        )),
        None => Ok((inventory, resolved)),
    }
}

/// Reads the inventory. Nothing is dialled until the session first observes.
pub fn open(common: &Common) -> Result<Session, Error> {
    open_with(common, ssh::Patience::default())
}

pub fn open_with(common: &Common, patience: ssh::Patience) -> Result<Session, Error> {
    let (inventory, resolved) = read_inventory(common)?;
    let ask = || terminal::password("sudo", "set ansible_become_password");
    let options = ssh::Options {
        known_hosts: common.known_hosts.clone(),
        accept_new_host_keys: common.accept_new_host_keys,
        sudo_password: common.ask_become_pass.then(ask).transpose().map_err(usage)?,
        retries: resolved.spec.retries,
        patience,
        fallbacks: ssh::Fallbacks {
            user: common.ansible.remote_user.clone(),
            private_key: common.ansible.private_key_file.clone(),
            connect_timeout: common.ansible.timeout,
            skips_host_keys: common.ansible.skips_host_keys.clone(),
        },
    };
    let prompter = terminal::is_attended().then(|| Arc::new(Terminal) as Arc<dyn Prompter>);
    let store = Store::new(&resolved.spec.proxy, resolved.spec.retries);
    Ok(Session::new(inventory, resolved, Box::new(OverSsh(ssh::Dialer::new(options, prompter))), store))
}

pub async fn init(args: &init::InitArgs, common: &Common) -> Result<Exit, Error> {
    let [path] = &common.inventory[..] else {
        return Err(usage(Diagnostic::new("init writes one file").hint("give -i once")));
    };
    if args.from_hosts {
        return super::discovery::run(args, path, common).await;
    }
    if common.dry_run {
        init::require_free(path, args.force).map_err(usage)?;
        return Ok(init::show(&init::contents(args).map_err(usage)?, path, common.json));
    }
    let text = init::write(args, path).map_err(usage)?;
    Ok(if common.json { output::json(&serde_json::json!({"written": path})) } else { output::result(&text) })
}

pub fn show_inventory(common: &Common) -> Result<Exit, Error> {
    let (inventory, resolved) = read_inventory(common)?;
    Ok(output::result(&inventory::report(&inventory, &resolved, common.json)))
}

/// Variables are resolved for a host, so this makes one up. Nothing connects to it.
fn read_extra_vars_alone(common: &Common) -> Result<(Inventory, Resolved), Error> {
    let written = tempfile::Builder::new()
        .suffix(".yml")
        .tempfile()
        .and_then(|mut file| file.write_all(b"etcd: {hosts: {localhost: }}").map(|()| file));
    let file = written
        .map_err(|error| Exit::Failed.because(Diagnostic::new(format!("cannot write a temporary file: {error}"))))?;
    let sources = Sources {
        paths: vec![file.path().to_owned()],
        extra_vars: common.extra_vars.clone(),
        vault_password_files: common.vault_password_file.clone(),
        vault_password: ask_vault_password(common)?,
        ..Sources::default()
    };
    let inventory = Inventory::load(&sources).map_err(|problems| Exit::Usage.because_of(problems))?;
    let resolved = inventory.resolve(&Gathered::new()).map_err(|problems| Exit::Usage.because_of(problems))?;
    Ok((inventory, resolved))
}

/// Needs no inventory, but follows one's mirror, proxy and checksums if there is one.
pub async fn fetch(args: &FetchArgs, common: &Common) -> Result<Exit, Error> {
    let has_inventory = common.inventory.iter().any(|path| path.exists() || path.as_os_str() != "inventory.yml");
    let read = match &common.ansible.inventory {
        // It may be for other work altogether.
        Some((_, place)) => read_inventory(common).ok().or_else(|| {
            let warning = Diagnostic::new(
                "this inventory cannot be used, so the archives come from upstream, unless -e names another URL",
            );
            output::warning(&warning.at(place.clone()).hint("`etcdform inventory` says why"));
            None
        }),
        None => has_inventory.then(|| read_inventory(common)).transpose()?,
    };
    let read = match read {
        None if !common.extra_vars.is_empty() => Some(read_extra_vars_alone(common)?),
        read => read,
    };
    let wanted = args.version.iter().flat_map(|version| args.arch.iter().map(move |arch| (*version, *arch)));
    let source = |(version, arch)| match &read {
        Some((inventory, _)) => inventory.release_source(version, arch),
        None => ReleaseSource::upstream(version, arch),
    };
    let sources: Vec<ReleaseSource> = wanted.map(source).collect::<Result<_, _>>().map_err(usage)?;
    if common.dry_run {
        return Ok(output::result(&fetch::preview(&sources, common.json)));
    }
    let store = match &read {
        Some((_, resolved)) => Store::new(&resolved.spec.proxy, resolved.spec.retries),
        None => Store::new(&Proxy::default(), Retries::default()),
    };
    Ok(output::result(
        &fetch::save(&store, &sources, &args.out, common.json)
            .await
            .map_err(|problem| Exit::Failed.because(problem))?,
    ))
}
