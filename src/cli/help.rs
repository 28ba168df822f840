//! Each command's help: the common options that it uses, and examples. Those that would mislead are refused.

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, CommandFactory};

use super::args::Cli;

type Options = &'static [&'static str];

const INVENTORY: Options = &["inventory", "extra_vars", "vault_password_file", "ask_vault_pass"];
const LOGIN: Options =
    &["user", "private_key", "force_become", "ask_become_pass", "known_hosts", "accept_new_host_keys", "verbose"];
const SCOPE: Options = &["cluster", "limit"];
const PLAN: Options = &["detail", "diff", "tags", "skip_tags", "playbook_dir"];
const CONSENT: Options = &["dry_run", "expect_plan", "yes"];
const GUARDS: Options = &["allow_downtime", "no_snapshot"];

const LOOKS: &[Options] = &[INVENTORY, LOGIN, SCOPE];
const SAVES: &[Options] = &[INVENTORY, LOGIN, SCOPE, &["dry_run"]];
const CHANGES: &[Options] = &[INVENTORY, LOGIN, SCOPE, PLAN, CONSENT];
const DISRUPTS: &[Options] = &[INVENTORY, LOGIN, SCOPE, PLAN, CONSENT, GUARDS];

struct Page {
    command: &'static str,
    uses: &'static [Options],
    examples: &'static [&'static str],
}

