//! How far a starting member is, as its peer port shows. Only the wait for it to serve says whether it started.

use std::time::Duration;

use super::wait::{Try, poll};
use super::{Failure, Worker};
use crate::etcd::{Url, http};

impl Worker<'_> {
    /// A member opens it before it reads its database.
    pub(super) async fn await_peer_port(&self, host: &str, url: &Url) {
        // A host may be unable to reach its own peer URL.
        const OPENING: Duration = Duration::from_secs(10);
        let Ok(link) = self.fleet().link(host) else { return };
        let _ =
            poll(OPENING, async || Ok(link.reach(&url.address()).await.map_or_else(|_| not_yet(), Try::Done))).await;
    }

    /// A member answers there once it has made its initial corruption check. False if it does not, or turns us away.
    pub(super) async fn await_peer_answer(&self, host: &str, url: &Url, db_size: u64) -> bool {
        let Ok(link) = self.fleet().link(host) else { return false };
        let (address, tls) = (url.address(), self.fleet().tls(host, url.is_tls).ok().flatten());
        let answered = poll(self.patience(db_size), async || {
            Ok(match link.etcd_page(&address, tls.as_ref(), http::VERSION_PAGE).await {
                Err(error) if error.is_silence() => not_yet(),
                answer => Try::Done(answer.is_ok()),
            })
        });
        answered.await.unwrap_or(false)
    }
}

fn not_yet<T>() -> Try<T> {
    Try::Again(Failure::new("not yet"))
}
