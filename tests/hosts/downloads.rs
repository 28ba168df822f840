//! Fetching, verifying and caching releases, from folders and from a web server on loopback.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcdform::digest::sha256;
use etcdform::release::Store;
use etcdform::secret::Secret;
use etcdform::spec::{Proxy, ReleaseSource, Retries};
use etcdform::version::{Arch, Version};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::lab::Outcome;

const VERSION: Version = Version::v3(6, 99);
const ALL: [&str; 3] = ["top/etcd", "top/etcdctl", "top/etcdutl"];
const AMD64: u8 = 62;
const ARM64: u8 = 183;

fn program(machine: u8) -> Vec<u8> {
    [&b"\x7fELF\x02\x01"[..], &[0; 12], &[machine, 0], b"rest"].concat()
}

fn archive(entries: &[&str], content: &[u8]) -> Vec<u8> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for entry in entries {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, entry, content).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

fn source(url: &str, sha256: Option<String>) -> ReleaseSource {
    ReleaseSource { version: VERSION, arch: Arch::Amd64, url: url.parse().unwrap(), sha256 }
}

fn on_disk(folder: &Path, bytes: &[u8]) -> ReleaseSource {
    let path = folder.join(sha256(bytes));
    fs::write(&path, bytes).unwrap();
    source(&format!("file://{}", path.display()), Some(sha256(bytes)))
}

fn store_with(cache: &Path, proxy: &Proxy) -> Store {
    Store::new(proxy, Retries { count: 2, delay: Duration::ZERO }).in_folder(cache.into())
}

/// Passes by any proxy that this machine has set.
fn store(cache: &Path) -> Store {
    store_with(cache, &Proxy { bypass: Some("127.0.0.1".into()), ..Proxy::default() })
}

async fn failure(store: &Store, source: &ReleaseSource) -> String {
    store.get(source).await.unwrap_err().to_string()
}

/// Gives each path its replies in turn, the last one for ever.
struct Server {
    address: String,
    replies: Arc<Mutex<HashMap<String, VecDeque<Vec<u8>>>>>,
    requests: Arc<Mutex<Vec<String>>>,
}

