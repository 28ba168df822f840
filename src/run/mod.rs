//! One command from end to end: connect, observe, plan, lock, plan again, carry out.

mod closer_look;
pub mod deletion;
mod disaster;
pub mod drill;
mod error;
mod execution;
pub mod history;
pub mod issued;
mod keys;
pub mod latest;
mod legacy;
mod observation;
mod outcome;
mod peer_copy;
mod session;
mod version;

pub use error::{Error, Exit};
pub use execution::{Execution, Order};
pub use outcome::Outcome;
pub use session::Session;
