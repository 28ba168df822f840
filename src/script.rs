//! What a host is asked to run: calls to the fixed shell functions in the `.sh` files.
//!
//! No shell is put together from text. Whatever varies is an argument, and is quoted here.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{Add, AddAssign};
use std::time::Duration;

use crate::quote::shell_words;

/// The text of a `.sh` file that only defines functions.
#[derive(Debug, PartialEq, Eq)]
pub struct Functions(pub &'static str);

/// Part of every script.
static COMMON: Functions = Functions(include_str!("host/shell/common.sh"));
static WATCHDOG: Functions = Functions(include_str!("host/shell/watchdog.sh"));

/// How its function `outdated` begins its message.
pub const OUTDATED: &str = "etcdform-outdated: ";

/// `call!(FILE, "function", argument, ...)`, where `FILE` is a [`Functions`].
macro_rules! call {
    ($functions:expr, $function:literal $(, $argument:expr)* $(,)?) => {
        $crate::script::Script::call(&$functions, $function, vec![$($argument.to_string()),*])
    };
}
pub(crate) use call;

#[derive(Clone)]
pub struct Call {
    functions: &'static Functions,
    pub function: &'static str,
    /// May hold secrets. They reach the host over standard input, and a function's arguments do not show in `ps`.
    pub arguments: Vec<String>,
    /// Runs if the watchdog ends the script during this call or a later one.
    last_resort: Vec<Call>,
}

/// Calls in order. It ends at the first that fails.
#[derive(Clone, Default)]
pub struct Script {
    calls: Vec<Call>,
    /// Must go on succeeding for as long as it runs.
    conditions: Vec<Call>,
    runs_to_its_end: bool,
}

impl Functions {
    /// Without the comments, which no host needs.
    pub fn text(&self) -> String {
        let code = self.0.lines().filter(|line| !line.is_empty() && !line.trim_start().starts_with('#'));
        code.flat_map(|line| [line, "\n"]).collect()
    }
}

impl Script {
    pub fn call(functions: &'static Functions, function: &'static str, arguments: Vec<String>) -> Self {
        debug_assert!(functions.0.contains(&format!("\n{function}() ")), "{function} is not defined");
        Self { calls: vec![Call { functions, function, arguments, last_resort: Vec::new() }], ..Self::default() }
    }

    /// Gives the last call more arguments.
    pub fn with(mut self, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        if let Some(last) = self.calls.last_mut() {
            last.arguments.extend(arguments.into_iter().map(|argument| argument.to_string()));
        }
        self
    }

    /// It is ended within seconds once `condition` fails, as it is when the workstation has gone.
    pub fn only_while(mut self, condition: Self) -> Self {
        self.conditions.extend(condition.calls);
        self
    }

    /// It goes on without the workstation and its conditions, since it would otherwise leave something stopped, or
    /// sees to its own end. Its deadline still holds.
    pub fn running_to_its_end(self) -> Self {
        Self { runs_to_its_end: true, ..self }
    }

    /// If the watchdog ends a script once this part has begun, `last_resort` is still run.
    pub fn or_at_least(mut self, last_resort: Self) -> Self {
        if let Some(first) = self.calls.first_mut() {
            first.last_resort = last_resort.calls;
        }
        self
    }

    pub fn calls(&self) -> &[Call] {
        &self.calls
    }

    /// The arguments that look like absolute paths. One may be a secret that merely does.
    pub fn paths(&self) -> BTreeSet<&str> {
        let arguments = self.calls.iter().flat_map(|call| &call.arguments).map(String::as_str);
        arguments.filter(|word| word.starts_with('/') && !word.contains('\n')).collect()
    }

    /// Its last few functions, in words.
    pub fn purpose(&self) -> String {
        const MOST: usize = 4;
        let names: indexmap::IndexSet<_> = self.calls.iter().map(|call| call.function.replace('_', " ")).collect();
        crate::units::list(names.iter().skip(names.len().saturating_sub(MOST)))
    }

    /// As POSIX shell.
    pub fn text(&self) -> String {
        self.definitions() + &lines(&self.calls)
    }

    /// As POSIX shell, under a watchdog.
    pub fn watched(&self, deadline: Option<Duration>) -> String {
        if deadline.is_none() && self.runs_to_its_end {
            return self.text();
        }
        let seconds = deadline.map_or(0, |deadline| deadline.as_millis().div_ceil(1000).clamp(1, u32::MAX.into()));
        let is_tied = if self.runs_to_its_end { "" } else { "yes" };
        let paths = self.paths().into_iter().flat_map(|path| ["\n", path, "/"]).collect();
        format!(
            "{}{}is_wanted() {{ :\n{}}}\nstart_watchdog {}\n(\ntrap 'exit 124' TERM\n{})\n",
            self.definitions(),
            WATCHDOG.text(),
            lines(&self.conditions),
            shell_words(&[seconds.to_string(), is_tied.to_owned(), paths]),
            lines(&self.calls),
        )
    }

    fn definitions(&self) -> String {
        let mut needed = vec![&COMMON];
        let last_resorts = self.calls.iter().flat_map(|call| &call.last_resort);
        for call in self.calls.iter().chain(&self.conditions).chain(last_resorts) {
            if !needed.iter().any(|known| std::ptr::eq(*known, call.functions)) {
                needed.push(call.functions);
            }
        }
        ["set -e\n".to_owned()].into_iter().chain(needed.into_iter().map(Functions::text)).collect()
    }
}

fn lines(calls: &[Call]) -> String {
    let line = |call: &Call| {
        let trap = match &call.last_resort[..] {
            [] => String::new(),
            calls => format!("last_resort() {{\n{}}}\ntrap 'last_resort; exit 124' TERM\n", lines(calls)),
        };
        format!("{trap}{} {}\n", call.function, shell_words(&call.arguments))
    };
    calls.iter().map(line).collect()
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.calls.iter().map(|call| call.function)).finish()
    }
}

impl AddAssign for Script {
    fn add_assign(&mut self, next: Self) {
        self.calls.extend(next.calls);
        self.conditions.extend(next.conditions);
        self.runs_to_its_end = self.runs_to_its_end || next.runs_to_its_end;
    }
}

impl Add for Script {
    type Output = Self;

    fn add(mut self, next: Self) -> Self {
        self += next;
        self
    }
}

impl FromIterator<Script> for Script {
    fn from_iter<I: IntoIterator<Item = Self>>(scripts: I) -> Self {
        scripts.into_iter().fold(Self::default(), Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static SAY: Functions = Functions("# Prints.\nsay() { printf '[%s]' \"$@\"; }\nfail() { false; }\n");

    #[test]
    fn arguments_arrive_as_they_are_and_a_failure_ends_the_script() {
        let script = call!(SAY, "say", "it's $HOME", "").with(["a\n# b"]) + call!(SAY, "fail") + call!(SAY, "say", 1);
        let output = std::process::Command::new("sh").args(["-c", &script.text()]).output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b"[it's $HOME][][a\n# b]"[..]));
        assert_eq!(format!("{script:?}"), r#"["say", "fail", "say"]"#);
    }
}