#[rustfmt::skip]
const PAGES: &[Page] = &[
    Page { command: "init", uses: &[LOGIN, &["inventory", "dry_run"]], examples: &["init cp1.example cp2.example cp3.example", "init --from-hosts ops@cp1.example"] },
    Page { command: "inventory", uses: &[INVENTORY], examples: &["inventory -i inventory/prod", "inventory -e etcd_version=3.6.18 --json"] },
    Page { command: "doctor", uses: LOOKS, examples: &["doctor", "doctor --performance --seconds 20"] },
    Page { command: "plan", uses: &[INVENTORY, LOGIN, SCOPE, PLAN, GUARDS, &["expect_plan"]], examples: &["plan", "plan -e etcd_quota_backend_bytes=8G --diff", "plan --format markdown --exit-code"] },
    Page { command: "apply", uses: DISRUPTS, examples: &["apply", "apply --prune --dry-run", "apply --yes --expect-plan 85a79e785198f5ea"] },
    Page { command: "status", uses: &[INVENTORY, LOGIN, SCOPE, &["playbook_dir"]], examples: &["status", "status --wait 60", "status --format prometheus"] },
    Page { command: "clients", uses: LOOKS, examples: &["clients", "clients --cluster etcd --json"] },
    Page { command: "endpoints", uses: &[INVENTORY, LOGIN, SCOPE, PLAN, CONSENT, &["allow_downtime"]], examples: &["endpoints --format env", "endpoints --apply --dry-run"] },
    Page { command: "restart", uses: DISRUPTS, examples: &["restart", "restart --cluster etcd --limit cp2"] },
    Page { command: "upgrade", uses: DISRUPTS, examples: &["upgrade --dry-run", "upgrade --to 3.6.18 --via 3.5.37"] },
    Page { command: "downgrade", uses: DISRUPTS, examples: &["downgrade --to 3.5.37 --dry-run", "downgrade --to 3.5.37"] },
    Page { command: "member", uses: &[], examples: &["member stop cp2", "member replace cp2"] },
    Page { command: "member remove", uses: DISRUPTS, examples: &["member remove cp4 --dry-run", "member remove cp4 --yes"] },
    Page { command: "member replace", uses: DISRUPTS, examples: &["member replace cp2", "member replace cp2 --cluster etcd-events"] },
    Page { command: "member stop", uses: &[INVENTORY, LOGIN, SCOPE, PLAN, CONSENT, &["allow_downtime"]], examples: &["member stop cp2", "member stop cp2 --dry-run"] },
    Page { command: "member start", uses: CHANGES, examples: &["member start cp2", "member start cp2 --cluster etcd"] },
    Page { command: "certs", uses: &[], examples: &["certs status", "certs rotate"] },
    Page { command: "certs status", uses: LOOKS, examples: &["certs status", "certs status --json"] },
    Page { command: "certs issue", uses: &[INVENTORY, LOGIN, &["dry_run", "expect_plan"]], examples: &["certs issue calico --out calico-tls", "certs issue patroni --no-common-name --days 90 --out patroni-tls"] },
    Page { command: "certs revoke", uses: &[INVENTORY, LOGIN, &["detail", "diff", "playbook_dir"], CONSENT, GUARDS], examples: &["certs revoke billing", "certs revoke leaked/billing.pem --yes"] },
    Page { command: "certs rotate", uses: DISRUPTS, examples: &["certs rotate", "certs rotate --ca", "certs rotate --ca --clients-reloaded"] },
    Page { command: "backup", uses: &[], examples: &["backup create", "backup verify latest --restore"] },
    Page { command: "backup create", uses: CHANGES, examples: &["backup create", "backup create --out etcd.db"] },
    Page { command: "backup list", uses: &[INVENTORY, LOGIN, &["cluster"]], examples: &["backup list", "backup list --cluster etcd --json"] },
    Page { command: "backup get", uses: &[INVENTORY, LOGIN, &["cluster", "dry_run"]], examples: &["backup get latest --out etcd.db.age", "backup get latest --identity key.txt --out etcd.db"] },
    Page { command: "backup verify", uses: SAVES, examples: &["backup verify etcd.db", "backup verify latest --identity key.txt --restore"] },
    Page { command: "fetch", uses: &[INVENTORY, &["dry_run"]], examples: &["fetch --version 3.6.18 --out mirror", "fetch --version 3.5.37,3.6.18 --arch amd64,arm64 --out mirror"] },
    Page { command: "restore", uses: DISRUPTS, examples: &["restore latest --dry-run", "restore etcd.db --lost cp3", "restore latest --identity key.txt --cluster etcd-events"] },
    Page { command: "recover", uses: DISRUPTS, examples: &["recover --dry-run", "recover --lost cp2,cp3", "recover --keep cp1"] },
    Page { command: "abort", uses: &[INVENTORY, LOGIN, &["cluster"], PLAN, CONSENT, GUARDS], examples: &["abort --dry-run", "abort --cluster etcd-events"] },
    Page { command: "defrag", uses: DISRUPTS, examples: &["defrag", "defrag --threshold 30 --cluster etcd"] },
    Page { command: "usage", uses: LOOKS, examples: &["usage", "usage --from latest --top 20"] },
    Page { command: "keys", uses: &[], examples: &["keys list --from latest --namespace shop", "keys restore --from latest --namespace shop"] },
    Page { command: "keys list", uses: LOOKS, examples: &["keys list --from latest --namespace shop", "keys list --at-revision 4200 --prefix /service/"] },
    Page { command: "keys get", uses: LOOKS, examples: &["keys get /service/leader --at-revision 4200", "keys get /registry/configmaps/shop/app --from latest"] },
    Page { command: "keys diff", uses: LOOKS, examples: &["keys diff --at yesterday --namespace shop", "keys diff --at-revision 4200", "keys diff --from old.db --to new.db"] },
    Page { command: "keys restore", uses: &[INVENTORY, LOGIN, SCOPE, PLAN, CONSENT, &["no_snapshot"]], examples: &["keys restore --before-deletion --namespace shop", "keys restore --from latest --namespace shop --dry-run", "keys restore --at-revision 4200 --prefix /service/ --overwrite"] },
    Page { command: "etcdctl", uses: SAVES, examples: &["etcdctl -- endpoint status --cluster -w table", "etcdctl --limit cp2 -- get /service/ --prefix"] },
    Page { command: "logs", uses: LOOKS, examples: &["logs --since 15m", "logs --follow --level warn"] },
    Page { command: "history", uses: &[INVENTORY, LOGIN], examples: &["history", "history --last 5 --json"] },
    Page { command: "support", uses: SAVES, examples: &["support --out ticket.tar.gz", "support --since 2h --out ticket.tar.gz"] },
    Page { command: "monitoring", uses: SAVES, examples: &["monitoring --out etcd-monitoring", "monitoring --out etcd-monitoring --installed-at /etc/prometheus/etcd"] },
    Page { command: "reset", uses: DISRUPTS, examples: &["reset --dry-run", "reset --purge"] },
    Page { command: "playbook", uses: &[], examples: &["playbook list", "playbook export site"] },
    Page { command: "playbook list", uses: &[&["playbook_dir"]], examples: &["playbook list", "playbook list --playbook-dir site"] },
    Page { command: "playbook export", uses: &[&["dry_run"]], examples: &["playbook export site", "playbook export site --json"] },
    Page { command: "playbook run", uses: DISRUPTS, examples: &["playbook run tune.yml --dry-run", "playbook run tune.yml --limit cp1 -v"] },
    Page { command: "completions", uses: &[], examples: &["completions bash", "completions zsh"] },
];

/// The whole command line, as it is parsed and as help shows it.
pub fn command_line() -> Command {
    let root = Cli::command();
    let common: Vec<Arg> = root.get_arguments().filter(|option| option.is_global_set()).cloned().collect();
    let examples = ["init cp1.example cp2.example cp3.example", "apply", "status"];
    root.mut_subcommands(|command| with_page(command, "", &common)).after_help(examples_text(&examples))
}

