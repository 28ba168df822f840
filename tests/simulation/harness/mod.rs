//! Runs whole command lines against simulated hosts, on paused time. `tests/plans` shares it.

pub mod checker;
pub mod installers;
pub mod lies;
mod link;
pub mod mirror;
pub mod model;
mod run;
mod stage;
mod story;

pub use run::Run;
pub use stage::{Action, On, When};
pub use story::{NEIGHBOURS, Story};
