//! Waiting: for as long as there is progress, and for a bounded time without any.

use std::time::Duration;

use tokio::time::Instant;

use super::{Failure, SCRIPT_DEADLINE, Worker};
use crate::plan::{Change, ClusterRef};
use crate::runtime::intake::{self, Intake};
use crate::units::bytes;

/// How often a long wait looks for progress, and shows it.
pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The result of one try at something that may need several.
pub(super) enum Try<T> {
    Done(T),
    /// With what to report if the time runs out.
    Again(Failure),
    /// Not done, but further than before, so the time starts anew.
    Advancing,
}

/// Tries until it is done, fails outright, or has not advanced for `patience`.
pub(super) async fn poll<T>(
    patience: Duration,
    mut attempt: impl AsyncFnMut() -> Result<Try<T>, Failure>,
) -> Result<T, Failure> {
    const SHORTEST: Duration = Duration::from_millis(20);
    const LONGEST: Duration = Duration::from_millis(500);
    let (began, mut advanced) = (Instant::now(), Instant::now());
    loop {
        match attempt().await? {
            Try::Done(value) => return Ok(value),
            Try::Again(failure) if advanced.elapsed() >= patience => return Err(failure.after(began.elapsed())),
            Try::Again(_) => {}
            Try::Advancing => advanced = Instant::now(),
        }
        // Pausing for a fortieth of the wait so far keeps both the delay and the load small.
        tokio::time::sleep((began.elapsed() / 40).clamp(SHORTEST, LONGEST)).await;
    }
}

/// Watches what a member takes in while it is waited for.
pub(super) struct Meter {
    looked: Instant,
    last: Intake,
    /// Over the whole wait, and as of the last time that it counted as progress.
    total: u64,
    credited: u64,
    /// A member that is sent the database over and over, or never catches up with the writes, is not waited for for ever.
    budget: u64,
}

impl Meter {
    pub fn new(db_size: u64) -> Self {
        let budget = db_size.saturating_mul(4).saturating_add(256 << 20);
        Self { looked: Instant::now(), last: Intake::default(), total: 0, credited: 0, budget }
    }

    fn advances(&mut self, now: Intake) -> bool {
        /// Far more than heartbeats and elections bring in a minute.
        const LEAST: u64 = 256 << 10;
        let last = std::mem::replace(&mut self.last, now);
        let gain = now.received.saturating_sub(last.received).max(now.written.saturating_sub(last.written));
        self.total = self.total.saturating_add(gain);
        let advances = self.total - self.credited >= LEAST && self.credited < self.budget;
        if advances {
            self.credited = self.total;
        }
        advances
    }
}

impl Worker<'_> {
    /// `failure`, unless the member has taken in more since the last look. A task's own `timeout` is not stretched.
    pub(super) async fn again<T>(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        meter: &mut Meter,
        failure: Failure,
    ) -> Try<T> {
        if meter.looked.elapsed() < PROGRESS_INTERVAL {
            return Try::Again(failure);
        }
        let script = cluster.runtime.intake(cluster.peer_port);
        let reply = self.fleet().run_for_text(&change.host, &script, SCRIPT_DEADLINE).await;
        meter.looked = Instant::now();
        if !reply.is_ok_and(|reply| meter.advances(intake::read(&reply))) {
            return Try::Again(failure);
        }
        self.progress(change, &format!("catching up, {} so far", bytes(meter.total)));
        if self.step.timeout.is_some() { Try::Again(failure) } else { Try::Advancing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_adds_up_a_new_connection_counts_afresh_and_the_budget_ends_it() {
        let mut meter = Meter::new(0);
        let received = [200, 400, 410, 100, 400, 300_000, 400_000];
        let advanced = received.map(|kib| meter.advances(Intake { received: kib << 10, written: 0 }));
        assert_eq!(advanced, [false, true, false, false, true, true, false]);
    }
}
