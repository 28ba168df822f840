//! What the CAs above a leaf let it say. The rules are those of Go, by which etcd judges a chain.

use std::fmt;
use std::net::IpAddr;

use x509_parser::extensions::{GeneralName, GeneralSubtree};

use super::{Authority, Certificate, Name};
use crate::units::{Timestamp, list, rfc3339};

/// The signer, and each CA by way of which someone may come to trust it.
pub struct Constraints<'a>(Vec<&'a Certificate>);

/// Why etcd would refuse every leaf of a CA, or those with certain names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CaFault {
    NotYetValid(Timestamp),
    MayNotSign,
    NotForServers,
    NotForClients,
    UnknownConstraint,
    Forbids(Vec<Name>),
}

impl Authority {
    /// A link counts only while it leads to one of `trusted`, since a cross-certificate outlasts the CA that it is from.
    pub fn constraints<'a>(&'a self, trusted: &'a [Certificate], now: Timestamp) -> Constraints<'a> {
        let links = self.chain.iter().filter(|link| link.leads_to(&self.chain, trusted));
        let mut others: Vec<&Certificate> = links.chain(trusted).filter(|ca| !ca.has_expired(now)).collect();
        let (mut above, mut next) = (vec![&self.certificate], 0);
        while let Some(link) = above.get(next).copied() {
            above.extend(others.extract_if(.., |issuer| link.is_signed_by(issuer)));
            next += 1;
        }
        Constraints(above)
    }
}

impl<'a> Constraints<'a> {
    pub fn permit(&self, name: &Name) -> bool {
        self.0.iter().all(|ca| ca.permits(name))
    }

    /// The first CA on whose account a leaf with these names would be refused.
    pub fn fault(&self, names: &[Name], serves: bool, now: Timestamp) -> Option<(&'a Certificate, CaFault)> {
        let fault = |ca: &Certificate| {
            let forbidden: Vec<Name> = names.iter().filter(|name| !ca.permits(name)).cloned().collect();
            [
                (ca.not_before > now, CaFault::NotYetValid(ca.not_before)),
                (!may_sign(ca), CaFault::MayNotSign),
                (serves && !ca.serves, CaFault::NotForServers),
                (!ca.authenticates, CaFault::NotForClients),
                (has_unknown_constraint(ca), CaFault::UnknownConstraint),
                (!forbidden.is_empty(), CaFault::Forbids(forbidden)),
            ]
            .into_iter()
            .find_map(|(holds, fault)| holds.then_some(fault))
        };
        self.0.iter().find_map(|ca| Some((*ca, fault(ca)?)))
    }
}

fn may_sign(ca: &Certificate) -> bool {
    ca.x509().is_some_and(|x509| x509.key_usage().ok().flatten().is_none_or(|usage| usage.value.key_cert_sign()))
}

/// Go refuses a CA if it must obey a constraint that it cannot check, such as one on the subject.
fn has_unknown_constraint(ca: &Certificate) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    let Some(x509) = ca.x509() else { return false };
    x509.name_constraints().ok().flatten().filter(|extension| extension.critical).is_some_and(|extension| {
        let lists = [&extension.value.permitted_subtrees, &extension.value.excluded_subtrees];
        let mut subtrees = lists.into_iter().flatten().flatten();
        subtrees.any(|subtree| !matches!(subtree.base, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_)))
    })
}

impl Certificate {
    /// Whether this CA's name constraints allow it. Those on one kind of name say nothing of the other kind.
    pub fn permits(&self, name: &Name) -> bool {
        let Some(x509) = self.x509() else { return true };
        let Ok(Some(extension)) = x509.name_constraints() else { return true };
        let verdicts = |subtrees: &Option<Vec<GeneralSubtree<'_>>>| -> Vec<bool> {
            subtrees.iter().flatten().filter_map(|subtree| is_within(name, &subtree.base)).collect()
        };
        let (permitted, excluded) =
            (verdicts(&extension.value.permitted_subtrees), verdicts(&extension.value.excluded_subtrees));
        (permitted.is_empty() || permitted.contains(&true)) && !excluded.contains(&true)
    }
}

/// `None` if they are of different kinds.
fn is_within(name: &Name, base: &GeneralName<'_>) -> Option<bool> {
    match (name, base) {
        (Name::Dns(name), GeneralName::DNSName(domain)) => {
            let rest = name.strip_suffix(&domain.to_ascii_lowercase());
            // A leading dot leaves the domain itself out.
            let is_open = domain.is_empty() || domain.starts_with('.');
            Some(rest.is_some_and(|rest| is_open || rest.is_empty() || rest.ends_with('.')))
        }
        (Name::Ip(address), GeneralName::IPAddress(range)) => {
            let octets = match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            };
            let (network, mask) = range.split_at(range.len() / 2);
            let mut bytes = octets.iter().zip(network).zip(mask);
            Some(octets.len() == network.len() && bytes.all(|((own, network), mask)| own & mask == network & mask))
        }
        _ => None,
    }
}

