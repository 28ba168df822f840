//! `history`, and what a run tells it about its own command line.

use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use console::style;

use super::args::Common;
use super::look::Look;
use super::output;
use crate::diagnostic::Diagnostic;
use crate::quote::shell;
use crate::run::history::{self, Ending, Run};
use crate::run::{Error, Exit};
use crate::secret::HIDDEN;
use crate::units::{age, rfc3339};

#[derive(clap::Args)]
pub struct HistoryArgs {
    /// How many of the latest runs to show
    #[arg(long, value_name = "N", default_value = "50", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    last: usize,
}

/// `ops@laptop`
pub fn user() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    let machine =
        std::process::Command::new("uname").arg("-n").output().map(|output| output.stdout).unwrap_or_default();
    format!("{}@{}", user.as_deref().unwrap_or("someone"), String::from_utf8_lossy(&machine).trim())
}

/// Made from what was parsed, so that no way of writing `-e` can carry its value along.
pub fn command_line(command: &Command, matches: &ArgMatches) -> String {
    let (mut command, mut matches, mut words) = (command.clone(), matches, Vec::new());
    command.build();
    while let Some((inner, its)) =
        matches.subcommand().and_then(|(name, its)| Some((command.find_subcommand(name)?.clone(), its)))
    {
        words.push(inner.get_name().to_owned());
        (command, matches) = (inner, its);
    }
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        if matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        let flag = argument.get_long().map(|long| format!("--{long}"));
        if !argument.get_action().takes_values() {
            words.extend(flag);
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy()) {
            let name = value
                .split_once('=')
                .map(|(name, _)| name)
                .filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
            let shown = match (id, name) {
                ("extra_vars", Some(name)) => format!("{name}={HIDDEN}"),
                ("extra_vars" | "identity", _) => HIDDEN.to_owned(),
                _ => shell(&value),
            };
            words.extend(flag.clone().into_iter().chain([shown]));
        }
    }
    words.join(" ")
}

pub async fn show(args: &HistoryArgs, common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    let (mut runs, unread) = look.close(history::read(&look.session, &look.facts).await).await;
    runs.drain(..runs.len().saturating_sub(args.last));
    unread.iter().for_each(output::warning);
    if look.members().iter().any(|member| member.is_established())
        && look.facts.hosts.values().all(|facts| facts.record.is_none())
    {
        output::warning(&Diagnostic::new(
            "this cluster is not adopted, so runs that change it leave no history on its hosts",
        ));
    }
    Ok(match (common.json, runs.is_empty()) {
        (true, _) => output::json(&serde_json::json!({"runs": runs, "unread": unread})),
        (false, true) => output::result("The members remember no run that changed anything.\n"),
        (false, false) => {
            let heading = ["BEGAN", "USER", "OUTCOME", "TOOK", "CHANGES", "DIGEST", "COMMAND"];
            output::result(&output::table(&heading, &runs.iter().map(row).collect::<Vec<_>>()))
        }
    })
}

fn row(run: &Run) -> Vec<String> {
    let cell = |value: Option<String>| output::printable(value.as_deref().unwrap_or("-")).replace('\n', " ");
    let outcome = style(format!("{:?}", run.outcome.unwrap_or(Ending::Killed)).to_lowercase());
    vec![
        cell(run.began.map(rfc3339)),
        cell(run.user.clone()),
        if run.outcome == Some(Ending::Done) { outcome.green() } else { outcome.yellow() }.to_string(),
        cell(run.ended.zip(run.began).map(|(ended, began)| age(ended.saturating_sub(began)))),
        cell(run.changes.map(|changes| changes.to_string())),
        cell(run.digest.clone()),
        cell(run.command.clone()),
    ]
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::args::Cli;

    #[test]
    fn a_command_line_keeps_its_meaning_and_loses_its_secrets() {
        let words = ["etcdform", "member", "remove", "cp 2", "-yepassword=hunter2", "--extra-vars={a: 'b=hunter2'}"];
        let line = command_line(&Cli::command(), &Cli::command().get_matches_from(words));
        assert_eq!(line, "member remove 'cp 2' --extra-vars password=<hidden> --extra-vars <hidden> --yes");
    }
}
