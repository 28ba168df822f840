//! Clusters that etcdform did not build: in Docker, from Debian's package, under Patroni, and by hand.

pub mod fixture;