/// The rest of a sentence that begins with the CA.
impl fmt::Display for CaFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotYetValid(time) => write!(f, "is not valid before {}", rfc3339(*time)),
            Self::MayNotSign => f.write_str("lacks the key usage keyCertSign"),
            Self::NotForServers => f.write_str("has extended key usages, and serverAuth is not among them"),
            Self::NotForClients => f.write_str("has extended key usages, and clientAuth is not among them"),
            Self::UnknownConstraint => f.write_str("has a critical name constraint of a kind that etcd cannot check"),
            Self::Forbids(names) => write!(f, "does not permit {}", list(names.iter().map(Name::to_string))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use rcgen::GeneralSubtree::{DirectoryName, DnsName, IpAddress};
    use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose, NameConstraints};

    use super::*;
    use crate::pki::Key;
    use crate::spec::KeyKind::EcdsaP256;
    use crate::units::moment;

    const NOW: Timestamp = 1_800_000_000;

    fn ca(change: impl FnOnce(&mut CertificateParams)) -> Authority {
        let (mut params, key) = (CertificateParams::default(), Key::generate(EcdsaP256).unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        change(&mut params);
        let certificate = Certificate::from_der(params.self_signed(key.pair()).unwrap().der()).unwrap();
        Authority { certificate, signer: crate::pki::Signer::Key(key), chain: Vec::new() }
    }

    fn limited(permitted: Vec<rcgen::GeneralSubtree>, excluded: Vec<rcgen::GeneralSubtree>) -> Authority {
        let constraints = NameConstraints { permitted_subtrees: permitted, excluded_subtrees: excluded };
        ca(|params| params.name_constraints = Some(constraints))
    }

    fn permitted<'n>(ca: &Authority, trusted: &[Certificate], names: &'n str) -> Vec<&'n str> {
        names.split(' ').filter(|name| ca.constraints(trusted, NOW).permit(&Name::of(name))).collect()
    }

    #[test]
    fn a_name_must_be_in_a_permitted_subtree_of_its_kind_and_in_no_excluded_one() {
        let domains =
            limited(vec![DnsName(".a.test".into()), DnsName("B.test".into())], vec![DnsName("no.b.test".into())]);
        assert_eq!(
            permitted(&domains, &[], "a.test x.a.test b.test x.b.test xb.test x.no.b.test localhost ::1"),
            ["x.a.test", "b.test", "x.b.test", "::1"]
        );
        let network = limited(vec![IpAddress("192.0.2.0/25".parse().unwrap())], Vec::new());
        assert_eq!(permitted(&network, &[], "192.0.2.127 192.0.2.128 127.0.0.1 ::1 cp1"), ["192.0.2.127", "cp1"]);
    }

    #[test]
    fn an_earlier_ca_limits_its_successor_only_while_it_is_trusted() {
        let old = limited(vec![DnsName("a.test".into())], Vec::new());
        let mut new = Authority::generate(EcdsaP256, 100, NOW).unwrap();
        new.chain = old.vouch_for(&new, NOW).unwrap();
        let both = [old.certificate, new.certificate.clone()];
        assert_eq!(permitted(&new, &both, "a.test b.test"), ["a.test"]);
        assert_eq!(permitted(&new, from_ref(&new.certificate), "a.test b.test"), ["a.test", "b.test"]);
    }

    #[test]
    fn a_ca_whose_leaves_etcd_would_refuse_is_told_from_one_that_will_do() {
        let fault = |ca: Authority, serves| {
            ca.constraints(&[], NOW).fault(&[Name::of("cp1")], serves, NOW).map(|(_, fault)| fault)
        };
        let only = |purpose| ca(|params| params.extended_key_usages = vec![purpose]);
        assert_eq!(fault(ca(|_| {}), true), None);
        assert_eq!(fault(only(ExtendedKeyUsagePurpose::ClientAuth), false), None);
        assert_eq!(fault(only(ExtendedKeyUsagePurpose::ClientAuth), true), Some(CaFault::NotForServers));
        assert_eq!(fault(only(ExtendedKeyUsagePurpose::ServerAuth), true), Some(CaFault::NotForClients));
        let signs_lists = ca(|params| params.key_usages = vec![KeyUsagePurpose::CrlSign]);
        assert_eq!(fault(signs_lists, true), Some(CaFault::MayNotSign));
        assert_eq!(fault(ca(|params| params.not_before = moment(NOW + 9)), true), Some(CaFault::NotYetValid(NOW + 9)));
        let subjects = limited(vec![DirectoryName(CertificateParams::default().distinguished_name)], Vec::new());
        assert_eq!(fault(subjects, true), Some(CaFault::UnknownConstraint));
        let others = limited(vec![DnsName("a.test".into())], Vec::new());
        assert_eq!(fault(others, true), Some(CaFault::Forbids(vec![Name::of("cp1")])));
    }
}
