//! Something that needs attention, under a stable code and with a remedy.

use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::quote::shell;

macro_rules! codes {
    ($($code:ident),* $(,)?) => {
        /// Scripts rely on these names. docs/disasters.md explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Code { $($code),* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code),*];
        }
    };
}

codes! {
    // A whole cluster.
    SplitBrain, NoQuorum, MajorityLost, AddressesChanged, OnlyDatabaseLeft, AllDataLost, ClusterInDoubt, NotFounded,
    Unfinished, MixedVersions, AccessDenied, UnlistedMember, ZoneRisk,
    // Its data.
    DataDiffers, CorruptAlarm, NospaceAlarm, NearQuota, HashesNotCompared, OlderData, DamagedData, DataDeleted,
    ForeignData, DataInContainer, CompactionOff, ListedAsRemoved,
    // One member.
    MemberStopped, MemberHeld, MemberNotJoined, MemberNotServing, MemberCrashing, NotReadyInTime, BadSetting,
    UnsafeSetting, SettingOverridden, SettingInherited, FileMissing, PermissionDenied, OutOfMemory, VersionTooOld,
    OtherSupervisor, InventoryMismatch, V2Data,
    // Its release.
    KnownFault, EndOfLife,
    // A host and its disks.
    HostUnreachable, RecordDamaged, ForeignHost, UnfitHost, ProgramMissing, ClockSkew, NotMounted, DiskFull, ReadOnlyFilesystem, DiskError,
    MountHangs, LowSpace, SlowDisk, FilesOverwritten, KubeadmResetRisk, ClientHostDisputed, DistributionPackage,
    // Clients.
    ApiServerNotReady, ConnectionsUsedUp, AdvertisesLoopback,
    // Who gets in.
    UsersDiffer, UnlistedUser, PeerPortOpen, TrustsSuperiorCa, RevocationNotInForce,
    // Speed.
    SlowLink, SlowRequests, LeaderChanges,
    // kubeadm and the kubelet.
    ManifestMissing, ManifestInvalid, ManifestCopied, KubeletStopped, KubeadmConfigDiffers, KubeadmVersion,
    KubernetesCertificateExpiry, ControlPlaneMoved,
    // The network.
    AddressMissing, PeerUrlDiffers, PortInUse, PeerPortBlocked, ClientPortBlocked, LargePacketsDropped, PacketLoss,
    SourceAddressNotInCertificate, StaleEndpoints,
    MissingEndpoints, PeerConnectionFails,
    // Certificates and scheduled jobs.
    CaExpiry, CertificateExpiry, CertificateUnusable, BackupTimerOff, BackupFailed, BackupDamaged, BucketEmptied, BucketUnreadable,
    BackupMissing, BackupFutureDated, DefragTimerOff, DefragFailed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Remedy {
    /// Arguments for etcdform, to go with the inventory's options and `--yes`.
    Command(Vec<String>),
    /// What only a person can do or decide.
    Person(String),
}

impl Remedy {
    pub fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Command(words.into_iter().map(str::to_owned).collect())
    }

    pub fn apply() -> Self {
        Self::command(["apply"])
    }

    /// From a command line that begins with the program's name.
    pub fn line(line: &str) -> Self {
        match shlex::split(line) {
            Some(words) => Self::Command(words.into_iter().skip(1).collect()),
            None => Self::Person(format!("run `{line}`")),
        }
    }

    pub fn person(task: impl Into<String>) -> Self {
        Self::Person(task.into())
    }

    pub fn hint(&self) -> String {
        match self {
            Self::Command(words) => {
                format!("run `etcdform {}`", words.iter().map(|word| shell(word)).collect::<Vec<_>>().join(" "))
            }
            Self::Person(task) => task.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Diagnosis {
    pub code: Code,
    pub remedy: Remedy,
}

/// A diagnostic that is sure to have a code and a remedy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(into = "Diagnostic")]
pub struct Finding {
    pub diagnosis: Diagnosis,
    text: Diagnostic,
}

impl Code {
    pub fn finding(self, message: impl Into<String>, remedy: Remedy) -> Finding {
        let text = Diagnostic::new(message).hint(remedy.hint());
        Finding { diagnosis: Diagnosis { code: self, remedy }, text }
    }

    pub fn for_person(self, message: impl Into<String>, task: impl Into<String>) -> Finding {
        self.finding(message, Remedy::person(task))
    }

    /// A diagnostic keeps any code that it has. Otherwise it gets this one, and its hint becomes a person's task.
    pub fn of(self, mut text: Diagnostic) -> Finding {
        let task = text.hint.get_or_insert_with(|| "correct what this says".to_owned()).clone();
        let own = text.diagnosis.take().map(|diagnosis| *diagnosis);
        Finding { diagnosis: own.unwrap_or(Diagnosis { code: self, remedy: Remedy::Person(task) }), text }
    }
}

impl Finding {
    pub fn code(&self) -> Code {
        self.diagnosis.code
    }

    pub fn text(&self) -> &Diagnostic {
        &self.text
    }

    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        Self { text: self.text.detail(detail), ..self }
    }

    pub fn details(self, details: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { text: self.text.details(details), ..self }
    }

    /// For a command that needs more words around it than "run".
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { text: self.text.hint(hint), ..self }
    }

    /// In the place of its remedy.
    pub fn with_task(self, task: String) -> Self {
        Self { text: self.text.hint(&task), diagnosis: Diagnosis { remedy: Remedy::Person(task), ..self.diagnosis } }
    }

    /// Notes under this finding something that merely follows from it.
    pub fn fold(&mut self, consequence: &str) {
        self.text.details.push(format!("as a result, {consequence}"));
    }
}

impl From<Finding> for Diagnostic {
    fn from(Finding { diagnosis, text }: Finding) -> Self {
        Self { diagnosis: Some(Box::new(diagnosis)), ..text }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn json_has_the_code_and_either_kind_of_remedy() {
        let replace = Code::OlderData.finding("m", Remedy::line("etcdform member replace 'c p'"));
        assert_eq!(
            json!(replace),
            json!({"message": "m", "place": null, "details": [], "hint": "run `etcdform member replace 'c p'`",
                "code": "older-data", "remedy": {"command": ["member", "replace", "c p"]}})
        );
        let mount = Code::NotMounted.of(Diagnostic::new("m").hint("mount it"));
        assert_eq!(json!(mount)["remedy"], json!({"person": "mount it"}));
        assert_eq!(Code::InventoryMismatch.of(mount.clone().into()), mount);
    }
}
