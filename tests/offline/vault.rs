//! Ansible Vault, and secrets staying out of the output.

use std::os::unix::fs::PermissionsExt;

use etcdform::inventory::{Gathered, Inventory, Sources};

use crate::site::Site;

/// `hunter2-secret`, from `ansible-vault encrypt_string` with the password `sesame`.
const VALUE: &str = "!vault |
  $ANSIBLE_VAULT;1.1;AES256
  31613266376137363864316637343738383466333234616162646166643530366538353762623735
  3433336564343334336363616632366537646433663032350a636366323465316234383339666432
  39323162396463613266613061623265346630306531316434613533343336376164373232326266
  6130653264306134310a323735313631306334353665306436383937323730616334663931353832
  6162
";

/// `etcd_version: 3.5.30` and `etcd_auth_user: root`, from `ansible-vault encrypt` with the password `other`.
const FILE: &str = "$ANSIBLE_VAULT;1.2;AES256;prod
64393935333930343035313636383339326663633232623231366134383433343630613737626363
3662646164336537373931333737313139333639656561330a326337363737303037633661656663
62363538353464346333336362613737336361613965383966373932303834323533313665383462
3066663863666266320a373665323766613031393765383339353266353638333838343438323434
38306563363736666534306261613932386566393962353963663536633261613836346631633331
3966636234643864316338633337626334376163646131623434
";

#[test]
fn values_and_files_open_with_any_of_the_passwords() {
    let site = Site::with_vars(&format!("ansible_become_password: '{{{{ hidden }}}}'\nhidden: {VALUE}"));
    site.write("group_vars/etcd/vault.yml", FILE.replace('\n', "\r\n"));
    site.write("first", "sesame\r\n");
    for (program, arguments) in [("second", ""), ("keys-client.sh", "--vault-id default")] {
        site.write(program, format!("#!/bin/sh\n[ \"$*\" = '{arguments}' ] && echo other\n"));
        std::fs::set_permissions(site.path(program), PermissionsExt::from_mode(0o700)).unwrap();
        let report = site.read(&["--vault-password-file", "first", "--vault-password-file", program]);
        assert_eq!(report["clusters"][0]["version"], "3.5.30");
    }

    site.write("third", "other");
    let vault_password = Some(etcdform::secret::Secret::new("other"));
    let sources = Sources { vault_password_files: vec![site.path("first")], vault_password, ..site.sources() };
    let spec = Inventory::load(&sources).unwrap().resolve(&Gathered::new()).unwrap().spec;
    assert_eq!(spec.hosts[0].ssh.sudo_password.as_ref().unwrap().expose(), "hunter2-secret");

    site.refuses(&["--ask-vault-pass"], &["no vault password"]);
    site.refuses(&[], &["vault.yml", "--vault-password-file"]);
    site.refuses(&["--vault-password-file", "first"], &["vault.yml", "does not open"]);
    site.refuses(&["--vault-password-file", "third"], &["all.yml:2", "does not open `hidden`"]);
}

#[test]
fn what_is_not_used_needs_no_password() {
    let site = Site::with_vars(&format!("registry_password: {VALUE}"));
    site.write("databases", "[databases]\ndb\n");
    site.write("group_vars/databases.yml", FILE);
    assert_eq!(site.read(&["-i", "databases", "-i", "inventory.yml"])["warnings"], serde_json::json!([]));
}

#[test]
fn the_password_file_of_ansible_cfg_is_read_only_when_it_is_needed() {
    let site = Site::with_vars(&format!("hidden: {VALUE}"));
    site.write("ansible.cfg", "[defaults]\nvault_password_file = password\n");
    site.write("given", "sesame");
    let used = "-eansible_password={{ hidden }}";
    let run = |options: &[&str]| site.run_with(&[], &[&["inventory"], options].concat());
    assert_eq!(run(&[]).code, Some(0));
    assert_eq!(run(&[used, "--vault-password-file", "given"]).code, Some(0));
    assert!(run(&[used]).stderr.contains("the vault_password_file of ansible.cfg"));
    site.write("password", "sesame");
    assert_eq!(run(&[used]).code, Some(0));
}

#[test]
fn secrets_stay_out_of_reports_and_errors() {
    let site = Site::with_vars(&format!(
        "hidden: {VALUE}\
         etcd_labels: {{note: 'x {{{{ hidden }}}}'}}\n\
         ansible_password: hunter2\n\
         ansible_ssh_common_args: -o ProxyCommand='sshpass -p hunter2 ssh x'\n\
         https_proxy: me:hunter2@proxy.invalid\n\
         etcd_download_url: https://me:hunter2@mirror.invalid/etcd?signature=hunter2\n\
         etcd_backup_policy: {{schedule: daily, s3: {{bucket: b, access_key_id: hunter2, secret_access_key: hunter2}}}}\n"
    ));
    site.write("password", "sesame");
    for (option, code, said) in [
        ("--json", 0, "mirror.invalid"),
        ("--become", 0, "etcd_labels"),
        ("-eetcd_version={{ hidden }}", 2, "`etcd_version` cannot be this secret value"),
        ("-eetcd_version={{ [1].index(hidden) }}", 2, "`etcd_version` cannot be evaluated"),
        ("-eetcd_download_url=ftp://me:hunter2@mirror.invalid", 2, "mirror.invalid"),
        ("-eansible_password=my hunter2", 2, "name=value"),
    ] {
        let ran = site.run(&["inventory", "--vault-password-file", "password", option]);
        let output = ran.stdout + &ran.stderr;
        assert!(ran.code == Some(code) && output.contains(said) && !output.contains("hunter2"), "{option}\n{output}");
    }
}
