//! A member as a static pod, laid out as kubeadm does it. The manifest is kubeadm's, and is changed no more than asked.

mod api_server;
mod guard;
mod image;
mod pod;
mod render;

pub use self::api_server::ApiServer;
pub use self::image::ImagePod;
use self::pod::{POD, Pod};
pub use self::pod::{held, log_files, parked, pinned};
use super::logs::LogSource;
use super::{Definition, File, Guard, HostFiles, InitialCluster, Isolation, MemberConfig, Runtime, Source, Tool};
use super::{Programs, batch, socket_filter};
use crate::diagnostic::Diagnostic;
use crate::env_file::{self, Environment};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths::{self, RUN_DIR, Storage};
use crate::host::shell::FILES;
use crate::kubernetes::Manifest;
use crate::kubernetes::kubeadm::version_in;
use crate::script::{Script, call};
use crate::spec::{KINDS, Kind, Layout};
use crate::templates::Templates;
use crate::version::Version;

/// A joiner fails its probes until it has the whole database, and begins anew each time that it is killed. The run
/// itself gives up on one that makes no progress.
const LONGEST_JOIN_SECONDS: u64 = 24 * 60 * 60;

#[derive(Debug)]
pub struct StaticPod {
    cluster: &'static str,
    /// As it was observed.
    manifest: Manifest,
    pod: Pod,
    storage: Storage,
    /// The programs in its container, while that runs.
    programs: Vec<String>,
}

impl StaticPod {
    /// `None` unless the manifest runs etcd as kubeadm's does: by flags, on a folder of the host.
    pub fn new(kind: &Kind, manifest: Manifest) -> Option<Self> {
        let data_dir = manifest.flag("data-dir")?;
        let separate_wal = manifest.flag("wal-dir").map(|folder| manifest.host_path(&folder));
        let storage = Storage {
            data_dir: manifest.host_path(&data_dir)?,
            separate_wal: separate_wal.map_or(Some(None), |folder| folder.map(Some))?,
        };
        let pod = Pod {
            manifest: paths::static_pod_manifest(kind),
            name: manifest.name().into(),
            container: manifest.container_name().into(),
            program: "etcd",
            marks: vec![manifest.word_of("name")?, manifest.word_of("data-dir")?],
        };
        Some(Self { cluster: kind.name, manifest, pod, storage, programs: Vec::new() })
    }

    pub fn with_programs(self, programs: Vec<String>) -> Self {
        Self { programs, ..self }
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The tag that it would have on a version, with any digest.
    pub fn tag_for(&self, version: Version, named: Option<&str>) -> Option<String> {
        let mut manifest = self.manifest.clone();
        manifest.set_image(&image::for_version(&self.manifest, version, named));
        manifest.image_tag_and_digest()
    }

    /// The pod that proves the image for a version, and gives its programs.
    pub fn image(&self, version: Version, tag: Option<&str>, nonce: &str) -> ImagePod {
        let suffix = format!("{nonce}-{}-{}", version.minor, version.patch);
        ImagePod::new(&self.manifest, image::for_version(&self.manifest, version, tag), &suffix)
    }

    /// One of the programs in its container, while that runs.
    pub fn running(&self, tool: Tool) -> Option<String> {
        self.programs.iter().find(|path| paths::file_name(path) == tool.name()).cloned()
    }

    /// The files whose contents are among the facts of a host that may have such a member.
    pub fn observed_files(kind: &Kind) -> Vec<String> {
        let manifest = paths::static_pod_manifest(kind);
        let guard = guard::paths(kind.name, &manifest);
        [paths::previous(&manifest), parked(&manifest), pinned(&manifest), manifest].into_iter().chain(guard).collect()
    }

    /// Settings with each path as the host names it.
    pub fn as_on_host(&self, mut settings: Environment) -> Environment {
        let paths = settings.iter_mut().filter(|(name, _)| name.ends_with("_DIR") || name.ends_with("_FILE"));
        for (_, path) in paths {
            *path = self.manifest.host_path(path).unwrap_or_else(|| path.clone());
        }
        settings
    }

    fn manifest_on(&self, host: &dyn HostFiles) -> Manifest {
        let changed = host.text(&self.pod.manifest).filter(|text| *text != self.manifest.text());
        changed.and_then(Manifest::parse).unwrap_or_else(|| self.manifest.clone())
    }

    fn end(&self, listeners: &[(String, u16)], drain_ticks: u32, kill_ticks: u32) -> Script {
        let peers = env_file::addresses(&self.manifest.flag("listen-peer-urls").unwrap_or_default());
        self.pod.choose()
            + call!(POD, "resume_at_boot", self.pod.resumer())
            + call!(POD, "stop_pod", socket_filter(listeners), socket_filter(&peers), drain_ticks, kill_ticks)
    }
}

impl Runtime for StaticPod {
    fn service(&self) -> String {
        format!("the static pod {}", self.cluster)
    }

    fn unit(&self) -> String {
        crate::kubernetes::KUBELET_UNIT.into()
    }

    fn paths(&self) -> Vec<String> {
        vec![self.main_path()]
    }

    fn main_path(&self) -> String {
        self.pod.manifest.clone()
    }

