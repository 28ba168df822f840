//! The filesystems under a host's folders.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

#[derive(Clone, Debug, Default)]
pub struct Mounts {
    /// By each folder that was asked about.
    pub under: BTreeMap<String, Filesystem>,
    mounted: BTreeSet<String>,
    /// The mount points that fstab has mounted at boot.
    listed: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filesystem {
    /// The folder's path without symbolic links.
    real_path: String,
    pub mount_point: String,
    pub is_read_only: bool,
}

/// The kernel and fstab write a space in a path as `\040`.
pub(super) fn unescape(path: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(path.to_owned(), |path, (escape, text)| path.replace(escape, text))
}

impl Mounts {
    /// `folders` gives each folder with its real path.
    pub(super) fn read<'a>(folders: impl Iterator<Item = (&'a str, &'a str)>, mountinfo: &str, fstab: &str) -> Self {
        let has = |options: &str, wanted: &str| options.split(',').any(|option| option == wanted);
        let mount = |line: &str| {
            let fields: Vec<&str> = line.split(' ').collect();
            // The first options are the mount's own. The last are the filesystem's, which errors make read-only.
            Some((unescape(fields.get(4)?), has(fields.get(5)?, "ro") || has(fields.last()?, "ro")))
        };
        // A later mount hides an earlier one at the same place.
        let mounts: BTreeMap<String, bool> = mountinfo.lines().filter_map(mount).collect();
        let filesystem = |(folder, real_path): (&str, &str)| {
            let mut above = Path::new(real_path).ancestors().filter_map(Path::to_str);
            let (mount_point, &is_read_only) = above.find_map(|path| mounts.get_key_value(path))?;
            let filesystem = Filesystem { real_path: real_path.into(), mount_point: mount_point.clone(), is_read_only };
            Some((folder.to_owned(), filesystem))
        };
        let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [source, point, _, options, ..] if !source.starts_with('#') && !has(options, "noauto") => {
                Some(unescape(point.trim_end_matches('/'))).filter(|point| point.starts_with('/'))
            }
            _ => None,
        };
        let (under, listed) = (folders.filter_map(filesystem).collect(), fstab.lines().filter_map(entry).collect());
        Self { under, listed, mounted: mounts.into_keys().collect() }
    }

    pub fn is_read_only(&self, folder: &str) -> bool {
        self.under.get(folder).is_some_and(|filesystem| filesystem.is_read_only)
    }

    /// Where a filesystem should be mounted for this folder and is not. `remembered` is where one was.
    pub fn missing<'a>(&'a self, folder: &str, remembered: Option<&'a String>) -> Option<&'a String> {
        let real_path = Path::new(&self.under.get(folder)?.real_path);
        let mut expected =
            remembered.into_iter().chain(self.listed.iter().filter(|point| real_path.starts_with(point)));
        expected.find(|point| !self.mounted.contains(*point))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTINFO: &str = "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 8:1 /usr /usr ro shared:1 - ext4 /dev/a rw\n\
        3 1 8:2 / /mnt/a\\040b rw - xfs /dev/b ro,noquota\n";
    const FSTAB: &str = "#/dev/x /var xfs defaults\n/dev/c /srv/etcd/ xfs nofail 0 0\n/dev/d /var/lib xfs noauto\n";

    fn mounts(mountinfo: &str) -> Mounts {
        let folders = [("/bin", "/usr/bin"), ("/link", "/mnt/a b/e"), ("/d", "/srv/etcd"), ("/e", "/var/lib/usr")];
        Mounts::read(folders.into_iter(), mountinfo, FSTAB)
    }

    #[test]
    fn a_folder_is_on_the_nearest_mount_above_its_real_path() {
        let mounts = mounts(MOUNTINFO);
        assert_eq!(mounts.under["/link"].mount_point, "/mnt/a b");
        assert_eq!(["/bin", "/link", "/e"].map(|folder| mounts.is_read_only(folder)), [true, true, false]);
    }

    #[test]
    fn a_mount_is_missing_if_it_is_remembered_or_in_fstab() {
        let (mounts, gone, there) = (mounts(MOUNTINFO), "/var/lib/usr".to_owned(), "/mnt/a b".to_owned());
        assert_eq!(mounts.missing("/d", None).unwrap(), "/srv/etcd");
        assert_eq!((mounts.missing("/e", None), mounts.missing("/e", Some(&gone))), (None, Some(&gone)));
        assert_eq!(mounts.missing("/link", Some(&there)), None);
    }

    #[test]
    fn fuzzed_tables() {
        crate::fuzz::bytes(&[MOUNTINFO.as_bytes()], |table| !mounts(&String::from_utf8_lossy(table)).under.is_empty());
    }
}