fn reply(status: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

impl Server {
    fn start() -> Self {
        Self::speaking(|stream| stream)
    }

    /// Writes its self-signed certificate to `trust`.
    fn with_tls(trust: &Path) -> Self {
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fs::write(trust, own.cert.pem()).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], own.signing_key.serialize_der().try_into().unwrap());
        let config = Arc::new(config.unwrap());
        Self::speaking(move |stream| {
            rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream)
        })
    }

    fn speaking<S: Read + Write>(wrap: impl Fn(TcpStream) -> S + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (replies, requests) = Default::default();
        let server = Self { address: listener.local_addr().unwrap().to_string(), replies, requests };
        let (replies, requests) = (server.replies.clone(), server.requests.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map_while(Result::ok).map(wrap) {
                let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let next = |queue: &mut VecDeque<Vec<u8>>| {
                    if queue.len() > 1 { queue.pop_front() } else { queue.front().cloned() }
                };
                let answer = replies.lock().unwrap().get_mut(head.split(' ').nth(1).unwrap_or_default()).and_then(next);
                requests.lock().unwrap().push(head);
                stream.write_all(&answer.unwrap_or_else(|| reply("404 Not Found", b""))).ok();
            }
        });
        server
    }

    fn on(&self, path: &str, replies: impl Into<VecDeque<Vec<u8>>>) {
        self.replies.lock().unwrap().insert(path.into(), replies.into());
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

#[tokio::test]
async fn a_mirror_is_asked_once_and_a_damaged_cache_heals() {
    let (cache, server, bytes) = (tempfile::tempdir().unwrap(), Server::start(), archive(&ALL, &program(AMD64)));
    server.on("/v/SHA256SUMS", [reply("200 OK", format!("{}  a.tgz\r\n", sha256(&bytes)).as_bytes())]);
    server.on("/v/a.tgz", [reply("302 Found\r\nLocation: /moved", b"")]);
    server.on("/moved", [reply("200 OK", &bytes)]);
    let source = source(&format!("http://me:hunter2@{}/v/a.tgz", server.address), None);

    let first = store(cache.path());
    let (got, _) = tokio::try_join!(first.get(&source), first.get(&source)).unwrap();
    assert_eq!((fs::read(&got.path).unwrap(), got.size), (bytes.clone(), bytes.len() as u64));
    assert_eq!(got.binaries.iter().map(|binary| binary.entry.as_str()).collect::<Vec<_>>(), ALL);
    assert_eq!((&got.binaries[0].sha256, got.binaries[0].size), (&sha256(program(AMD64)), 24));
    store(cache.path()).get(&source).await.unwrap();
    let requests = server.take_requests();
    assert!(requests.len() == 3 && requests.iter().all(|head| head.contains("Basic bWU6aHVudGVyMg==")), "{requests:?}");

    for file in fs::read_dir(got.path.parent().unwrap()).unwrap() {
        fs::write(file.unwrap().path(), "torn").unwrap();
    }
    assert_eq!(fs::read(store(cache.path()).get(&source).await.unwrap().path).unwrap(), bytes);
}

#[tokio::test]
async fn only_passing_failures_are_retried_and_no_password_is_shown() {
    let (cache, server, bytes) = (tempfile::tempdir().unwrap(), Server::start(), archive(&ALL, &program(AMD64)));
    let store = store(cache.path());
    let at = |path: &str| source(&format!("http://me:hunter2@{}{path}", server.address), Some(sha256(&bytes)));
    server.on("/busy", [reply("503 Service Unavailable", b"")]);
    server.on("/other", [reply("200 OK", b"<html>")]);
    for (source, says, requests) in [
        (at("/missing?token=hunter2"), "404", 1),
        (at("/busy"), "503", 3),
        (at("/other"), "wrong checksum", 1),
        (ReleaseSource { sha256: None, ..at("/other") }, "cannot verify", 1),
    ] {
        let said = failure(&store, &source).await;
        assert!(said.contains(says) && !said.contains("hunter2"), "{said}");
        assert_eq!(server.take_requests().len(), requests, "{said}");
    }
    assert_eq!(fs::read_dir(cache.path().join("releases")).unwrap().count(), 0);

    let whole = reply("200 OK", &bytes);
    server.on("/flaky", [reply("502 Bad Gateway", b""), whole[..whole.len() - 9].to_vec(), whole]);
    assert_eq!(fs::read(store.get(&at("/flaky")).await.unwrap().path).unwrap(), bytes);
}

#[tokio::test]
async fn downloads_go_through_the_proxy_unless_the_host_is_exempt() {
    let (cache, bytes) = (tempfile::tempdir().unwrap(), archive(&ALL, &program(AMD64)));
    let (proxy, mirror) = (Server::start(), Server::start());
    let through = |bypass: &str| {
        let url = Some(Secret::new(format!("http://me:hunter2@{}", proxy.address)));
        store_with(
            cache.path(),
            &Proxy { http: url.clone(), https: url, bypass: Some(bypass.into()), ..Proxy::default() },
        )
    };
    let at = |scheme| source(&format!("{scheme}://{}/a.tgz", mirror.address), Some(sha256(&bytes)));
    proxy.on(at("http").url.as_str(), [reply("200 OK", &bytes)]);

    assert!(failure(&through("*.example, 127.0.0.0/8"), &at("http")).await.contains("404"));
    assert_eq!((proxy.take_requests().len(), mirror.take_requests().len()), (0, 1));
    assert!(!failure(&through(""), &at("https")).await.contains("hunter2"));
    assert!(proxy.take_requests()[0].starts_with(&format!("CONNECT {}", mirror.address)));
    through("").get(&at("http")).await.unwrap();
    assert!(proxy.take_requests()[0].contains("Basic bWU6aHVudGVyMg==") && mirror.take_requests().is_empty());
}

#[tokio::test]
async fn an_archive_that_would_not_run_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (store, good) = (store(folder.path()), archive(&ALL, &program(AMD64)));
    for (bytes, says) in [
        (archive(&ALL, &program(ARM64)), "built for arm64"),
        (archive(&ALL, b"#!/bin/sh\n"), "not a Linux program"),
        (archive(&ALL[..2], &program(AMD64)), "no etcdutl"),
        (archive(&["etcd", "a/b/etcd"], &program(AMD64)), "no etcd in a top directory"),
        (archive(&["a/etcd", "b/etcd"], &program(AMD64)), "more than one etcd"),
        (good[..good.len() - 4].to_vec(), "cannot be unpacked"),
        (Vec::new(), "is not etcd 3.6.99 for amd64"),
    ] {
        let said = failure(&store, &on_disk(folder.path(), &bytes)).await;
        assert!(said.contains(says), "{said}");
    }
    let old = on_disk(folder.path(), &archive(&ALL[..2], &program(AMD64)));
    assert_eq!(store.get(&ReleaseSource { version: Version::v3(4, 23), ..old }).await.unwrap().binaries.len(), 2);

    let own_build = ReleaseSource { version: Version::v3(6, 14), ..on_disk(folder.path(), &good) };
    fs::write(folder.path().join("SHA256SUMS"), format!("{0}  {0}\n", sha256(&good))).unwrap();
    assert!(failure(&store, &ReleaseSource { sha256: None, ..own_build.clone() }).await.contains("upstream's release"));
    store.get(&own_build).await.unwrap();
    assert!(failure(&store, &ReleaseSource { arch: Arch::Arm64, ..own_build }).await.contains("built for amd64"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_folder_fetched_over_https_grows_and_serves_as_a_mirror() {
    let home = tempfile::tempdir().unwrap();
    let server = Server::with_tls(&home.path().join("ca.pem"));
    let mut sums = String::new();
    for (arch, machine) in [("amd64", AMD64), ("arm64", ARM64)] {
        let bytes = archive(&ALL, &program(machine));
        server.on(&format!("/{arch}.tgz"), [reply("200 OK", &bytes)]);
        sums += &format!("{}  {arch}.tgz\n", sha256(&bytes));
    }
    server.on("/SHA256SUMS", [reply("200 OK", sums.as_bytes())]);
    let fetch = |url: &str, arch: &str, out: &str, trust: Option<&str>| {
        let inventory = format!("etcd:\n  hosts:\n    cp1.example:\n  vars:\n    etcd_download_url: {url:?}\n");
        fs::write(home.path().join("inventory.yml"), inventory).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_etcdform"));
        command.args(["fetch", "-i", "inventory.yml", "--json", "--version", "3.6.99", "--arch", arch, "--out", out]);
        command.env_clear().env("ETCDFORM_CACHE_DIR", format!("cache of {out}"));
        // Should the mirror be ignored, the request still stays on this machine.
        command.env("https_proxy", format!("http://{}", server.address)).env("no_proxy", "127.0.0.1");
        Outcome::of(command.envs(trust.map(|file| ("SSL_CERT_FILE", file))).current_dir(&home))
    };

    let mirror = format!("https://{}/{{{{ image_arch }}}}.tgz", server.address);
    fetch(&mirror, "amd64", "usb stick", None).exits(1).says("trust store");
    fetch(&mirror, "amd64", "usb stick", Some("ca.pem")).succeeds();
    let report = fetch(&mirror, "arm64", "usb stick", Some("ca.pem")).succeeds().json();

    fetch(report["etcd_download_url"].as_str().unwrap(), "amd64,arm64", "copy", None).succeeds();
    let checked =
        Outcome::of(Command::new("sha256sum").args(["-c", "SHA256SUMS"]).current_dir(home.path().join("copy")));
    checked.succeeds().says("etcd-v3.6.99-linux-amd64.tar.gz: OK").says("etcd-v3.6.99-linux-arm64.tar.gz: OK");
}
