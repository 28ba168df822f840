//! Task files and templates: the built-in ones, or a site's edited copies.

mod bind;
mod library;
mod task;

pub use bind::{Bound, Filter, Instruction, SiteChange, bind, select};
pub use library::Library;
pub use task::{Action, Module, Playbook};
