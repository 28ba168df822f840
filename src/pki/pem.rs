//! PEM as etcd reads it. Go's reader passes over what the PEM crates accept, such as an indented block or one behind a
//! byte order mark, so a file that etcdform can read may still keep etcd from starting.

use base64::Engine;
use x509_parser::parse_x509_certificate;

use super::Certificate;

pub struct Pem(Vec<Block>);

struct Block {
    label: String,
    der: Vec<u8>,
}

impl Pem {
    pub fn as_etcd_reads(text: &str) -> Self {
        let (mut blocks, mut open) = (Vec::new(), None);
        for line in text.lines().map(str::trim_end) {
            let label = |start: &str| line.strip_prefix(start)?.strip_suffix("-----");
            if let Some(begun) = label("-----BEGIN ") {
                open = Some((begun, String::new()));
            } else if let Some(ended) = label("-----END ") {
                let body = open.take().filter(|(begun, _)| *begun == ended).map(|(_, body)| body);
                let der = body.and_then(|body| base64::engine::general_purpose::STANDARD.decode(body).ok());
                blocks.extend(der.map(|der| Block { label: ended.to_owned(), der }));
            } else if let Some((_, body)) = &mut open {
                body.extend(line.split_ascii_whitespace());
            }
        }
        Self(blocks)
    }

    pub fn certificates(&self) -> Vec<Certificate> {
        self.0.iter().filter_map(|block| Certificate::from_der(&block.der)).collect()
    }

    pub fn has_certificate(&self) -> bool {
        self.0.iter().any(Block::is_certificate)
    }

    pub fn has_key(&self) -> bool {
        self.0.iter().any(|block| block.label.ends_with("PRIVATE KEY"))
    }

    /// etcd refuses a CA file that holds anything else, a key too.
    pub fn has_only_certificates(&self) -> bool {
        self.0.iter().all(Block::is_certificate)
    }
}

impl Block {
    fn is_certificate(&self) -> bool {
        parse_x509_certificate(&self.der).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_go_takes_for_a_block_is_one() {
        let pair = rcgen::generate_simple_self_signed(["cp1".to_owned()]).unwrap();
        let (ca, key) = (pair.cert.pem(), pair.signing_key.serialize_pem());
        let block = |label: &str| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
        for (text, expected) in [
            (ca.replace('\n', " \r\n"), (1, false, true)),
            (format!("\u{feff}# ours\n{ca}subject=x\n{}", ca.trim_end()), (2, false, true)),
            (format!("\u{feff}{ca}"), (0, false, true)),
            (format!(" {}", ca.replace('\n', "\n ")), (0, false, true)),
            (format!("{}\n{ca}", &ca[..100]), (1, false, true)),
            (format!("{ca}{key}"), (1, true, false)),
            (format!("{ca}{}", block("CERTIFICATE")), (1, false, false)),
            (format!("{}{}", block("EC PARAMETERS"), &key[..60]), (0, false, false)),
        ] {
            let pem = Pem::as_etcd_reads(&text);
            assert_eq!((pem.certificates().len(), pem.has_key(), pem.has_only_certificates()), expected, "{text}");
        }
    }
}
