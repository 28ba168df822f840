//! Under its kubeadm type, Kubespray hands some variables to etcd as they are written, so etcd must be able to read them.

use super::reader::{Field, Scope};
use super::values;
use crate::diagnostic::Diagnostic;
use crate::etcd::settings;
use crate::kubernetes::kubespray::{self, OWN_FLAGS};

const WHY: &str = "with etcd_deployment_type: kubeadm, Kubespray makes a flag of this as it is written";

/// What etcd would refuse. It stops no command that leaves the settings alone.
pub fn faults(scope: Scope) -> Vec<Diagnostic> {
    let mut faults = Vec::new();
    for (flag, variable) in OWN_FLAGS {
        // `Scope::field` would take an empty value for none. Any failure is reported where the variable is read.
        let Some(node) = scope.run.catalog().variable(scope.host, variable) else { continue };
        let Ok(node) = scope.run.evaluator.resolve(scope.host, variable, node) else { continue };
        faults.extend(value_fault(flag, &Field { scope, name: variable.to_owned(), node }));
    }
    let Some(extra) = scope.field("etcd_extra_vars").filter(|extra| extra.node.as_map().is_some()) else {
        return faults;
    };
    faults.extend(extra.entries().into_iter().filter_map(|(name, field)| extra_fault(&name, &field)));
    faults
}

fn value_fault(flag: &str, field: &Field) -> Option<Diagnostic> {
    if field.node.is_blank() {
        return Some(fault(field, "is empty", "give it a value, or remove the line"));
    }
    let written = field.node.scalar();
    let text = written.as_deref().unwrap_or_default().trim();
    let readable = match flag {
        "quota-backend-bytes" | "max-request-bytes" => values::size(text).ok().map(|bytes| bytes.to_string()),
        "auto-compaction-retention" => values::hours_or_duration(text).ok(),
        "metrics" | "log-level" => written.as_ref().map(|_| text.to_ascii_lowercase()),
        "listen-metrics-urls" => Some(field.list(|url| Ok(url.to_owned())).join(",")),
        _ => values::count::<u64>(text).ok().map(|number| number.to_string()),
    };
    let readable = readable.filter(|readable| Some(readable) != written.as_ref())?;
    let hint = match field.node.origin.secret {
        true => format!("write it as etcd's --{flag} takes it"),
        false => format!("write `{}: \"{}\"`", field.name, readable.escape_debug()),
    };
    Some(fault(field, "is not in a form that etcd reads", &hint))
}

fn extra_fault(name: &str, field: &Field) -> Option<Diagnostic> {
    let is_variable = name.contains(|c: char| c.is_uppercase() || c == '_');
    let flag = match name.contains(char::is_uppercase) {
        true => settings::flag(name),
        false => Some(name.replace('_', "-")),
    };
    let Some(flag) = flag else {
        return Some(fault(field, "is no flag of etcd", "remove it"));
    };
    if let Some(variable) = kubespray::variable_for(&flag) {
        Some(fault(field, "would set a flag twice", &format!("set `{variable}` instead")))
    } else if field.node.is_blank() {
        Some(fault(field, "is empty", "give it a value, or remove the line"))
    } else if is_variable {
        Some(fault(field, "is no flag of etcd", &format!("name it `{}`", flag.escape_debug())))
    } else {
        None
    }
}

fn fault(field: &Field, fault: &str, hint: &str) -> Diagnostic {
    let error = field.node.origin.error(format!("`{}` {fault}", field.name.escape_debug()));
    let others = "if Kubespray does not run this cluster, you can leave etcd_deployment_type out instead";
    error.details([WHY, others]).hint(hint)
}
