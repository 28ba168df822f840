//! Gets a script to a root shell through any login shell and sudo, and only the script's own output back.
//!
//! The command line is fixed. The script follows on stdin behind its length, so no secret in it shows in `ps`, and what
//! comes after it is the script's own input.
//!
//! sudo may log all that passes through it. So the streams stay with the login's shell, and root opens them in /proc.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::sync::watch;

use super::error::{Error, ErrorKind};
use super::pipes::{Near, Pipe};
use crate::secret::Secret;

/// Has no `'`, `!`, backslash or line break, so sh, csh and fish all read it alike in single quotes.
/// `dd` reads no further than the script, and a script that a broken link cut short is not run.
const BOOTSTRAP: &str = concat!(
    "export LC_ALL=C SSH_CONNECTION=\"$1\" PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:\"$PATH\"; ",
    "shift; umask 022; cd /; echo $0-begins >&2; echo $0-begins; read -r etcdform_size && ",
    "etcdform_script=$(dd bs=$etcdform_size count=1 iflag=fullblock 2>/dev/null) && ",
    "[ ${#etcdform_script} = $etcdform_size ] || { echo the script arrived incomplete >&2; exit 125; }; ",
    "eval \"unset etcdform_size etcdform_script; $etcdform_script\""
);
/// Comes before `BOOTSTRAP` under sudo, where `$2` is the folder of the login's descriptors. It first waits for the end
/// of sudo's input, since `ONE_LINE` reads from the same stream as the script arrives on.
const BYPASS: &str =
    concat!("echo $0-is-root <$2/3 >$2/1 2>$2/2 || exit 124; read -r _; ", "exec <$2/3 >$2/1 2>$2/2; set -- \"$1\"; ");
