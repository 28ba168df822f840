//! What a host is asked to run: calls to the fixed shell functions in the `.sh` files.
//!
//! No shell is put together from text. Whatever varies is an argument, and is quoted here.

use std::fmt;
use std::ops::{Add, AddAssign};

use crate::quote::shell_words;

/// The text of a `.sh` file that only defines functions.
#[derive(Debug, PartialEq, Eq)]
pub struct Functions(pub &'static str);

/// Part of every script.
static COMMON: Functions = Functions(include_str!("host/shell/common.sh"));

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
}

/// Calls in order. It ends at the first that fails.
#[derive(Clone, Default)]
pub struct Script(Vec<Call>);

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
        Self(vec![Call { functions, function, arguments }])
    }

    /// Gives the last call more arguments.
    pub fn with(mut self, arguments: impl IntoIterator<Item = impl ToString>) -> Self {
        if let Some(last) = self.0.last_mut() {
            last.arguments.extend(arguments.into_iter().map(|argument| argument.to_string()));
        }
        self
    }

    pub fn calls(&self) -> &[Call] {
        &self.0
    }

    /// As POSIX shell.
    pub fn text(&self) -> String {
        let mut needed = vec![&COMMON];
        for call in &self.0 {
            if !needed.iter().any(|known| std::ptr::eq(*known, call.functions)) {
                needed.push(call.functions);
            }
        }
        let calls = self.0.iter().map(|call| format!("{} {}\n", call.function, shell_words(&call.arguments)));
        ["set -e\n".to_owned()].into_iter().chain(needed.into_iter().map(Functions::text)).chain(calls).collect()
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|call| call.function)).finish()
    }
}

impl AddAssign for Script {
    fn add_assign(&mut self, next: Self) {
        self.0.extend(next.0);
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
