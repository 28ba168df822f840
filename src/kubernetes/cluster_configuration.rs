//! What kubeadm keeps in the ConfigMap `kubeadm-config`, and writes the manifests from at each upgrade and join.

use serde_json::Value;

use super::yaml::{self, Document};
use super::{escape, expand};
use crate::env_file::Environment;
use crate::etcd::settings;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterConfiguration(Document);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Etcd,
    ApiServer,
}

impl Component {
    fn keys(self, last: &str) -> Vec<&str> {
        match self {
            Self::Etcd => vec!["etcd", "local", last],
            Self::ApiServer => vec!["apiServer", last],
        }
    }
}

const EXTERNAL_ENDPOINTS: [&str; 3] = ["etcd", "external", "endpoints"];

impl ClusterConfiguration {
    pub fn parse(text: &str) -> Option<Self> {
        Document::parse(text).filter(|document| document.value()["kind"] == "ClusterConfiguration").map(Self)
    }

    pub fn text(&self) -> &str {
        self.0.text()
    }

    fn get(&self, keys: &[&str]) -> &Value {
        keys.iter().fold(self.0.value(), |value, key| &value[*key])
    }

    fn change(&mut self, keys: &[&str], change: impl FnOnce(&mut Value)) {
        self.0.change(None, |document| change(yaml::entry(document, keys)));
    }

    fn texts(&self, keys: &[&str]) -> Vec<String> {
        self.get(keys).as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
    }

    /// Before v1beta4, flags are a mapping and there are no variables.
    pub fn is_before_v1beta4(&self) -> bool {
        let version = self.get(&["apiVersion"]).as_str().unwrap_or_default();
        ["v1beta1", "v1beta2", "v1beta3"].iter().any(|old| version.ends_with(old))
    }

    pub fn kubernetes_version(&self) -> Option<&str> {
        self.get(&["kubernetesVersion"]).as_str()
    }

    /// `None` where kubeadm itself runs etcd, beside each API server.
    pub fn external_endpoints(&self) -> Option<Vec<String>> {
        self.get(&["etcd", "external"]).is_object().then(|| self.texts(&EXTERNAL_ENDPOINTS))
    }

    pub fn set_external_endpoints(&mut self, endpoints: &[String]) {
        self.change(&EXTERNAL_ENDPOINTS, |list| *list = endpoints.into());
    }

    /// A single value under `etcd.local`, such as `imageTag`.
    pub fn etcd_value(&self, key: &str) -> Option<&str> {
        self.get(&Component::Etcd.keys(key)).as_str().filter(|value| !value.is_empty())
    }

    pub fn set_etcd_value(&mut self, key: &str, value: &str) {
        self.change(&Component::Etcd.keys(key), |old| *old = value.into());
    }

    /// A list under `etcd.local`, such as `serverCertSANs`.
    pub fn etcd_list(&self, key: &str) -> Vec<String> {
        self.texts(&Component::Etcd.keys(key))
    }

    pub fn set_etcd_list(&mut self, key: &str, items: &[String]) {
        self.change(&Component::Etcd.keys(key), |list| *list = items.into());
    }

    /// `extraArgs`, by flag name without dashes.
    pub fn flags(&self, component: Component) -> Environment {
        let given = self.get(&component.keys("extraArgs"));
        let mapped =
            given.as_object().into_iter().flatten().filter_map(|(name, value)| Some((&**name, value.as_str()?)));
        mapped.chain(yaml::named(given)).map(|(name, value)| (name.to_owned(), expand(value, |_| None))).collect()
    }

    pub fn set_flag(&mut self, component: Component, name: &str, value: Option<&str>) {
        let is_mapping = self.is_before_v1beta4();
        self.change(&component.keys("extraArgs"), |flags| match value.map(escape) {
            value if !is_mapping => yaml::set_named(flags, name, value),
            Some(value) => *yaml::entry(flags, &[name]) = value.into(),
            None => drop(flags.as_object_mut().map(|flags| flags.shift_remove(name))),
        });
    }

    /// etcd's `extraEnvs`.
    pub fn variables(&self) -> Environment {
        let given = yaml::named(self.get(&Component::Etcd.keys("extraEnvs")));
        given.map(|(name, value)| (name.to_owned(), expand(value, |_| None))).collect()
    }

    /// etcd's variables, with each flag under the name of its variable.
    pub fn settings(&self) -> Environment {
        let flags = self.flags(Component::Etcd).into_iter().map(|(flag, value)| (settings::variable(&flag), value));
        self.variables().into_iter().chain(flags).collect()
    }

    pub fn set_variable(&mut self, name: &str, value: Option<&str>) {
        self.change(&Component::Etcd.keys("extraEnvs"), |list| yaml::set_named(list, name, value.map(escape)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_written_as_each_version_reads_them() {
        for (version, flags) in [
            ("v1beta3", serde_json::json!({"max-wals": "7", "enable-pprof": "yes"})),
            (
                "v1beta4",
                serde_json::json!([{"name": "max-wals", "value": "7"}, {"name": "enable-pprof", "value": "yes"}]),
            ),
        ] {
            let text = format!(
                "apiVersion: kubeadm.k8s.io/{version}\nkind: ClusterConfiguration\ndns: {{}}\netcd:\n  local:\n"
            );
            let mut configuration = ClusterConfiguration::parse(&text).unwrap();
            for (name, value) in [("max-wals", Some("7")), ("a", Some("b")), ("enable-pprof", Some("yes")), ("a", None)]
            {
                configuration.set_flag(Component::Etcd, name, value);
            }
            let again = ClusterConfiguration::parse(configuration.text()).unwrap();
            assert_eq!(again.get(&["etcd", "local", "extraArgs"]), &flags);
            assert_eq!(again.flags(Component::Etcd)["max-wals"], "7");
            // kubeadm reads YAML 1.1, in which a bare `yes` is no text.
            assert!(!again.text().contains(": yes\n") && again.get(&["dns"]).is_object(), "{}", again.text());
        }
    }
}
