//! Questions to the person at the terminal.

use std::io::{IsTerminal, Write};

use console::Term;

use super::output::{printable, say};
use crate::diagnostic::Diagnostic;
use crate::secret::Secret;
use crate::ssh::{Prompter, UnknownKey};

pub fn is_attended() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

fn read_line() -> Option<String> {
    std::io::stdin().lines().next()?.ok()
}

pub fn confirm(question: &str) -> bool {
    let _ = write!(std::io::stderr(), "{question} [y/N] ");
    read_line().is_some_and(|answer| ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Without a terminal it is the first line of standard input.
pub fn password(what: &str, otherwise: &str) -> Result<Secret, Diagnostic> {
    let password =
        if is_attended() { Terminal.secret(&format!("{what} password:")) } else { read_line().map(Secret::new) };
    password.ok_or_else(|| {
        Diagnostic::new(format!("no {what} password was given"))
            .hint(format!("run at a terminal, pipe it in, or {otherwise}"))
    })
}

pub struct Terminal;

impl Prompter for Terminal {
    fn trust(&self, keys: &[UnknownKey]) -> bool {
        say("These host keys are not known yet:");
        keys.iter().for_each(|key| say(&printable(&format!("  {}  {} {}", key.host, key.algorithm, key.fingerprint))));
        confirm("Trust and record them?")
    }

    fn secret(&self, question: &str) -> Option<Secret> {
        let terminal = Term::stderr();
        terminal.write_str(&format!("{} ", printable(question.trim_end()))).ok()?;
        terminal.read_secure_line().ok().map(Secret::new)
    }
}
