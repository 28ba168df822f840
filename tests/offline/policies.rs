//! `etcd_backup_policy` and `etcd_defrag_policy` in the inventory.

use age::secrecy::ExposeSecret;
use etcdform::spec::Keep;

use crate::site::Site;

#[test]
fn encryption_needs_no_schedule_holds_for_events_and_takes_no_private_key() {
    let identity = age::pq::Identity::generate();
    let public = identity.to_public().to_string();
    let policy = |recipients: &str| {
        Site::with_vars(&format!(
            "etcd_events_cluster_enabled: true\netcd_backup_policy: {{encrypt: {{age_recipients: {recipients}}}}}\n"
        ))
    };
    for cluster in policy(&format!("[\"# the safe\\n{public}\\n\"]")).spec().clusters {
        assert_eq!((cluster.age_recipients, cluster.backup_policy), (vec![public.clone()], None));
    }
    let private = identity.to_string();
    assert!(!policy(private.expose_secret()).refuses(&[], &["holds a private key"]).contains(private.expose_secret()));
    policy("[age1nothing]").refuses(&[], &["begins with age1"]);
    policy("['']").refuses(&[], &["at least one"]);
    policy("\"{{ lookup('env', 'NOT_SET_ANYWHERE') }}\"").refuses(&[], &["needs `age_recipients`"]);
}

#[test]
fn keep_alone_keeps_only_its_own_and_the_newest() {
    let site = Site::with_vars(
        "etcd_backup_policy: {schedule: hourly, keep: {daily: 7}}\netcd_defrag_policy: {schedule: weekly, threshold: 30%}",
    );
    let cluster = site.spec().clusters.remove(0);
    let policy = cluster.backup_policy.unwrap();
    assert_eq!((policy.max_backups, policy.keep), (Some(1), Keep { daily: 7, ..Keep::default() }));
    assert_eq!(cluster.defrag_policy.unwrap().threshold, 30);
    Site::with_vars("etcd_backup_policy: {schedule: daily, keep: {dayly: 7}}").refuses(&[], &["did you mean `daily`"]);
    Site::with_vars("etcd_defrag_policy: {schedule: daily, threshold: 101}").refuses(&[], &["threshold` cannot be"]);
}

fn with_bucket(settings: &str) -> Site {
    Site::with_vars(&format!("etcd_backup_policy:\n  schedule: daily\n  s3:\n    bucket: b\n{settings}"))
}

#[test]
fn keys_from_unset_variables_stop_only_what_uses_the_bucket_and_are_named() {
    let site = with_bucket(
        "    endpoint: http://127.0.0.1:9\n    access_key_id: \"{{ key_id }}\"\n    secret_access_key: \"{{ vault_key }}\"\n\
         key_id: \"{{ lookup('env', 'NOT_SET_ANYWHERE') }}\"\n",
    );
    site.read(&[]);
    let ran = site.run(&["backup", "verify", "s3://b/a.db"]);
    assert_eq!(ran.code, Some(1), "{}", ran.stderr);
    for word in ["has no keys", "the environment variable NOT_SET_ANYWHERE is not set", "vault_key", "all.yml:6"] {
        assert!(ran.stderr.contains(word), "{word}: {}", ran.stderr);
    }
}

#[test]
fn the_options_of_a_bucket_are_read_and_those_that_cannot_work_are_refused() {
    const KEYS: &str = "    access_key_id: i\n    secret_access_key: k\n";
    let site = with_bucket(&format!(
        "{KEYS}    endpoint: https://s3.invalid\n    provider: gcs\n    path_style: no\n    kms_key_id: alias/etcd\n"
    ));
    let s3 = site.spec().clusters.remove(0).backup_policy.unwrap().s3.unwrap();
    assert_eq!((s3.provider.as_deref(), s3.path_style), (Some("GCS"), Some(false)));
    let shown = site.run(&["plan", "--offline", "--json"]);
    assert_eq!((shown.code, s3.server_side_encryption.as_deref()), (Some(0), Some("aws:kms")), "{}", shown.stderr);
    for (setting, why) in [
        ("endpoint: http://192.0.2.9\n    path_style: false", "IP address"),
        ("server_side_encryption: AES256\n    kms_key_id: k", "aws:kms"),
        ("ca_file: inventory.yml", "certificates in PEM"),
        ("ca_file: missing.pem", "a file on this machine"),
    ] {
        with_bucket(&format!("{KEYS}    region: r\n    {setting}\n")).refuses(&[], &[why]);
    }
}

#[test]
fn a_policy_that_no_task_of_an_edited_playbook_carries_out_is_an_error_that_names_the_task() {
    let plan = |vars: &str| {
        let site = Site::with_vars(vars);
        site.write("edited/playbooks/apply.yml", "format: 1\ntasks:\n- {name: Check, action: check_hosts}\n");
        site.run(&["plan", "--offline", "--playbook-dir", "edited"])
    };
    assert_eq!(plan("etcd_max_wals: 5").code, Some(0));
    for (setting, action) in [("etcd_backup_policy", "schedule_backups"), ("etcd_defrag_policy", "schedule_defrag")] {
        let ran = plan(&format!("{setting}: {{schedule: daily}}"));
        assert!(ran.code == Some(2) && ran.stderr.contains(setting) && ran.stderr.contains(action), "{}", ran.stderr);
    }
}

#[test]
fn files_need_encryption_and_the_rest_of_the_job_needs_a_schedule() {
    let encrypt = format!("encrypt: {{age_recipients: [{}]}}", age::pq::Identity::generate().to_public());
    let policy = |settings: &str| Site::with_vars(&format!("etcd_backup_policy: {{{settings}}}"));
    let cluster = policy(&format!("{encrypt}, files: [/etc/kubernetes/pki/, //a]")).spec().clusters.remove(0);
    assert_eq!(
        (cluster.backup_files, cluster.backup_policy),
        (vec!["/etc/kubernetes/pki".to_owned(), "/a".into()], None)
    );
    policy("schedule: daily, files: [/a]").refuses(&[], &["needs `encrypt`"]);
    policy(&format!("{encrypt}, files: [pki]")).refuses(&[], &["absolute path"]);
    policy(&format!("{encrypt}, drill: weekly")).refuses(&[], &["needs `schedule`"]);
    policy("schedule: daily, drill: '* * * * *'").refuses(&[], &["drill` cannot be"]);
}
