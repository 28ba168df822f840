//! A static pod's manifest: what its container runs, and changes to that which leave all else as it is.

use std::net::IpAddr;

use serde_json::Value;

use super::yaml::{self, Document, Flaw, Line};
use super::{escape, expand};
use crate::env_file::{self, Environment};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    document: Document,
    /// The container that is named like the pod, or else the first.
    container: usize,
}

/// One word of the container's command line, as it is written.
struct Word {
    list: &'static str,
    index: usize,
    text: String,
}

impl Manifest {
    /// `None` unless it is a pod with a container.
    pub fn parse(text: &str) -> Option<Self> {
        let document = Document::parse(text)?;
        let pod = document.value();
        let containers = pod["spec"]["containers"].as_array().filter(|_| pod["kind"] == "Pod")?;
        let container =
            containers.iter().position(|container| container["name"] == pod["metadata"]["name"]).unwrap_or(0);
        containers.get(container).filter(|container| container.is_object())?;
        Some(Self { document, container })
    }

    /// For a text that `parse` does not take.
    pub fn flaw(text: &str) -> Flaw {
        let correction = "put back a copy of it, or write it anew with `kubeadm init phase etcd local --config FILE`";
        yaml::flaw(text).unwrap_or(Flaw { line: None, what: "defines no pod with a container", correction })
    }

    /// With another address wherever it names this one: in flags, probes and kubeadm's annotation.
    pub fn moved(&self, old: IpAddr, new: IpAddr) -> Self {
        Self::parse(&env_file::with_address(self.text(), old, new)).unwrap_or_else(|| self.clone())
    }

    /// Where the container has this volume.
    pub fn mount_of(&self, volume: &str) -> Option<&str> {
        self.container()["volumeMounts"].as_array()?.iter().find(|mount| mount["name"] == volume)?["mountPath"].as_str()
    }

    pub fn text(&self) -> &str {
        self.document.text()
    }

    fn container(&self) -> &Value {
        &self.document.value()["spec"]["containers"][self.container]
    }

    fn change(&mut self, line: Option<Line<'_>>, change: impl FnOnce(&mut Value)) {
        let path = format!("/spec/containers/{}", self.container);
        self.document.change(line, |pod| pod.pointer_mut(&path).map_or((), change));
    }