    fn files(&self, config: &MemberConfig<'_>, host: &dyn HostFiles, _: &Templates) -> Result<Vec<File>, Diagnostic> {
        let manifest = self.manifest_on(host);
        let manifest = config.moves.map_or_else(|| manifest.clone(), |(old, new)| manifest.moved(old, new));
        let wanted = render::Wanted {
            version: config.version,
            current_version: manifest.image_tag().and_then(version_in).unwrap_or(config.current_version),
            image_tag: config.image_tag,
            named: &config.named,
            secrets: config.secrets,
            cleaning_snapshot_count: config.cleaning_snapshot_count,
        };
        Ok(vec![File { path: self.main_path(), text: render::render(&manifest, &wanted).text().into(), mode: 0o600 }])
    }

    fn wrapper(&self, config: &MemberConfig<'_>, templates: &Templates) -> Result<String, Diagnostic> {
        templates.render("etcdctl.sh.j2", config)
    }

    fn definition(&self, host: &dyn HostFiles) -> Definition {
        let manifest = self.manifest_on(host);
        let settings = self.as_on_host(render::settings_in(&manifest));
        Definition {
            program: None,
            release: manifest.image_tag().and_then(version_in),
            groups: Vec::new(),
            sources: settings.keys().map(|name| (name.clone(), Source::Own(self.main_path()))).collect(),
            own_settings: settings.clone(),
            settings,
        }
    }

    /// A container inherits nothing from its host.
    fn isolation(&self, _: &dyn HostFiles) -> Option<Isolation> {
        None
    }

    fn guard(&self) -> Option<Guard> {
        Some(guard::of(self.cluster, &self.pod.manifest, &self.storage, &self.initial_cluster_path()))
    }

    fn enabling(&self, enabled: bool) -> Edit {
        let path = held(&self.pod.manifest);
        if enabled {
            return Edit::Delete(path);
        }
        let content =
            Content::Text("Written by etcdform: while this file exists, the pod stays stopped at boot.\n".into());
        Edit::Write { path, content, permissions: Permissions::root(0o600), before: None }
    }

    /// The member list goes into the manifest, so this only tells the guard that a join is under way.
    fn initial_cluster_path(&self) -> String {
        format!("{RUN_DIR}/{}.bootstrap", self.cluster)
    }

    fn tool(&self, host: &dyn HostFiles, layout: &Layout, version: Version, tool: Tool) -> Option<String> {
        Some(layout.tool(version, tool)).filter(|path| host.has(path)).or_else(|| self.running(tool))
    }

    fn programs(&self) -> Programs<'_> {
        Programs::Image(self)
    }

    fn watched_file(&self) -> Option<String> {
        Some(self.main_path())
    }

    fn start(&self) -> Script {
        self.pod.choose() + call!(POD, "start_pod")
    }

    /// A second to drain, and a minute in all.
    fn stop(&self, listeners: &[(String, u16)], drains: bool) -> Script {
        self.end(listeners, if drains { 20 } else { 0 }, 1200)
    }

    fn kill(&self, listeners: &[(String, u16)]) -> Script {
        self.end(listeners, 0, 40)
    }

    fn require_stopped(&self) -> Script {
        self.pod.choose() + call!(POD, "require_pod_stopped")
    }

    fn give_initial_cluster(&self, initial: &InitialCluster<'_>) -> Script {
        let rendered = initial.files.first().and_then(|file| Manifest::parse(&file.text));
        let mut manifest = rendered.unwrap_or_else(|| self.manifest.clone());
        render::set(&mut manifest, "ETCD_INITIAL_CLUSTER", Some(initial.members));
        render::set(&mut manifest, "ETCD_INITIAL_CLUSTER_STATE", Some("existing"));
        manifest.allow_start_of(LONGEST_JOIN_SECONDS);
        let (path, content) = (self.main_path(), Content::Text(manifest.text().into()));
        let permit = Content::Text("Written by etcdform: this member is joining, and may start without data.\n".into());
        let write = |path, content| Edit::Write { path, content, permissions: Permissions::root(0o600), before: None };
        batch::script([&write(path, content), &write(self.initial_cluster_path(), permit)])
    }

    fn forget_initial_cluster(&self) -> Script {
        call!(FILES, "delete_files", self.initial_cluster_path())
    }

    fn state(&self) -> Script {
        self.pod.choose() + call!(POD, "show_pod")
    }

    fn is_down(&self, state: &str) -> bool {
        state.trim() == "down"
    }

    fn intake(&self, peer_port: u16) -> Script {
        self.pod.choose() + call!(POD, "show_pod_intake", peer_port)
    }

    fn logs(&self) -> Script {
        self.pod.choose() + call!(POD, "show_pod_log", self.pod.name)
    }

    fn last_words(&self) -> Script {
        self.logs()
    }

    fn log_source(&self) -> LogSource {
        LogSource::Files(self.pod.log_files())
    }

    fn logs_command(&self) -> String {
        format!("tail {}", self.pod.log_files())
    }
}

/// Whether a member's manifest goes here. It is written only while its pod is stopped, and to its parked place.
pub fn is_member_manifest(path: &str) -> bool {
    KINDS.iter().any(|kind| paths::static_pod_manifest(kind) == path)
}

pub(super) fn put_in_place(staged: &str, manifest: &str) -> Script {
    call!(POD, "park_manifest", staged, manifest, parked(manifest))
}

pub(super) fn delete(manifest: &str) -> Script {
    let pod = Pod {
        manifest: manifest.into(),
        name: String::new(),
        container: String::new(),
        program: "",
        marks: Vec::new(),
    };
    call!(FILES, "delete_files", manifest, parked(manifest), held(manifest), pinned(manifest))
        + pod.choose()
        + call!(POD, "forget_resumer")
        + call!(POD, "forget_guards_note")
}
