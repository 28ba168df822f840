//! `etcdctl -- ARGS`: runs it on a member's host, with etcdform's identity.

use std::io::{ErrorKind, Write};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::args::Common;
use super::look::Look;
use super::output;
use super::snapshot::failed;
use crate::diagnostic::Diagnostic;
use crate::host::shell::PASSING;
use crate::observe::{Facts, FleetError};
use crate::quote::shell_words;
use crate::run::{Error, Exit};
use crate::runtime::Tool;
use crate::script::call;
use crate::site::MemberState;

#[derive(clap::Args)]
pub struct EtcdctlArgs {
    /// etcdctl's own arguments, after `--`
    #[arg(last = true, required = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

/// That of the member's own release. Kubespray's for Docker is a script, so the one beside the process comes first.
fn program(member: &MemberState, facts: &Facts) -> Option<String> {
    let facts = facts.hosts.get(&member.host.name)?;
    let beside = facts.program_beside(member.kind, Tool::Etcdctl);
    beside.or_else(|| member.runtime.tool(facts, &member.host.layout, member.version, Tool::Etcdctl))
}

pub async fn run(args: &EtcdctlArgs, common: &Common) -> Result<Exit, Error> {
    let look = Look::take(common).await?;
    match look.close(pass_through(&look, args, common).await).await? {
        0 => Ok(Exit::Done),
        status => std::process::exit(status.min(255) as i32),
    }
}

async fn pass_through(look: &Look<'_>, args: &EtcdctlArgs, common: &Common) -> Result<u32, Error> {
    let members = look.readable()?;
    let equipped = members.iter().find_map(|member| Some((*member, program(member, &look.facts)?)));
    let Some((member, program)) = equipped.or(members.first().map(|member| (*member, "etcdctl".into()))) else {
        return Ok(1);
    };
    let (host, fleet) = (&member.host.name, &look.session.fleet);
    if common.dry_run {
        output::say(&output::printable(&format!("{host} would run: etcdctl {}", shell_words(&args.arguments))));
        return Ok(0);
    }
    let lost = |error: FleetError| {
        failed(Diagnostic { message: format!("{host}: {}", error.diagnostic.message), ..error.diagnostic })
    };
    // Straight under /run, so that a host which is only looked at keeps no folder of etcdform's.
    let identity =
        fleet.lend_identity(member.kind, host, "/run").map_err(|error| failed(Diagnostic::new(error.to_string())))?;
    let script =
        identity + call!(PASSING, "run_etcdctl", program, if common.json { "json" } else { "" }).with(&args.arguments);
    let mut process = fleet.spawn(host, &script.running_to_its_end()).await.map_err(lost)?;
    let feed = async {
        // etcdctl need not read its input.
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut process.stdin).await;
        let _ = process.stdin.shutdown().await;
        std::future::pending().await
    };
    let show = async {
        let (mut stdout, mut part) = (std::io::stdout(), Vec::with_capacity(64 << 10));
        while process.stdout.read_buf(&mut part).await? > 0 {
            stdout.write_all(&part).and_then(|()| stdout.flush())?;
            part.clear();
        }
        Ok::<_, std::io::Error>(())
    };
    match tokio::select! { shown = show => shown, never = feed => never } {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(0),
        Err(error) => return Err(failed(Diagnostic::new(format!("cannot write the result: {error}")))),
        Ok(()) => {}
    }
    let exit = process.exit.await.map_err(|error| lost(error.into()))?;
    let _ = std::io::stderr().write_all(exit.stderr.replace('\0', "").as_bytes());
    Ok(exit.status)
}
