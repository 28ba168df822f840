//! Under its kubeadm type, Kubespray hands some variables to etcd as they are written, so etcd must be able to read them.

use super::reader::{Field, Scope};
use super::values;
use crate::etcd::settings;
use crate::kubernetes::kubespray::{self, OWN_FLAGS};

const WHY: &str = "with etcd_deployment_type: kubeadm, Kubespray makes a flag of this as it is written";

pub fn check(scope: Scope) {
    for (flag, variable) in OWN_FLAGS {
        // `Scope::field` would take an empty value for none. Any failure is reported where the variable is read.
        let Some(node) = scope.run.catalog().variable(scope.host, variable) else { continue };
        let Ok(node) = scope.run.evaluator.resolve(scope.host, variable, node) else { continue };
        check_value(flag, &Field { scope, name: variable.to_owned(), node });
    }
    let Some(extra) = scope.field("etcd_extra_vars").filter(|extra| extra.node.as_map().is_some()) else { return };
    for (name, field) in extra.entries() {
        check_extra(&name, &field);
    }
}

fn check_value(flag: &str, field: &Field) {
    if field.node.is_blank() {
        return refuse(field, "is empty", "give it a value, or remove the line");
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
    let Some(readable) = readable.filter(|readable| Some(readable) != written.as_ref()) else { return };
    let hint = match field.node.origin.secret {
        true => format!("write it as etcd's --{flag} takes it"),
        false => format!("write `{}: \"{}\"`", field.name, readable.escape_debug()),
    };
    refuse(field, "is not in a form that etcd reads", &hint);
}

fn check_extra(name: &str, field: &Field) {
    let is_variable = name.contains(|c: char| c.is_uppercase() || c == '_');
    let flag = match name.contains(char::is_uppercase) {
        true => settings::flag(name),
        false => Some(name.replace('_', "-")),
    };
    let Some(flag) = flag else {
        return refuse(field, "is no flag of etcd", "remove it");
    };
    if let Some(variable) = kubespray::variable_for(&flag) {
        refuse(field, "would set a flag twice", &format!("set `{variable}` instead"));
    } else if field.node.is_blank() {
        refuse(field, "is empty", "give it a value, or remove the line");
    } else if is_variable {
        refuse(field, "is no flag of etcd", &format!("name it `{}`", flag.escape_debug()));
    }
}

fn refuse(field: &Field, fault: &str, hint: &str) {
    let error = field.node.origin.error(format!("`{}` {fault}", field.name.escape_debug()));
    let others = "if Kubespray does not run this cluster, you can leave etcd_deployment_type out instead";
    field.scope.error(error.details([WHY, others]).hint(hint));
}
