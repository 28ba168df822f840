//! Takes a member off a host for good.

use super::{Failure, SCRIPT_DEADLINE, Worker, hand_over};
use crate::host::shell::DATA;
use crate::plan::{ClusterRef, TakeDown};
use crate::script::call;

impl Worker<'_> {
    pub(super) async fn take_down(&self, host: &str, cluster: &ClusterRef, step: &TakeDown) -> Result<(), Failure> {
        let stopped = cluster.runtime.require_stopped();
        let script = match step {
            TakeDown::Kill => self.kill_script(host, cluster) + hand_over::release(cluster.kind),
            TakeDown::Halt => self.stop_script(host, cluster),
            TakeDown::SetAside(storage) => stopped + call!(DATA, "set_data_aside").with(storage.arguments()),
            TakeDown::Purge(storage) => stopped + call!(DATA, "purge_data").with(storage.arguments()),
        };
        self.run(host, script, SCRIPT_DEADLINE).await.map(drop)
    }
}
