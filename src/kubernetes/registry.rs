//! How the API server names its keys.

/// The API server's `--etcd-prefix`, unless that is set.
pub const USUAL_PREFIX: &str = "/registry";
pub const NAMESPACES: &str = "namespaces";
pub const VOLUMES: &str = "persistentvolumes";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const STATEFUL_SETS: &str = "statefulsets";
pub const JOBS: &str = "jobs";
pub const PODS: &str = "pods";
pub const DEFINITIONS: &str = "apiextensions.k8s.io/customresourcedefinitions";

/// `PREFIX/RESOURCE/[NAMESPACE/]NAME`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectKey<'a> {
    /// As the key has it: `pods`, `services/specs` or `GROUP/PLURAL`.
    pub resource: &'a str,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
}

impl<'a> ObjectKey<'a> {
    /// No name holds a slash, so the number of parts tells a namespace from an object of the same name.
    pub fn parse(prefix: &str, key: &'a [u8]) -> Option<Self> {
        let path = std::str::from_utf8(key).ok()?.strip_prefix(prefix.trim_end_matches('/'))?.strip_prefix('/')?;
        let (first, after) = path.split_once('/')?;
        // Only a group has a dot.
        let rest = if first.contains('.') || first == "services" { after.split_once('/')?.1 } else { after };
        let resource = path.get(..path.len() - rest.len() - 1)?;
        match rest.split('/').collect::<Vec<_>>()[..] {
            [name] => Some(Self { resource, namespace: None, name }),
            [namespace, name] => Some(Self { resource, namespace: Some(namespace), name }),
            _ => None,
        }
    }

    pub fn is_namespace(&self) -> bool {
        self.resource == NAMESPACES && self.namespace.is_none()
    }

    /// Whether it is in that namespace, or is the namespace itself.
    pub fn belongs_to(&self, namespace: &str) -> bool {
        self.namespace == Some(namespace) || self.is_namespace() && self.name == namespace
    }

    /// As kubectl names it.
    pub fn kind(&self) -> String {
        match (self.resource, self.resource.split_once('/')) {
            ("services/specs", _) => "services".into(),
            ("services/endpoints", _) => "endpoints".into(),
            ("minions", _) => "nodes".into(),
            ("controllers", _) => "replicationcontrollers".into(),
            ("ingress", _) => "ingresses".into(),
            (_, Some((group, plural))) => format!("{plural}.{group}"),
            (plural, None) => plural.into(),
        }
    }

    pub fn is_custom(&self) -> bool {
        let built_in = ["services", "apiextensions.k8s.io", "apiregistration.k8s.io"];
        self.resource.split_once('/').is_some_and(|(group, _)| !built_in.contains(&group))
    }

    /// For a custom resource, the key of its definition.
    pub fn definition(&self, prefix: &str) -> Option<String> {
        self.is_custom().then(|| format!("{}/{DEFINITIONS}/{}", prefix.trim_end_matches('/'), self.kind()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_takes_its_own_objects_and_nothing_that_only_looks_like_them() {
        let belongs =
            |key: &str| ObjectKey::parse("/registry/", key.as_bytes()).is_some_and(|key| key.belongs_to("shop"));
        for key in ["namespaces/shop", "pods/shop/a", "services/specs/shop/a", "example.test/widgets/shop/a"] {
            assert!(belongs(&format!("/registry/{key}")), "{key}");
        }
        for key in [
            "namespaces/shop-2",
            "pods/shop-2/a",
            "pods/other/shop",
            "clusterroles/shop",
            "example.test/shop/a",
            "example.test/shop/other/a",
            "example.test/widgets/shop",
            "services/specs/other/shop",
            "pods/shop/a/b",
        ] {
            assert!(!belongs(&format!("/registry/{key}")), "{key}");
        }
        assert!(!belongs("/registry-2/pods/shop/a") && !belongs("/calico/shop/a"));
    }

    #[test]
    fn fuzzed_keys() {
        crate::fuzz::bytes(&[b"/registry/a.b/c/d/e", b"/registry/pods/a/b"], |key| {
            ObjectKey::parse("/registry", key).is_some()
        });
    }
}
