//! Task files and templates: the built-in ones, or a site's edited copies.

mod bind;
mod library;
mod task;
mod templates;

pub use bind::{Bound, Filter, Job, Work, bind, select};
pub use library::Library;
pub use task::{Action, Playbook, Step};
pub use templates::Templates;
