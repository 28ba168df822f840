//! Bounds on input, far above real use, so that a mistake is refused at once and never exhausts the machine.

pub const FILE_BYTES: u64 = 128 << 20;
/// In one YAML or JSON file, counting each alias as what it stands for.
pub const VALUES: usize = 5_000_000;
/// Of values, of groups and of folders.
pub const NESTING: usize = 64;
pub const HOSTS: usize = 100_000;
/// Every mention of a host in a group, with ranges expanded.
pub const HOST_MENTIONS: usize = 1_000_000;
/// Variables defined in terms of one another.
pub const TEMPLATE_DEPTH: usize = 32;
/// In one `{{ }}` or `{% %}`, which minijinja compiles recursively.
pub const TAG_OPERATORS: usize = 200;
pub const TEMPLATE_STEPS: u64 = 2_000_000;
/// For all templates together.
pub const TOTAL_STEPS: u64 = 100_000_000;
/// Bytes of text, or items, in the result of one template.
pub const TEMPLATE_OUTPUT: usize = 4 << 20;
pub const REPORTED_ERRORS: usize = 100;
/// A regular expression is compiled by recursion, and the crate's own limit can overflow a thread's stack.
pub const REGEX_NESTING: u32 = 32;