/// All the input that sudo gets when there is a password: that if it asks, or else an empty line. It waits in the
/// background, because a sudo that fails at once is sent neither.
const ONE_LINE: &str = "({ IFS= read -r line; printf %s \"$line\"; echo; } <&3 2>/dev/null &)";
const IS_ROOT: &[u8] = b"etcdform-is-root\n";
/// Whatever comes before this is the login profile's or sudo's.
const MARKER: &[u8] = b"etcdform-begins\n";
const SUDO_PROMPT: &str = "etcdform-asks-for-the-password";
const MOST_KEPT: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct Output {
    pub status: u32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

#[derive(Clone, Debug)]
pub struct Exit {
    pub status: u32,
    pub stderr: String,
}

/// A running script. Dropping all three parts closes its channel.
pub struct Process {
    /// `shutdown` sends end-of-file, as does dropping it.
    pub stdin: Box<dyn AsyncWrite + Send + Unpin>,
    /// Also ends when the link drops: only `exit` says that it was complete.
    /// Leaving more than 8 MiB unread holds up the link's other channels.
    pub stdout: Box<dyn AsyncRead + Send + Unpin>,
    pub exit: BoxFuture<'static, Result<Exit, Error>>,
}

#[derive(Clone, Debug)]
pub enum Privilege {
    AsLoggedIn,
    Sudo(Option<Secret>),
}

impl Privilege {
    /// For a command that has not reached its script, on a link that is alive.
    pub fn hang(&self, waited: Duration, said: &str) -> Error {
        let (what, hint) = match self {
            Self::AsLoggedIn => ("the login's shell", "see what its profile, or its home directory, waits for"),
            Self::Sudo(_) => ("sudo", "see what `sudo true` waits for there, such as DNS, LDAP or the login's profile"),
        };
        Error::new(ErrorKind::Stuck, format!("{what} did not start a command in {:.0} s", waited.as_secs_f64().ceil()))
            .detail(said.replace(SUDO_PROMPT, ""))
            .hint(hint)
    }

    pub fn command(&self) -> String {
        const SHELL: &str = "/bin/sh -c \"$0\" etcdform \"$SSH_CONNECTION\"";
        let sudo = match self {
            Self::AsLoggedIn => return format!("exec /bin/sh -c 'exec {SHELL}' '{BOOTSTRAP}'"),
            Self::Sudo(None) => ": | LC_ALL=C sudo -n".to_owned(),
            Self::Sudo(Some(_)) => format!("{ONE_LINE} | LC_ALL=C sudo -S -p {SUDO_PROMPT}"),
        };
        // Without the `exit`, a shell may replace itself with its last command.
        format!("exec /bin/sh -c 'exec 3<&0; {sudo} -H -- {SHELL} /proc/$$/fd 3<&-; exit' '{BYPASS}{BOOTSTRAP}'")
    }
}

/// The end of what a command wrote to stderr.
#[derive(Default)]
struct Transcript {
    bytes: Vec<u8>,
    /// The marker has passed, and `bytes` are the script's.
    begun: bool,
}

#[derive(Clone)]
pub struct Stderr(watch::Receiver<Transcript>);

impl Stderr {
    pub fn collect(mut stream: DuplexStream) -> Self {
        let (sender, receiver) = watch::channel(Transcript::default());
        tokio::spawn(async move {
            let mut chunk = Vec::new();
            while let Ok(1..) = stream.read_buf(&mut chunk).await {
                sender.send_modify(|Transcript { bytes, begun }| {
                    bytes.append(&mut chunk);
                    if !*begun && let Some(start) = bytes.windows(MARKER.len()).position(|window| window == MARKER) {
                        bytes.drain(..start + MARKER.len());
                        *begun = true;
                    }
                    bytes.drain(..bytes.len().saturating_sub(MOST_KEPT));
                });
            }
        });
        Self(receiver)
    }

    pub fn so_far(&self) -> String {
        String::from_utf8_lossy(&self.0.borrow().bytes).into_owned()
    }

    /// Returns once the script has begun, or never will.
    pub async fn begun(&mut self) {
        let _ = self.0.wait_for(|said| said.begun).await;
    }

    pub async fn whole(mut self) -> String {
        while self.0.changed().await.is_ok() {}
        self.so_far()
    }

    /// Never ready if sudo does not ask.
    async fn password_prompt(&mut self) {
        let asked = |said: &Transcript| String::from_utf8_lossy(&said.bytes).contains(SUDO_PROMPT);
        if self.0.wait_for(asked).await.is_err() {
            std::future::pending().await
        }
    }
}

/// The bootstrap command, started and waiting for its script.
pub struct Shell {
    stdin: Pipe,
    stdout: BufReader<Pipe>,
    pub stderr: Stderr,
    status: BoxFuture<'static, Result<u32, Error>>,
    privilege: Privilege,
}

impl Shell {
    pub fn new(near: Near, privilege: Privilege) -> Self {
        let Near { stdin, stdout, stderr, status } = near;
        Self { stdin, stdout: BufReader::new(stdout), stderr: Stderr::collect(stderr), status, privilege }
    }

    /// Sends the script and all its input without waiting for the shell.
    pub async fn run(mut self, script: &str, input: &[u8], most_bytes: u64) -> Result<Output, Error> {
        self.pass_sudo().await?;
        let mut stdout = Vec::new();
        let send = async {
            // A script need not read all its input, and its exit status says whether that was wrong.
            let _ = self.stdin.write_all(&frame(script)).await;
            let _ = self.stdin.write_all(input).await;
            let _ = self.stdin.shutdown().await;
        };
        let receive = async {
            skip_to(MARKER, &mut self.stdout).await
                && (&mut self.stdout).take(most_bytes.saturating_add(1)).read_to_end(&mut stdout).await.is_ok()
        };
        if !tokio::join!(send, receive).1 {
            return Err(self.failure().await);
        }
        if stdout.len() as u64 > most_bytes {
            return Err(Error::overflow(most_bytes));
        }
        Ok(Output { status: self.status.await?, stdout, stderr: self.stderr.whole().await })
    }

    pub async fn spawn(mut self, script: &str) -> Result<Process, Error> {
        self.pass_sudo().await?;
        let _ = self.stdin.write_all(&frame(script)).await;
        if !skip_to(MARKER, &mut self.stdout).await {
            return Err(self.failure().await);
        }
        let Self { stdin, stdout, stderr, status, .. } = self;
        let exit = async move { Ok(Exit { status: status.await?, stderr: stderr.whole().await }) };
        Ok(Process { stdin: Box::new(stdin), stdout: Box::new(stdout), exit: exit.boxed() })
    }

    /// Gives sudo the password if it asks, and only once. The script waits, or sudo would take it for more passwords.
    async fn pass_sudo(&mut self) -> Result<(), Error> {
        let Privilege::Sudo(Some(password)) = &self.privilege else { return Ok(()) };
        let mut was_asked = false;
        let answer = async {
            self.stderr.password_prompt().await;
            was_asked = true;
            let _ = self.stdin.write_all(format!("{}\n", password.expose()).as_bytes()).await;
            std::future::pending().await
        };
        let is_root =
            tokio::select! { is_root = skip_to(IS_ROOT, &mut self.stdout) => is_root, never = answer => never };
        if !is_root {
            return Err(self.failure().await);
        }
        if !was_asked {
            let _ = self.stdin.write_all(b"\n").await;
        }
        Ok(())
    }

    /// Why the command ended before it reached the script.
    async fn failure(&mut self) -> Error {
        let status = match (&mut self.status).await {
            Ok(status) => status,
            Err(error) => return error,
        };
        let said = self.stderr.clone().whole().await;
        if said.matches(SUDO_PROMPT).count() > 1 || said.contains("incorrect password attempt") {
            return Error::new(ErrorKind::Sudo, "sudo rejected the password")
                .hint("check ansible_become_password, or what you gave to --ask-become-pass");
        }
        let said = said.replace(BYPASS, "").replace(BOOTSTRAP, "...").replace(SUDO_PROMPT, "");
        let sudo = |message: &str, hint: &str| Error::new(ErrorKind::Sudo, message).detail(&said).hint(hint);
        let uses_sudo = matches!(self.privilege, Privilege::Sudo(_));
        if uses_sudo && status == 124 {
            sudo("root cannot open the login's pipes in /proc, which keeps secrets out of sudo's log", "log in as root")
        } else if !uses_sudo || !(said.contains("sudo") || said.contains("not allowed")) {
            Error::new(ErrorKind::Login, format!("the login works, but runs no commands (exit status {status})"))
                .detail(&said)
                .hint("check the user's shell, password expiry and any forced command, or set another ansible_user")
        } else if status == 127 {
            sudo("sudo is not installed", "install it, or log in as root")
        } else if said.contains("must have a tty") {
            sudo("sudo insists on a terminal", "turn `requiretty` off for this user in sudoers")
        } else if said.contains("password is required") || said.contains("authentication is required") {
            sudo(
                "sudo wants a password, or this user may not use it",
                "pass --ask-become-pass or set ansible_become_password; the user must be allowed to run /bin/sh as root",
            )
        } else {
            sudo("this user may not use sudo", "allow the user to run /bin/sh as root in sudoers, or log in as root")
        }
    }
}

/// The closing comment keeps the shell from trimming the script's last line breaks.
fn frame(script: &str) -> Vec<u8> {
    let script = format!("{script}\n#");
    format!("{}\n{script}", script.len()).into_bytes()
}

/// Reads up to the end of the marker. False if the output ends first.
async fn skip_to(marker: &[u8], stdout: &mut BufReader<Pipe>) -> bool {
    let mut line = Vec::new();
    while let Ok(1..) = stdout.take(4096).read_until(b'\n', &mut line).await {
        if line.ends_with(marker) {
            return true;
        }
        line.drain(..line.len().saturating_sub(marker.len()));
    }
    false
}

#[cfg(test)]
mod tests {
    use super::super::pipes::start_local;
    use super::*;

    fn shell(profile: &str) -> Shell {
        let command = format!("{profile}\n{}", Privilege::AsLoggedIn.command());
        let near = start_local(tokio::process::Command::new("sh").args(["-c", &command])).unwrap();
        Shell::new(near, Privilege::AsLoggedIn)
    }

    #[test]
    fn the_bootstrap_has_nothing_that_csh_or_fish_would_interpret() {
        assert!(![BOOTSTRAP, BYPASS, ONE_LINE].concat().contains(['\'', '!', '\\', '\n']));
    }

    #[tokio::test]
    async fn a_long_script_gets_its_exact_input_and_the_profiles_noise_is_dropped() {
        let input: Vec<u8> = (0..=255).cycle().take(10 << 20).collect();
        let script = format!("# {}\ncat; echo \"$# $PWD $LC_ALL $(umask) é\" >&2; exit 7", "é".repeat(200_000));
        let profile = "set -x; umask 077; printf '%9000s' welcome; printf warning >&2";
        let output = shell(profile).run(&script, &input, u64::MAX).await.unwrap();
        assert_eq!((output.status, output.stderr.as_str()), (7, "0 / C 0022 é\n"));
        assert!(output.stdout == input);
    }

    #[tokio::test]
    async fn a_script_that_was_cut_short_does_not_run() {
        let mut shell = shell("");
        let frame = frame("echo first; echo second");
        shell.stdin.write_all(&frame[..frame.len() - 8]).await.unwrap();
        shell.stdin.shutdown().await.unwrap();
        let mut stdout = Vec::new();
        shell.stdout.read_to_end(&mut stdout).await.unwrap();
        assert_eq!((shell.status.await.unwrap(), stdout.as_slice()), (125, MARKER));
    }

    #[tokio::test]
    async fn a_login_that_never_reaches_the_script_is_not_success() {
        let error = shell("echo 'log in as ubuntu' >&2; exit 0").run("true", b"", u64::MAX).await.unwrap_err();
        assert_eq!(error.kind, ErrorKind::Login);
        assert_eq!(error.diagnostic.details, ["log in as ubuntu"]);
    }
}