    pub fn name(&self) -> &str {
        self.document.value()["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn container_name(&self) -> &str {
        self.container()["name"].as_str().unwrap_or_default()
    }

    pub fn image(&self) -> &str {
        self.container()["image"].as_str().unwrap_or_default()
    }

    pub fn image_pull_policy(&self) -> Option<&str> {
        self.container()["imagePullPolicy"].as_str()
    }

    pub fn image_tag(&self) -> Option<&str> {
        let named = self.image().split('@').next()?;
        Some(named.rsplit_once(':')?.1).filter(|tag| !tag.contains('/'))
    }

    /// As kubeadm's `imageTag` holds them.
    pub fn image_tag_and_digest(&self) -> Option<String> {
        let digest = self.image().split_once('@').map(|(_, digest)| format!("@{digest}"));
        Some(self.image_tag()?.to_owned() + &digest.unwrap_or_default())
    }

    /// The same repository's image with this tag.
    pub fn image_with(&self, tag: &str) -> String {
        let named = self.image().split('@').next().unwrap_or_default();
        let repository = self.image_tag().and_then(|own| named.strip_suffix(&format!(":{own}"))).unwrap_or(named);
        format!("{repository}:{tag}")
    }

    pub fn set_image(&mut self, image: &str) {
        let old = self.image().to_owned();
        self.change(Some(Line::Replace { old: &old, new: image }), |container| container["image"] = image.into());
    }

    pub fn runs_as_root(&self) -> bool {
        let user = |owner: &Value| owner["securityContext"]["runAsUser"].as_u64();
        user(self.container()).or_else(|| user(&self.document.value()["spec"])).is_none_or(|id| id == 0)
    }

    /// Where a path in the container is on the host, if a volume brings it from there.
    pub fn host_path(&self, path: &str) -> Option<String> {
        let volumes = self.document.value()["spec"]["volumes"].as_array()?;
        let translate = |mount: &Value| {
            let inside = mount["mountPath"].as_str()?.trim_end_matches('/');
            let rest = path.strip_prefix(inside).filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
            let volume = volumes.iter().find(|volume| volume["name"] == mount["name"])?;
            let below = mount["subPath"].as_str().map(|below| format!("/{below}")).unwrap_or_default();
            let outside = volume["hostPath"]["path"].as_str().map(|outside| outside.trim_end_matches('/'));
            Some((inside.len(), outside.map(|outside| format!("{outside}{below}{}", rest.trim_end_matches('/')))))
        };
        self.container()["volumeMounts"].as_array()?.iter().filter_map(translate).max()?.1
    }

    /// Where the kubelet asks whether the container lives, as host and port. The port may be given by its name.
    pub fn probe_address(&self) -> Option<(String, u16)> {
        let probe = &self.container()["livenessProbe"]["httpGet"];
        let by_name = || {
            let ports = self.container()["ports"].as_array()?;
            ports.iter().find(|port| port["name"] == probe["port"])?["containerPort"].as_u64()
        };
        Some((probe["host"].as_str()?.to_owned(), probe["port"].as_u64().or_else(by_name)?.try_into().ok()?))
    }

    /// Keeps the kubelet from killing the container for so long after its start. Without a startup probe it is the
    /// liveness probe that would.
    pub fn allow_start_of(&mut self, seconds: u64) {
        const DEFAULT_PERIOD: u64 = 10;
        let probes = ["startupProbe", "livenessProbe"].map(|name| &self.container()[name]);
        let Some(mut probe) = probes.into_iter().find(|probe| probe.is_object()).cloned() else { return };
        let new =
            seconds.div_ceil(probe["periodSeconds"].as_u64().filter(|period| *period > 0).unwrap_or(DEFAULT_PERIOD));
        let old = probe["failureThreshold"].as_u64().unwrap_or_default();
        if old < new {
            probe["failureThreshold"] = new.into();
            let line = Line::Renumber { old: &old.to_string(), new };
            self.change(Some(line), |container| container["startupProbe"] = probe);
        }
    }

    /// The variables that the manifest itself gives a value.
    pub fn variables(&self) -> Environment {
        let mut variables = Environment::new();
        for (name, value) in yaml::named(&self.container()["env"]) {
            variables.insert(name.to_owned(), expand(value, |name| variables.get(name).cloned()));
        }
        variables
    }

    pub fn set_variable(&mut self, name: &str, value: Option<&str>) {
        if self.variables().get(name).map(String::as_str) != value {
            self.change(None, |container| yaml::set_named(&mut container["env"], name, value.map(escape)));
        }
    }

    fn words(&self) -> Vec<Word> {
        let of = |list: &'static str| {
            let items = self.container()[list].as_array().into_iter().flatten().enumerate();
            let text = |item: &Value| item.as_str().map_or_else(|| item.to_string(), str::to_owned);
            items.map(move |(index, item)| Word { list, index, text: text(item) })
        };
        of("command").chain(of("args")).collect()
    }

    /// As the program gets it.
    pub fn command_line(&self) -> Vec<String> {
        let variables = self.variables();
        self.words().iter().map(|word| expand(&word.text, |name| variables.get(name).cloned())).collect()
    }

    /// The word that gives a flag its last value: `--NAME=VALUE`, or the word after `--NAME`.
    pub fn word_of(&self, name: &str) -> Option<String> {
        let (flag, opening, words) = (format!("--{name}"), format!("--{name}="), self.command_line());
        let gives_value =
            |[before, word]: &&[String; 2]| word.starts_with(&opening) || *before == flag && !word.starts_with('-');
        let pairs: Vec<[String; 2]> =
            [String::new()].into_iter().chain(words.clone()).zip(words).map(Into::into).collect();
        pairs.iter().rfind(gives_value).map(|[_, word]| word.clone())
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        let word = self.word_of(name)?;
        Some(word.strip_prefix(&format!("--{name}=")).unwrap_or(&word).to_owned())
    }

