//! Reads what a script's watchdog said. See `host/shell/watchdog.sh`.

use super::{Error, ErrorKind, Output};
use crate::script::{OUTDATED, Script};

const GAVE_UP: &str = "etcdform-gave-up: ";

/// Standard error without the watchdog's signs of life. Its verdict comes last, since what follows that is only the
/// noise of the script's end.
pub(super) fn tidied(stderr: &str) -> String {
    let mut kept = String::new();
    for line in stderr.replace('\0', "").split_inclusive('\n') {
        kept += line;
        if line.starts_with(GAVE_UP) || line.starts_with(OUTDATED) {
            break;
        }
    }
    kept
}

/// The same for a script whose failure is shown as it is: the verdict alone, if there is one.
pub(super) fn told(stderr: &str) -> String {
    let said = tidied(stderr);
    said.lines().find_map(|line| line.strip_prefix(GAVE_UP)).map_or_else(|| said.clone(), str::to_owned)
}

/// A process that cannot be killed keeps the script from ending, so the verdict may also come with a timeout.
pub(super) fn judged(script: &Script, outcome: Result<Output, Error>) -> Result<Output, Error> {
    let outcome = outcome.map(|output| Output { stderr: tidied(&output.stderr), ..output });
    let said = match &outcome {
        Ok(output) => output.stderr.clone(),
        Err(error) => tidied(&error.diagnostic.details.join("\n")),
    };
    let Some((before, verdict)) = said.rsplit_once(GAVE_UP) else { return outcome };
    let mut error = Error::new(ErrorKind::Stuck, verdict.trim().replace(char::is_control, " "))
        .detail(before)
        .detail(format!("it was to {}", script.purpose()));
    error.diagnostic =
        error.diagnostic.hint("find out on the host why that hangs; `etcdform status` shows how it was left");
    Err(error)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use super::*;
    use crate::script::{Functions, call};

    static WORK: Functions = Functions(
        r#"
linger() { trap 'echo tidied' EXIT; echo begun >&2; (trap '' TERM; exec timeout 0 sleep 600) | cat; }
nap() { sleep "$1"; echo woke >"$2"; }
echo_input() { cat; return 7; }
exists() { [ -e "$1" ]; }
"#,
    );

    fn shell(script: &Script, seconds: u64) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &script.watched(Some(Duration::from_secs(seconds)))]);
        shell
    }

    /// Returns only once every process has let go of the output.
    fn run(script: &Script, seconds: u64) -> Output {
        let output = shell(script, seconds).output().unwrap();
        let status = output.status.code().unwrap().unsigned_abs();
        Output { status, stdout: output.stdout, stderr: String::from_utf8(output.stderr).unwrap() }
    }

    #[test]
    fn a_script_keeps_its_input_and_status() {
        let mut shell = shell(&call!(WORK, "echo_input"), 600);
        let output = shell.stdin(std::fs::File::open("Cargo.toml").unwrap()).output().unwrap();
        assert_eq!((output.status.code(), output.stdout), (Some(7), std::fs::read("Cargo.toml").unwrap()));
    }

    #[test]
    fn a_late_script_ends_with_all_that_it_started_tidies_up_and_names_what_it_waited_for() {
        let script = call!(WORK, "linger");
        let output = run(&script, 1);
        assert_eq!(output.stdout, b"tidied\n");
        let error = judged(&script, Ok(output)).unwrap_err();
        assert_eq!(error.diagnostic.message, "a command did not finish in 1 s, while it waited for sleep");
        assert_eq!(error.diagnostic.details, ["begun", "it was to linger"]);
    }

    #[test]
    fn a_late_script_runs_its_last_resort_only_once_that_part_has_begun() {
        let last_words = || call!(WORK, "nap", 0, "/dev/stdout");
        let (long, short) = (|| call!(WORK, "nap", 600, "/dev/null"), || call!(WORK, "exists", "/"));
        let begun = short().or_at_least(last_words()) + long();
        assert_eq!(run(&begun.running_to_its_end(), 1).stdout, b"woke\n");
        assert_eq!(run(&(long() + short().or_at_least(last_words())), 1).stdout, b"");
    }

    #[test]
    fn a_script_does_not_wait_for_a_mount_that_its_watchdog_is_trying() {
        let folder = tempfile::tempdir().unwrap();
        let (stat, mark) = (folder.path().join("stat"), folder.path().join("over"));
        std::fs::write(&stat, format!("#!/bin/sh\nsleep 20; touch {}\n", mark.display())).unwrap();
        std::fs::set_permissions(&stat, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
        let script = call!(WORK, "nap", 7, "/dev/null") + call!(WORK, "exists", "/proc");
        assert!(shell(&script, 600).env("PATH", path).output().unwrap().status.success());
        assert!(!mark.exists());
    }

    #[test]
    fn a_script_ends_once_its_condition_fails() {
        let output = run(&call!(WORK, "nap", 600, "/dev/null").only_while(call!(WORK, "exists", "/none")), 600);
        assert!(tidied(&output.stderr).trim().starts_with(OUTDATED) && output.status != 0, "{output:?}");
    }

    #[test]
    fn a_script_ends_with_its_reader_unless_it_must_run_to_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let nap = |name: &str, seconds: u64| call!(WORK, "nap", seconds, folder.path().join(name).display());
        let scripts =
            [nap("tied", 600), nap("free", 8).only_while(call!(WORK, "exists", "/none")).running_to_its_end()];
        let start = |script| shell(script, 600).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut children: Vec<_> = scripts.iter().map(start).collect();
        children.iter_mut().for_each(|child| child.stderr = None);
        for child in &mut children {
            child.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
            child.wait().unwrap();
        }
        assert_eq!(["tied", "free"].map(|name| folder.path().join(name).exists()), [false, true]);
    }
}
