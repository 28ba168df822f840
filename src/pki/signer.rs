//! `etcd_cert_signer`: a command that signs for a CA whose key etcdform never sees.

use std::io::{self, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

use super::{Authority, Certificate, Credential, Demands, Key, Name, Request, member_name};
use crate::diagnostic::Diagnostic;
use crate::spec::SignerCommand;
use crate::units::{self, Timestamp, count};

const DEADLINE: Duration = Duration::from_secs(120);
const MOST_BYTES: u64 = 1 << 20;

/// Some signers keep a serial number in a file, and some ask a person.
static TURN: Mutex<()> = Mutex::new(());

/// `pem` is the signing request.
pub(super) fn ask(
    signer: &SignerCommand,
    authority: &Authority,
    (request, pem): (&Request, &str),
    key: Key,
) -> Result<Credential, Diagnostic> {
    let name = &request.name;
    let printed = run(signer, request, pem).map_err(|error| {
        let said = error.to_string();
        // It could print a vault's value in any encoding.
        let lines = said.lines().take(if signer.is_secret { 1 } else { 20 });
        Diagnostic::new(format!("etcd_cert_signer did not sign the certificate {name}"))
            .details(lines)
            .hint("mend the signer, and run the command again")
    })?;
    let returned = Certificate::parse_all(&printed);
    accept(authority, request, key, &returned, (signer.renew_before_days, units::now())).map_err(|fault| {
        Diagnostic::new(format!("what etcd_cert_signer returned for {name} is not used")).detail(fault).hint(
            "it must print a certificate in PEM, from the CA in etcd_ca_dir, with the request's subject, names and usages",
        )
    })
}

fn run(signer: &SignerCommand, request: &Request, pem: &str) -> io::Result<String> {
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut input, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    input.write_all(pem.as_bytes())?;
    input.rewind()?;
    let names: Vec<String> = request.names.iter().map(Name::to_string).collect();
    // The text may hold secrets, so it is on no command line.
    let mut child = Command::new("sh")
        .args(["-c", r#"eval "unset ETCDFORM_SIGNER; $ETCDFORM_SIGNER""#])
        .env("ETCDFORM_SIGNER", signer.text.expose())
        .env("ETCDFORM_CERT_NAME", &request.name)
        .env("ETCDFORM_CERT_USAGE", if request.serves { "member" } else { "client" })
        .env("ETCDFORM_CERT_HOSTS", names.join(","))
        .env("ETCDFORM_CERT_DAYS", request.lifetime_days.to_string())
        .stdin(input)
        .stdout(Stdio::piped())
        .stderr(errors.try_clone()?)
        .spawn()?;
    let (id, (sender, receiver)) = (rustix::process::Pid::from_child(&child), mpsc::channel());
    std::thread::spawn(move || {
        let mut printed = Vec::new();
        let read = child.stdout.take().map(|output| output.take(MOST_BYTES).read_to_end(&mut printed)).transpose();
        sender.send(read.and_then(|_| child.wait()).map(|status| (status, printed)))
    });
    let Ok(ended) = receiver.recv_timeout(DEADLINE) else {
        _ = rustix::process::kill_process(id, rustix::process::Signal::KILL);
        return Err(io::Error::other(format!("it did not finish in {} s", DEADLINE.as_secs())));
    };
    let (status, printed) = ended?;
    if status.success() {
        return Ok(String::from_utf8_lossy(&printed).into_owned());
    }
    let mut said = Vec::new();
    errors.rewind()?;
    errors.take(MOST_BYTES).read_to_end(&mut said)?;
    Err(io::Error::other(format!("it ended with {status}\n{}", String::from_utf8_lossy(&said))))
}

/// A signer may rewrite any part of a request.
fn accept(
    authority: &Authority,
    request: &Request,
    key: Key,
    returned: &[Certificate],
    (renew_before_days, now): (u32, Timestamp),
) -> Result<Credential, String> {
    let leaf =
        returned.iter().find(|leaf| leaf.matches(&key)).ok_or("it holds no certificate for the request's key")?;
    let mut chain: Vec<Certificate> = authority.chain.iter().filter(|link| !link.has_expired(now)).cloned().collect();
    let is_above = |link: &&Certificate| {
        !link.is_signed_by(link) && authority.certificate.leads_to(returned, std::slice::from_ref(link))
    };
    let further: Vec<Certificate> =
        returned.iter().filter(is_above).filter(|link| !chain.contains(link)).cloned().collect();
    chain.extend(further);

    let demands = Demands {
        cas: Some(std::slice::from_ref(&authority.certificate)),
        valid_at: Some(now),
        days_left: 0,
        names: request.names.iter().cloned().collect(),
        serves: request.serves,
        authenticates: true,
    };
    if let Some(fault) = demands.faults(leaf, &[]).first() {
        return Err(format!("the certificate {fault}"));
    }
    let names: Vec<Name> = leaf.names.iter().cloned().collect();
    if let Some((ca, fault)) = authority.constraints(returned, now).fault(&names, request.serves, now) {
        return Err(format!("{} {fault}", ca.label()));
    }
    if leaf.common_name != request.common_name() {
        return Err(format!("its common name, which etcd takes for a user, is {:?}", leaf.common_name));
    }
    if leaf.signs {
        return Err("the certificate could sign others".into());
    }
    if !request.serves && leaf.covers(&member_name()) {
        return Err(format!("a client's certificate that names {} passes for a member's", member_name()));
    }
    let days = usize::try_from(leaf.days_left(now)).unwrap_or_default();
    let could_last = request.lifetime_days > renew_before_days && leaf.not_after < authority.certificate.not_after;
    if could_last && days < renew_before_days as usize {
        return Err(format!(
            "it lasts {}, so it would be due at once; lower etcd_cert_renew_before",
            count(days, "day")
        ));
    }
    Ok(Credential { leaf: leaf.clone(), chain, key })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::Signer;
    use crate::secret::Secret;
    use crate::spec::KeyKind::EcdsaP256;

    const NOW: Timestamp = 1_800_000_000;

    #[test]
    fn only_what_was_asked_for_is_accepted() {
        let [ca, other] = [(); 2].map(|()| Authority::generate(EcdsaP256, 1000, NOW).unwrap());
        let key = Key::generate(EcdsaP256).unwrap();
        let client = Request::for_client("billing", 90);
        let member = Request { serves: true, names: [Name::of("cp1")].into(), ..client.clone() };
        let verdict = |asked: &Request, by: &Authority, given: Request, at| {
            let returned = [ca.certificate.clone(), by.issue(&given, key.clone(), at).unwrap().leaf];
            accept(&ca, asked, key.clone(), &returned, (30, NOW)).err().unwrap_or_default()
        };
        assert_eq!(verdict(&member, &ca, member.clone(), NOW), "");
        for (fault, said) in [
            (verdict(&client, &other, client.clone(), NOW), "from another CA"),
            (verdict(&client, &ca, client.clone(), NOW + 5 * units::DAY), "not valid yet"),
            (verdict(&client, &ca, Request::for_client("root", 90), NOW), "is \"root\""),
            (verdict(&Request { is_unnamed: true, ..client.clone() }, &ca, client.clone(), NOW), "is \"billing\""),
            (verdict(&client, &ca, Request::for_client("billing", 7), NOW), "lasts 7 days"),
            (verdict(&client, &ca, Request { names: [member_name()].into(), ..client.clone() }, NOW), "passes for"),
            (verdict(&member, &ca, Request { serves: true, ..client.clone() }, NOW), "lacks cp1"),
            (verdict(&member, &ca, Request { serves: false, ..member.clone() }, NOW), "for a server"),
        ] {
            assert!(fault.contains(said), "{said}: {fault}");
        }
        let fault = accept(&ca, &client, key, std::slice::from_ref(&ca.certificate), (30, NOW)).unwrap_err();
        assert!(fault.contains("no certificate for the request's key"));
    }

    #[test]
    fn a_failure_is_quoted_unless_the_command_holds_a_secret() {
        let said = |is_secret| {
            let text = Secret::new(r#"grep -q 'CERTIFICATE REQUEST' && echo "no $ETCDFORM_CERT_USAGE" >&2; exit 7"#);
            let signer = Signer::Command(SignerCommand { text, is_secret, renew_before_days: 30 });
            let ca = Authority { signer, ..Authority::generate(EcdsaP256, 100, NOW).unwrap() };
            ca.issue_client("a", EcdsaP256, 90, NOW).unwrap_err().details
        };
        assert_eq!(said(false), ["it ended with exit status: 7", "no client"]);
        assert_eq!(said(true), ["it ended with exit status: 7"]);
    }
}
