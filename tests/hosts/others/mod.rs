//! Clusters that etcdform did not build: in Docker, from Debian's package, under Patroni, and by hand.

mod beside_patroni;
mod by_hand;
mod docker;
pub mod fixture;
mod looking;
mod package;
mod patroni;

pub use fixture::Cluster;
