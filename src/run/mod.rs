//! One command from end to end: connect, observe, plan, lock, plan again, carry out.

mod disaster;
mod error;
mod job;
mod session;
mod version;

pub use error::{Error, Exit};
pub use job::{Job, Outcome};
pub use session::Session;
