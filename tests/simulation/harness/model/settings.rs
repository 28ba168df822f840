//! Where etcd takes its settings from: variables and flags, or else a configuration file alone.

use serde_json::{Map, Value};

use super::disk::Disk;
use super::host::Environment;
use super::process::Launch;

fn variable(flag: &str) -> String {
    format!("ETCD_{}", flag.to_uppercase().replace('-', "_"))
}

/// The environment, with each flag or line of the file under the name of its variable.
pub fn read(launch: &Launch, disk: &Disk) -> Result<Environment, String> {
    let mut settings = launch.environment.clone();
    for word in &launch.command[1..] {
        let (flag, value) = word.trim_start_matches('-').split_once('=').unwrap_or((word, "true"));
        if launch.environment.contains_key(&variable(flag)) {
            return Err(format!("conflicting environment variable is shadowed by corresponding flag: {flag}"));
        }
        settings.insert(variable(flag), value.to_owned());
    }
    if let Some(path) = settings.remove("ETCD_CONFIG_FILE") {
        let text = disk.text(&path).ok_or_else(|| format!("open {path}: no such file or directory"))?;
        settings.retain(|name, _| !name.starts_with("ETCD_"));
        add_from_file(&mut settings, "", &serde_saphyr::from_str(text).unwrap());
    }
    Ok(settings)
}

fn add_from_file(settings: &mut Environment, prefix: &str, mapping: &Map<String, Value>) {
    for (key, value) in mapping {
        let text = match value {
            Value::Object(inner) => {
                add_from_file(settings, if key == "peer-transport-security" { "peer-" } else { "" }, inner);
                continue;
            }
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        settings.insert(variable(&format!("{prefix}{key}")), text);
    }
}