    /// Replaces the flag however it is written, or with `None` removes it.
    pub fn set_flag(&mut self, name: &str, value: Option<&str>) {
        let new = value.map(|value| format!("--{name}={}", escape(value)));
        let (words, mut doomed) = (self.words(), Vec::new());
        for (position, word) in words.iter().enumerate() {
            let Some(flag) = word.text.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else { continue };
            if flag.split('=').next() == Some(name) {
                let is_value = |next: &&Word| !next.text.starts_with('-') || next.text.parse::<i64>().is_ok();
                doomed.push(word);
                doomed.extend(words.get(position + 1).filter(|next| flag == name && is_value(next)));
            }
        }
        let replaced = doomed.first().copied().zip(new.as_ref());
        doomed.iter().skip(usize::from(replaced.is_some())).rev().for_each(|word| self.remove(word));
        match (replaced, &new) {
            (Some((word, new)), _) => self.change(Some(Line::Replace { old: &word.text, new }), |container| {
                container[word.list].get_mut(word.index).into_iter().for_each(|item| *item = new.as_str().into());
            }),
            (None, Some(new)) => self.add_word(new),
            (None, None) => {}
        }
    }

    pub fn add_word(&mut self, new: &str) {
        let last = self.words().pop();
        let line = last.as_ref().map(|last| Line::Append { after: &last.text, new });
        self.change(line, |container| {
            let list = &mut container[last.as_ref().map_or("args", |last| last.list)];
            *list = list.as_array().into_iter().flatten().cloned().chain([new.into()]).collect();
        });
    }

    /// Removes the words that begin like this.
    pub fn remove_words(&mut self, opening: &str) {
        self.words().iter().rev().filter(|word| word.text.starts_with(opening)).for_each(|word| self.remove(word));
    }

