//! How an API server's flags list the members of each cluster.

use crate::spec::Kind;

pub fn flag(kind: &Kind) -> &'static str {
    if kind.api_resource.is_some() { "etcd-servers-overrides" } else { "etcd-servers" }
}

/// The cluster's endpoints in the value of its flag.
pub fn read(kind: &Kind, value: &str) -> Vec<String> {
    let urls = value.split(',').filter_map(|entry| match kind.api_resource {
        Some(resource) => entry.strip_prefix(resource)?.strip_prefix('#'),
        None => Some(entry),
    });
    urls.flat_map(|urls| urls.split(';')).filter(|url| !url.is_empty()).map(str::to_owned).collect()
}

/// The flag's value with these endpoints for the cluster. The overrides for other resources stay.
pub fn with(kind: &Kind, value: &str, endpoints: &[String]) -> String {
    let Some(resource) = kind.api_resource else { return endpoints.join(",") };
    let opening = format!("{resource}#");
    let others = value.split(',').filter(|entry| !entry.is_empty() && !entry.starts_with(&opening)).map(str::to_owned);
    others.chain([format!("{opening}{}", endpoints.join(";"))]).collect::<Vec<_>>().join(",")
}
