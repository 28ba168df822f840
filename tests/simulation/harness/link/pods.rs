//! The shell functions that work on static pods, and on kubeadm's ConfigMap.

use serde_json::Value;

use super::shell::{Outcome, Shell, missing};
use crate::harness::model::disk::{Disk, file_name};
use crate::harness::model::host::{Host, State, UNIT_DIR};
use crate::harness::model::kubelet::{ETCD_POD, KUBEADM_SAYS};
use crate::harness::model::{Place, World};

const NOT_READY: &str = "Error from server: etcdserver: request timed out";

/// What `use_pod` sets.
#[derive(Clone, Default)]
pub struct ChosenPod {
    manifest: String,
    parked: String,
    program: String,
    marks: Vec<String>,
}

impl ChosenPod {
    fn resumer(&self) -> String {
        format!("etcdform-resume-{}.service", file_name(&self.manifest).trim_end_matches(".yaml"))
    }

    fn forget_resumer(&self, host: &mut Host) {
        host.disk.remove(&format!("{UNIT_DIR}/{}", self.resumer()));
        host.set_enabled(&self.resumer(), false);
    }

    fn runs(&self, host: &Host) -> bool {
        if self.program == "kube-apiserver" {
            return host.api_server.is_some();
        }
        host.process(ETCD_POD)
            .is_some_and(|process| self.marks.iter().all(|mark| process.launch.command.contains(mark)))
    }

    /// A manifest that is in place wins over a parked one.
    fn unpark(&self, disk: &mut Disk) -> Outcome {
        if disk.has(&self.manifest) {
            disk.remove(&self.parked);
        }
        disk.rename(&self.parked, &self.manifest);
        if disk.has(&self.manifest) { Ok(()) } else { Err(missing(&self.parked)) }
    }
}

impl Shell {
    pub(super) fn on_pods(&mut self, world: &mut World, function: &str, arguments: &[&str]) -> Outcome {
        let (name, pod) = (self.host.clone(), self.pod.clone());
        let host = world.host(&name);
        match (function, arguments) {
            ("use_pod", [manifest, parked, _, program, marks @ ..]) => {
                let [manifest, parked, program] = [manifest, parked, program].map(|text| (*text).to_owned());
                let marks = marks.iter().map(|mark| (*mark).to_owned()).collect();
                self.pod = ChosenPod { manifest, parked, program, marks };
            }
            ("resume_at_boot", [unit]) => {
                if host.disk.has(&pod.manifest) || host.disk.has(&pod.parked) {
                    host.disk.write(&format!("{UNIT_DIR}/{}", pod.resumer()), unit);
                    host.set_enabled(&pod.resumer(), true);
                }
            }
            ("forget_resumer", []) => pod.forget_resumer(host),
            ("forget_guards_note", []) | ("use_api_server", [_, _, _, _]) => {}
            ("stop_pod", [_, _, _, _]) => host.disk.rename(&pod.manifest, &pod.parked),
            ("start_pod", []) => {
                pod.unpark(&mut host.disk)?;
                pod.forget_resumer(host);
                // It waits out a back-off.
                if host.process(ETCD_POD).is_none() {
                    host.unit(ETCD_POD).state = State::Dead;
                }
            }
            ("park_manifest", [_, manifest, _]) if host.disk.has(manifest) => {
                return Err(format!("{manifest} is in use, so it was not replaced"));
            }
            ("park_manifest", [staged, _, parked]) => {
                host.disk.node(staged).ok_or_else(|| missing(staged))?;
                host.disk.rename(staged, parked);
            }
            ("require_pod_stopped", []) => {
                if host.disk.has(&pod.manifest) || pod.runs(host) {
                    return Err(format!("{} is running again", pod.program));
                }
            }
            ("show_pod", []) => self.print(if pod.runs(host) { "running\n" } else { "down\n" }),
            ("show_pod_log", [_]) => self.print(&host.unit(ETCD_POD).journal),
            ("show_pod_intake", [_]) => self.show_intake(world, ETCD_POD),

            ("show_readiness", []) => {
                if world.etcd_of_api_server(&name).is_some() {
                    self.print("ready\n");
                }
            }
            ("restart_api_server", [_, _, _, _, text @ ..]) => self.restart_api_server(world, text.first().copied())?,
            ("show_kubeadm_config", []) => {
                let member = world.etcd_of_api_server(&name).ok_or(NOT_READY)?;
                let said = world.hosts[&name].disk.text(KUBEADM_SAYS).unwrap_or_default();
                self.print(format!("{said}\n{}", kubeadm_config(world, &member)));
            }
            ("patch_kubeadm_config", [patch]) => {
                let member = world.etcd_of_api_server(&name).ok_or(NOT_READY)?;
                let [test, replace]: [Value; 2] = serde_json::from_str(patch).unwrap();
                if test["value"] != kubeadm_config(world, &member) {
                    return Err("the server rejected our request due to an error in our request".into());
                }
                let after = replace["value"].as_str().map(str::to_owned);
                world.propose(&member, |replica| replica.keyspace.kubeadm_config = after).map_err(|_| NOT_READY)?;
            }
            _ => return self.on_data(world, function, arguments),
        }
        Ok(())
    }

    /// A new manifest is taken back unless the API server becomes ready with it.
    fn restart_api_server(&self, world: &mut World, text: Option<&str>) -> Outcome {
        let (ChosenPod { manifest, .. }, host) = (&self.pod, world.host(&self.host));
        self.pod.unpark(&mut host.disk)?;
        let old = host.disk.text(manifest).unwrap().to_owned();
        let mut is_ready_with = |text: &str| {
            let host = world.host(&self.host);
            host.disk.write(manifest, text).mode = 0o600;
            host.api_server = None;
            world.settle();
            world.etcd_of_api_server(&self.host).is_some()
        };
        if is_ready_with(text.unwrap_or(&old)) {
            return Ok(());
        }
        is_ready_with(&old);
        Err("the API server did not become ready:\n[-]etcd failed".into())
    }
}

fn kubeadm_config<'w>(world: &'w World, member: &Place) -> &'w str {
    world.data(member).replica.keyspace.kubeadm_config.as_deref().unwrap_or_default()
}