    fn remove(&mut self, word: &Word) {
        self.change(Some(Line::Remove(&word.text)), |container| {
            container[word.list]
                .as_array_mut()
                .filter(|list| word.index < list.len())
                .map(|list| list.remove(word.index));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "\
# Ours. Do not edit.
kind: Pod
metadata: {name: etcd, labels: {component: etcd}}
spec:
  containers:
  - command:
    - etcd
    - --name=cp1   # the node's
    - \"--max-wals=5\"
    - --log-level
    - info
    image: registry.invalid:5000/etcd:3.5.16-0@sha256:00
    name: etcd
    livenessProbe: {httpGet: {host: 127.0.0.1, port: probe}}
    ports: [{name: probe, containerPort: 2381}]
    volumeMounts:
    - {mountPath: /var/lib/etcd/, name: data}
    - {mountPath: /var/lib/etcd/scratch, name: scratch}
  volumes:
  - {name: data, hostPath: {path: /srv/restored}}
  - {name: scratch, emptyDir: {}}
";

    fn changed(text: &str, change: impl FnOnce(&mut Manifest)) -> Manifest {
        let mut manifest = Manifest::parse(text).unwrap();
        change(&mut manifest);
        assert_eq!(Manifest::parse(manifest.text()).unwrap(), manifest);
        manifest
    }

    #[test]
    fn a_flag_may_be_split_over_two_items() {
        let manifest = Manifest::parse(POD).unwrap();
        assert_eq!(manifest.flag("log-level").as_deref(), Some("info"));
        assert_eq!(manifest.word_of("name").as_deref(), Some("--name=cp1"));
    }

    #[test]
    fn a_change_touches_only_its_own_lines() {
        for pod in [POD.to_owned(), format!("\u{feff}{}", POD.replace('\n', "\r\n"))] {
            let manifest = changed(&pod, |manifest| {
                manifest.set_flag("max-wals", Some("7"));
                manifest.set_flag("log-level", None);
                manifest.set_flag("metrics", Some("basic"));
                manifest.set_image(&manifest.image_with("3.6.5-0"));
            });
            let ending = if pod.contains('\r') { "\r\n" } else { "\n" };
            let expected = pod
                .replace("\"--max-wals=5\"", "--max-wals=7")
                .replace(&format!("--log-level{ending}    - info"), "--metrics=basic")
                .replace("3.5.16-0@sha256:00", "3.6.5-0");
            assert_eq!(manifest.text(), expected);
        }
    }

    #[test]
    fn a_slow_start_changes_only_the_startup_probe_or_adds_one() {
        let probes = "    readinessProbe:\n      failureThreshold: 24\n    startupProbe:\n      failureThreshold: 24 \n    ports:";
        let pod = POD.replace("    ports:", probes);
        let patient = changed(&pod, |manifest| manifest.allow_start_of(3600));
        assert_eq!(patient.text(), pod.replace("24 \n", "360\n"));
        assert_eq!(changed(patient.text(), |manifest| manifest.allow_start_of(60)), patient);

        let added = changed(POD, |manifest| manifest.allow_start_of(3600));
        let (startup, liveness) = (&added.container()["startupProbe"], &added.container()["livenessProbe"]);
        assert_eq!((startup["failureThreshold"].as_u64(), &startup["httpGet"]), (Some(360), &liveness["httpGet"]));
        assert!(liveness["failureThreshold"].is_null());
    }

    #[test]
    fn text_stays_text() {
        for value in ["a: b # c", "$(HOME)", "$$", "'\"\\", "yes", "0600", "", "é\u{2028}"] {
            let manifest = changed(POD, |manifest| {
                manifest.set_variable("HOME", Some(value));
                manifest.set_flag("log-level", Some(value));
            });
            assert_eq!(manifest.flag("log-level").as_deref(), Some(value));
            assert_eq!(manifest.variables()["HOME"], value);
        }
    }

    #[test]
    fn a_manifest_on_one_line_is_written_anew() {
        let json = Document::parse(POD).unwrap().value().to_string();
        let manifest = changed(&json, |manifest| manifest.set_flag("max-wals", Some("7")));
        assert_eq!(manifest.command_line(), ["etcd", "--name=cp1", "--max-wals=7", "--log-level", "info"]);
    }

    #[test]
    fn paths_tags_and_probes_are_read() {
        let manifest = Manifest::parse(POD).unwrap();
        assert_eq!(manifest.host_path("/var/lib/etcd").as_deref(), Some("/srv/restored"));
        assert_eq!(manifest.host_path("/var/lib/etcd/wal").as_deref(), Some("/srv/restored/wal"));
        assert_eq!(manifest.host_path("/var/lib/etcd-events"), None);
        assert_eq!(manifest.host_path("/var/lib/etcd/scratch/wal"), None);
        assert_eq!(manifest.image_tag(), Some("3.5.16-0"));
        assert_eq!(manifest.probe_address(), Some(("127.0.0.1".into(), 2381)));
    }

    #[test]
    fn a_flaw_has_its_line() {
        for (old, new) in
            [("    - etcd\n", "    - etcd\n\t- --max-wals=5\n"), ("    - etcd\n", "    - etcd\n   - --a\n")]
        {
            let text = POD.replacen(old, new, 1);
            assert_eq!((Manifest::parse(&text), Manifest::flaw(&text).line), (None, Some(8)), "{new}");
        }
    }

    #[test]
    fn a_move_changes_the_address_and_none_that_begins_like_it() {
        let pod = POD.replace("--name=cp1", "--peers=https://10.0.0.1:2380,https://10.0.0.11:2380");
        let moved = Manifest::parse(&pod).unwrap().moved([10, 0, 0, 1].into(), [10, 0, 0, 2].into());
        assert_eq!(moved.text(), pod.replace("10.0.0.1:", "10.0.0.2:"));
    }

    #[test]
    fn no_text_causes_a_panic() {
        crate::fuzz::text(&[POD], |text| {
            let Some(mut manifest) = Manifest::parse(text) else { return false };
            manifest.set_flag("log-level", Some("warn"));
            manifest.set_variable("A", Some("b"));
            manifest.host_path("/var/lib/etcd");
            assert_eq!(Manifest::parse(manifest.text()).unwrap().flag("log-level").as_deref(), Some("warn"));
            true
        });
    }
}
