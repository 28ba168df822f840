//! etcd's programs in an archive, and which processor they are for.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use super::Binary;
use super::checksums::digest;
use crate::version::{Arch, Version};

const PROGRAMS: [(&str, Version); 3] =
    [("etcd", Version::v3(0, 0)), ("etcdctl", Version::v3(0, 0)), ("etcdutl", Version::v3(5, 0))];
const MOST_UNPACKED: u64 = 4 << 30;
/// An ELF header, up to the end of `e_machine`.
const HEADER: u64 = 20;

/// Every entry that is named like one of the programs and lies in a top folder.
#[derive(Serialize, Deserialize)]
pub struct Contents {
    programs: Vec<Program>,
}

#[derive(Serialize, Deserialize)]
struct Program {
    binary: Binary,
    /// `None` unless it is a regular file in ELF format.
    machine: Option<u16>,
}

pub fn read(archive: &Path) -> io::Result<Contents> {
    let unpacked = MultiGzDecoder::new(BufReader::new(File::open(archive)?)).take(MOST_UNPACKED);
    let mut tar = tar::Archive::new(unpacked);
    let mut programs = Vec::new();
    for entry in tar.entries()? {
        let mut file = entry?;
        let Ok(entry) = String::from_utf8(file.path_bytes().into_owned()) else { continue };
        let name = match entry.trim_start_matches("./").split_once('/') {
            Some((top, name)) if !matches!(top, "" | "..") && PROGRAMS.iter().any(|(known, _)| *known == name) => {
                name.to_owned()
            }
            _ => continue,
        };
        let mut header = Vec::new();
        file.by_ref().take(HEADER).read_to_end(&mut header)?;
        let (sha256, size) = digest(header.as_slice().chain(&mut file))?;
        if size != file.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let machine = machine(&header).filter(|_| file.header().entry_type().is_file());
        programs.push(Program { binary: Binary { name, entry, size, sha256 }, machine });
    }
    // The gzip checksum comes last, and a host's tar would trip over a bad one.
    io::copy(&mut tar.into_inner(), &mut io::sink())?;
    Ok(Contents { programs })
}

/// The same programs give the same bytes, so the cache keeps one copy.
pub fn write(file: &File, programs: &[(&str, Vec<u8>)]) -> io::Result<()> {
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
    for (name, bytes) in programs {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        tar.append_data(&mut header, format!("etcd/{name}"), bytes.as_slice())?;
    }
    tar.into_inner()?.finish().map(drop)
}

fn machine(header: &[u8]) -> Option<u16> {
    match header {
        [0x7f, b'E', b'L', b'F', _, 1, .., first, second] => Some(u16::from_le_bytes([*first, *second])),
        [0x7f, b'E', b'L', b'F', _, 2, .., first, second] => Some(u16::from_be_bytes([*first, *second])),
        _ => None,
    }
}

fn arch(machine: u16) -> Option<Arch> {
    match machine {
        62 => Some(Arch::Amd64),
        183 => Some(Arch::Arm64),
        21 => Some(Arch::Ppc64le),
        22 => Some(Arch::S390x),
        _ => None,
    }
}

impl Contents {
    /// The programs to install, or why the archive will not do. It may lack those that are `spared`.
    pub fn binaries(&self, version: Version, wanted: Arch, spared: &[&str]) -> Result<Vec<Binary>, String> {
        let mut binaries = Vec::new();
        for (name, since) in PROGRAMS {
            let program = match self.programs.iter().filter(|program| program.binary.name == name).collect::<Vec<_>>()[..]
            {
                [program] => program,
                [] if version < since || spared.contains(&name) => continue,
                [] => return Err(format!("it has no {name} in a top directory")),
                _ => return Err(format!("it has more than one {name}")),
            };
            match program.machine.map(arch) {
                Some(Some(arch)) if arch == wanted => binaries.push(program.binary.clone()),
                Some(Some(arch)) => return Err(format!("its {name} is built for {arch}")),
                Some(None) => return Err(format!("its {name} is built for another processor")),
                None => return Err(format!("its {name} is not a Linux program")),
            }
        }
        Ok(binaries)
    }
}
