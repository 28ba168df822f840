//! A Linux host: its paths, its file formats, and the shell functions that work on it.
//!
//! Everything here builds or reads text. Running it is the business of `observe` and `engine`.

pub mod backup;
pub mod backup_info;
pub mod drill;
pub mod edit;
pub mod issued;
pub mod member_list;
pub mod paths;
pub mod rebuild;
pub mod record;
pub mod shell;
pub mod v2;
pub mod wal;
