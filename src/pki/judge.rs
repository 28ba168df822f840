//! The one judge of a leaf certificate. Planning, `certs status`, findings and logins differ only in what they demand.

use std::fmt;

use super::{Certificate, Name};
use crate::units::{Timestamp, count, list};

/// What is left at its default is not asked for.
#[derive(Clone, Default)]
pub struct Demands<'a> {
    /// It must lead to one of these.
    pub cas: Option<&'a [Certificate]>,
    pub valid_at: Option<Timestamp>,
    pub days_left: u32,
    pub names: Vec<Name>,
    pub serves: bool,
    pub authenticates: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeafFault {
    Untrusted,
    Expired,
    Expiring { days: usize },
    NotYetValid,
    Lacks(Vec<Name>),
    NotForServers,
    NotForClients,
}

impl Demands<'_> {
    /// The gravest comes first. `chain` is the rest of the leaf's file.
    pub fn faults(&self, leaf: &Certificate, chain: &[Certificate]) -> Vec<LeafFault> {
        let mut faults = Vec::new();
        if self.cas.is_some_and(|cas| !leaf.leads_to(chain, cas)) {
            faults.push(LeafFault::Untrusted);
        }
        if let Some(now) = self.valid_at {
            // Renewing a leaf that ends with its CA gains nothing, so only the CA is reported.
            let awaits_new_ca = |fault: &LeafFault| {
                matches!(fault, LeafFault::Expiring { .. }) && leaf.ends_with_its_ca(self.cas.unwrap_or_default())
            };
            faults.extend(expiry(leaf, now, self.days_left).filter(|fault| !awaits_new_ca(fault)));
            faults.extend((leaf.not_before > now).then_some(LeafFault::NotYetValid));
        }
        let lacking: Vec<Name> = self.names.iter().filter(|name| !leaf.covers(name)).cloned().collect();
        faults.extend((!lacking.is_empty()).then_some(LeafFault::Lacks(lacking)));
        faults.extend((self.serves && !leaf.serves).then_some(LeafFault::NotForServers));
        faults.extend((self.authenticates && !leaf.authenticates).then_some(LeafFault::NotForClients));
        faults
    }
}

/// For a CA too.
pub fn expiry(certificate: &Certificate, now: Timestamp, days_left: u32) -> Option<LeafFault> {
    match usize::try_from(certificate.days_left(now)) {
        _ if certificate.has_expired(now) => Some(LeafFault::Expired),
        Ok(days) if days < days_left as usize => Some(LeafFault::Expiring { days }),
        _ => None,
    }
}

/// The rest of a sentence that begins with the certificate.
impl fmt::Display for LeafFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Untrusted => f.write_str("is from another CA"),
            Self::Expired => f.write_str("has expired"),
            Self::Expiring { days } => write!(f, "expires in {}", count(*days, "day")),
            Self::NotYetValid => f.write_str("is not valid yet"),
            Self::Lacks(names) => write!(f, "lacks {}", list(names.iter().map(Name::to_string))),
            Self::NotForServers => f.write_str("is not valid for a server"),
            Self::NotForClients => f.write_str("is not valid for a client"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::Authority;
    use crate::spec::KeyKind::EcdsaP256;

    #[test]
    fn only_what_is_demanded_is_a_fault() {
        const NOW: Timestamp = 1_800_000_000;
        let [own, other] = [(); 2].map(|()| Authority::generate(EcdsaP256, 100, NOW).unwrap());
        let (leaf, others) = (own.issue_client("a", EcdsaP256, 10, NOW).unwrap().leaf, [other.certificate]);
        assert_eq!(Demands::default().faults(&leaf, &[]), []);
        let names = vec![Name::of("b")];
        let all = Demands {
            cas: Some(&others),
            valid_at: Some(NOW + 1),
            days_left: 30,
            names,
            serves: true,
            authenticates: true,
        };
        let said: Vec<String> = all.faults(&leaf, &[]).iter().map(ToString::to_string).collect();
        assert_eq!(said, ["is from another CA", "expires in 9 days", "lacks b", "is not valid for a server"]);
        assert_eq!(expiry(&leaf, NOW + 11 * 86_400, 0), Some(LeafFault::Expired));
    }

    #[test]
    fn a_leaf_is_not_due_while_its_ca_could_give_it_no_more_time() {
        const NOW: Timestamp = 1_800_000_000;
        let ca = Authority::generate(EcdsaP256, 20, NOW).unwrap();
        let cas = [ca.certificate.clone()];
        let faults = |days, now| {
            let demands = Demands { cas: Some(&cas), valid_at: Some(now), days_left: 30, ..Demands::default() };
            demands.faults(&ca.issue_client("a", EcdsaP256, days, NOW).unwrap().leaf, &[])
        };
        assert_eq!(faults(19, NOW), [LeafFault::Expiring { days: 19 }]);
        assert_eq!(faults(90, NOW), []);
        assert_eq!(faults(90, NOW + 21 * 86_400), [LeafFault::Expired]);
    }
}
