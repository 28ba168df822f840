//! A file on the workstation that gets its name once it is whole, and is gone however the process ends before that.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::digest;

pub(super) struct Partial {
    pub file: File,
    target: PathBuf,
    /// Set only where the file system has no files without a name.
    interim: Option<InterimName>,
}

pub(super) fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Partial {
    /// Only its owner can read it.
    pub fn begin(target: &Path) -> io::Result<Self> {
        match nameless::create(folder(target)) {
            Some(file) => Ok(Self { file, target: target.to_owned(), interim: None }),
            None => Self::named(target),
        }
    }

    fn named(target: &Path) -> io::Result<Self> {
        let interim = InterimName::beside(target)?;
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&interim.path)?;
        Ok(Self { file, target: target.to_owned(), interim: Some(interim) })
    }

    pub fn finish(self) -> io::Result<()> {
        self.file.sync_all()?;
        match &self.interim {
            Some(interim) => fs::rename(&interim.path, &self.target)?,
            None => match nameless::link(&self.file, &self.target) {
                // Only a rename replaces a file in one step.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    let interim = InterimName::beside(&self.target)?;
                    nameless::link(&self.file, &interim.path)?;
                    fs::rename(&interim.path, &self.target)?;
                }
                linked => linked?,
            },
        }
        File::open(folder(&self.target))?.sync_all()
    }
}

/// A hidden name that another process removes once this one has let go of it, even by being killed.
struct InterimName {
    path: PathBuf,
    /// Absent on a workstation without a shell.
    sweeper: Option<Child>,
}

impl InterimName {
    fn beside(target: &Path) -> io::Result<Self> {
        let random = digest::random::<6>().map_err(|problem| io::Error::other(problem.message))?;
        let path = folder(target).join(format!(".etcdform-{}.partial", hex::encode(random)));
        let mut sweep = Command::new("/bin/sh");
        sweep.args(["-c", include_str!("sweep.sh"), "sh"]).arg(&path).process_group(0);
        let sweeper = sweep.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok();
        Ok(Self { path, sweeper })
    }
}

impl Drop for InterimName {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Waiting closes its input.
        let _ = self.sweeper.as_mut().map(Child::wait);
    }
}

#[cfg(target_os = "linux")]
mod nameless {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    use super::{File, Path, PathBuf, io};

    fn in_proc(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub fn create(folder: &Path) -> Option<File> {
        let opened =
            rustix::fs::open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        opened.ok().map(File::from).filter(|file| in_proc(file).exists())
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, in_proc(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use super::{File, Path, io};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn only_a_finished_file_is_left_and_it_replaces_the_old_one() {
        for begin in [Partial::begin, Partial::named] {
            let folder = tempfile::tempdir().unwrap();
            let (target, files) = (folder.path().join("a.db"), || fs::read_dir(&folder).unwrap().count());
            for text in ["first", "second"] {
                let mut partial = begin(&target).unwrap();
                partial.file.write_all(text.as_bytes()).unwrap();
                partial.finish().unwrap();
                begin(&target).unwrap().file.write_all(b"given up").unwrap();
                assert_eq!((fs::read_to_string(&target).unwrap(), files()), (text.to_owned(), 1));
                assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            }
        }
    }

    #[test]
    fn a_name_goes_when_the_sweeper_loses_its_input_as_at_a_kill() {
        let folder = tempfile::tempdir().unwrap();
        let mut partial = Partial::named(&folder.path().join("a.db")).unwrap();
        let interim = partial.interim.as_mut().unwrap();
        assert!(interim.path.exists());
        interim.sweeper.as_mut().unwrap().wait().unwrap();
        assert!(!interim.path.exists());
    }
}