fn with_page(mut command: Command, parent: &str, common: &[Arg]) -> Command {
    let name = format!("{parent} {}", command.get_name()).trim_start().to_owned();
    let Some(page) = PAGES.iter().find(|page| page.command == name) else { return command };
    let uses = |id: &str| page.uses.iter().any(|options| options.contains(&id));
    // `status` and `endpoints` have formats of their own, so this option cannot be a common one.
    if uses("detail") && command.get_arguments().all(|option| option.get_id() != "format") {
        let format = Arg::new("format").long("format").value_name("FORMAT").value_parser(["text", "markdown"]);
        let help = "How to print the plan; `markdown` suits a pull request";
        command = command.arg(format.conflicts_with("json").help(help).help_heading("Changes"));
    }
    let prints_json = !command.has_subcommands() && name != "completions";
    let is_shown = |id: &str| uses(id) || id == "json" && prints_json;
    // A command's own copy of a common option takes the place of the one that it would inherit.
    let copies = common.iter().map(|option| option.clone().hide(!is_shown(option.get_id().as_str())));
    command
        .args(copies)
        .mut_subcommands(|inner| with_page(inner, &name, common))
        .after_help(examples_text(page.examples))
}

fn examples_text(examples: &[&str]) -> String {
    examples.iter().fold("Examples:".to_owned(), |text, example| format!("{text}\n  etcdform {example}"))
}

/// The inventory, SSH and output options suit every command. Any other must be one that this command uses.
pub fn refuse_unused_options(matches: &ArgMatches) -> Result<(), clap::Error> {
    let chain: Vec<_> = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand()).collect();
    let name = chain.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(" ");
    let uses = match (PAGES.iter().find(|page| page.command == name), chain.last()) {
        (_, Some(("endpoints", own))) if !own.get_flag("apply") => LOOKS,
        (Some(page), _) => page.uses,
        (None, _) => &[],
    };
    let is_unused = |id: &&str| {
        matches.value_source(id) == Some(ValueSource::CommandLine) && !uses.iter().any(|options| options.contains(id))
    };
    let Some(id) = [SCOPE, PLAN, CONSENT, GUARDS].concat().into_iter().find(is_unused) else { return Ok(()) };
    let message = format!("`etcdform {name}` has no use for --{}; see its --help\n", id.replace('_', "-"));
    Err(clap::Error::raw(ErrorKind::UnknownArgument, message))
}

pub fn wants_markdown(matches: &ArgMatches) -> bool {
    match matches.subcommand() {
        Some((_, inner)) => wants_markdown(inner),
        None => matches
            .try_get_raw("format")
            .ok()
            .flatten()
            .is_some_and(|mut values| values.any(|value| value == "markdown")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(command: &Command, parent: &str) -> Vec<String> {
        let shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
        let family = |inner: &Command| {
            let name = format!("{parent}{}", inner.get_name());
            let children = names(inner, &format!("{name} "));
            [name].into_iter().chain(children)
        };
        shown.flat_map(family).collect()
    }

    #[test]
    fn every_command_has_a_page_whose_examples_parse_and_whose_options_exist() {
        let root = Cli::command();
        assert_eq!(names(&root, ""), PAGES.iter().map(|page| page.command).collect::<Vec<_>>());
        for page in PAGES {
            assert!((2..=3).contains(&page.examples.len()), "{}", page.command);
            for example in page.examples {
                assert!(example.starts_with(page.command), "{example}");
                let parsed = command_line().try_get_matches_from(["etcdform"].into_iter().chain(example.split(' ')));
                let parsed = parsed.and_then(|matches| refuse_unused_options(&matches));
                assert!(parsed.is_ok(), "{example}: {}", parsed.unwrap_err());
            }
            for id in page.uses.iter().copied().flatten() {
                assert!(root.get_arguments().any(|option| option.get_id() == id), "{id}");
            }
        }
    }

    #[test]
    fn an_option_that_a_command_would_ignore_is_refused_on_either_side() {
        let mut root = command_line();
        let help = root.find_subcommand_mut("status").unwrap().render_help().to_string();
        assert!(help.contains("--inventory") && !help.contains("--yes"), "{help}");
        let check = |line: &str| {
            refuse_unused_options(&command_line().get_matches_from(["etcdform"].into_iter().chain(line.split(' '))))
        };
        for (line, option) in [
            ("--yes status", "--yes"),
            ("backup --limit cp1 list", "--limit"),
            ("etcdctl --expect-plan 1 -- get a", "--expect-plan"),
            ("endpoints --dry-run", "--dry-run"),
        ] {
            assert!(check(line).unwrap_err().to_string().contains(option), "{line}");
        }
        for line in ["--yes apply", "endpoints --apply --dry-run", "playbook list -i a.yml -u ops --json -v"] {
            assert!(check(line).is_ok(), "{line}");
        }
    }
}
