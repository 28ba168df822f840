//! A member as the files of another tool define it. They can be read while it is down, which its process cannot.

use std::path::{Path, PathBuf};

use futures::future::join_all;

use super::{Candidate, Fleet, HOST_DEADLINE, HostFacts, Origin, Reply, Supervisor, script};
use crate::env_file::Environment;
use crate::etcd::settings::{self, CONFIG_FILE, DATA_DIR, LISTEN_CLIENT_URLS};
use crate::host::paths::Storage;
use crate::kubernetes::distribution::{Distribution, Embedded};
use crate::runtime::Tool;
use crate::runtime::systemd::{Unit, start};
use crate::version::Version;

#[derive(Clone, Default)]
pub struct Setup {
    pub unit: String,
    /// With etcd's defaults, and with whole paths.
    pub settings: Environment,
    /// Those that the settings come from.
    pub files: Vec<String>,
    pub version: Option<Version>,
    /// Those that may be run as root, or be copied for that.
    pub programs: Vec<(Tool, String)>,
    /// The unit starts at boot, or keeps starting. A distribution is in use only while it runs etcd.
    pub is_in_use: bool,
    pub has_database: bool,
    pub embedded: Option<Embedded>,
}

/// Its settings may hold secrets.
impl std::fmt::Debug for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Setup").field("unit", &self.unit).finish_non_exhaustive()
    }
}

impl Setup {
    pub fn data_dir(&self) -> Option<&str> {
        self.settings.get(DATA_DIR).map(String::as_str)
    }
}

/// It takes round trips only where another tool's member is down.
pub(super) async fn read(fleet: &Fleet, host: &str, reply: &Reply) -> Vec<Setup> {
    let runs_one = reply.candidates.iter().any(|one| one.process.origin.as_ref().is_some_and(Origin::has_database));
    let stopped = reply.starters.iter().filter(|unit| unit.main_pid.is_none() || !runs_one);
    let of_units = join_all(stopped.map(|unit| of_unit(fleet, host, &reply.facts, unit))).await;
    of_distribution(reply).into_iter().chain(of_units.into_iter().flatten()).collect()
}

/// A unit that is disabled and has no data is only a leftover.
async fn of_unit(fleet: &Fleet, host: &str, facts: &HostFacts, unit: &Unit) -> Option<Setup> {
    let start::Start { program, working_dir, mut settings, mut files, lacks_env_files } =
        start::read(unit, &facts.network.hostname, facts)?;
    let whole = |path: &str| Path::new(&working_dir).join(path).components().collect::<PathBuf>().display().to_string();
    if let Some(path) = settings.get(CONFIG_FILE).filter(|path| !path.is_empty()).map(|path| whole(path)) {
        let text = fleet.run_for_text(host, &script::read_file(&path), HOST_DEADLINE).await.ok()?;
        settings::take_config_file(&mut settings, settings::from_config_file(&text)?);
        files = vec![path];
    }
    settings::add_default_identity(&mut settings);
    let by_name = format!("{}.etcd", settings.get("ETCD_NAME")?);
    settings.entry(DATA_DIR.into()).or_insert(by_name);
    settings.iter_mut().filter(|(name, _)| settings::is_path(name)).for_each(|(_, path)| *path = whole(path));

    let storage = Storage { data_dir: settings.get(DATA_DIR)?.clone(), separate_wal: None };
    let asked = script::observe_program(&program, &storage.database());
    let answer = fleet.run_for_text(host, &asked, HOST_DEADLINE).await.ok()?;
    let labelled = |label: &'static str| answer.lines().filter_map(move |line| line.strip_prefix(label));
    let program = |tool: Tool| {
        Some((tool, labelled("program ").find(|path| path.ends_with(&format!("/{}", tool.name())))?.to_owned()))
    };
    let is_in_use = unit.enabled || unit.crashing || unit.main_pid.is_some();
    labelled("script").next().is_none().then_some(())?;
    let has_database = labelled("data").next().is_some();
    (has_database || is_in_use && !lacks_env_files).then(|| Setup {
        unit: unit.name.clone(),
        settings,
        files,
        version: labelled("etcd Version: ").find_map(|version| version.parse().ok()),
        programs: Tool::ALL.into_iter().filter_map(program).collect(),
        is_in_use,
        has_database,
        embedded: None,
    })
}

/// The one that runs, else one whose files are in a place that was looked at.
fn of_distribution(Reply { facts, sightings, candidates, .. }: &Reply) -> Option<Setup> {
    let named = sightings.iter().filter_map(|seen| Embedded::around(&seen.place.storage.data_dir, false));
    let mut with_files = named.chain(Embedded::usual()).filter(|one| facts.has(&one.sign()));
    let running = candidates.iter().find_map(running);
    let is_in_use = running.is_some();
    let embedded = running.or_else(|| with_files.next())?;
    let configured = embedded.config_file().and_then(|path| settings::from_config_file(facts.text(&path)?));
    let mut settings =
        configured.unwrap_or_else(|| [(LISTEN_CLIENT_URLS.into(), "https://127.0.0.1:2379".into())].into());
    settings.insert(DATA_DIR.into(), embedded.data_dir());
    let unit = format!("{}.service", embedded.distribution.unit());
    Some(Setup { unit, settings, is_in_use, embedded: Some(embedded), ..Setup::default() })
}

/// Any user can start a process on such a folder, but not in the distribution's own unit or as a static pod.
fn running(Candidate { process, .. }: &Candidate) -> Option<Embedded> {
    let is_in_a_pod = process.supervisor == Supervisor::StaticPod;
    let embedded = Embedded::around(process.origin.as_ref()?.data_dir()?, is_in_a_pod)?;
    let is_own = match &process.supervisor {
        // An installer may add a name of its own, as in `k3s-prod.service`.
        Supervisor::OtherUnit(unit) => unit.starts_with(embedded.distribution.unit()),
        _ => is_in_a_pod && embedded.distribution == Distribution::Rke2,
    };
    is_own.then_some(embedded)
}
