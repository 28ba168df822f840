//! Every command that changes anything: show the plan, ask once, carry it out, report.

use std::time::Instant;

use console::{Style, style};

use super::args::{Common, PlanArgs};
use super::context::{self, usage};
use super::preview::Depth;
use super::progress::Progress;
use super::{order, output, preview, terminal};
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::engine::Event;
use crate::plan::{Ending, Plan};
use crate::run::{Error, Execution, Exit, Order, Outcome, Session};
use crate::units::count;

fn execution(mut order: Order) -> Result<Execution, Error> {
    order.author.user = super::history::user();
    let nonce = hex::encode(digest::random::<6>().map_err(|problem| Exit::Failed.because(problem))?);
    let command = order.playbook.file.file_stem().unwrap_or_default().to_string_lossy();
    let holder = format!("etcdform {command} by {}, process {}", order.author.user, std::process::id());
    Ok(Execution::new(order, nonce, holder))
}

pub async fn plan(order: Order, args: &PlanArgs, common: &Common) -> Result<Exit, Error> {
    let (mut execution, mut session) = (execution(order)?, context::open(common)?);
    let plan = if args.offline {
        execution.preview_offline(&mut session).await
    } else {
        execution.preview(&mut session, false).await
    };
    session.fleet.close().await;
    let plan = plan?;
    let pending = !plan.is_empty() || plan.upgrade_due || !plan.closes_plain_listeners.is_empty();
    match dry_run(&plan, common)? {
        Exit::Done if args.exit_code && pending => Ok(Exit::Attention),
        exit => Ok(exit),
    }
}

fn shown(plan: &Plan, common: &Common) -> String {
    let depth = match (common.diff, common.detail) {
        (true, _) => Depth::Diffs,
        (false, true) => Depth::Operations,
        (false, false) => Depth::Folded,
    };
    if common.markdown { preview::markdown(plan, depth) } else { preview::text(plan, depth) }
}

fn dry_run(plan: &Plan, common: &Common) -> Result<Exit, Error> {
    check_digest(plan, common)?;
    let printed = if common.json {
        output::json(&preview::json(plan, common.diff))
    } else {
        output::result(&shown(plan, common))
    };
    plan.warnings.iter().for_each(output::warning);
    if let Ending::Paused(pause) = &plan.ending
        && plan.is_empty()
    {
        say_paused(pause);
    }
    output::errors(&Exit::Failed.because_of(plan.left_undone.clone()));
    Ok(if plan.left_undone.is_empty() { printed } else { Exit::Failed })
}

fn check_digest(plan: &Plan, common: &Common) -> Result<(), Error> {
    match common.expect_plan.as_ref().filter(|expected| expected.trim() != plan.digest()) {
        Some(expected) => Err(Exit::Refused.because(
            Diagnostic::new(format!("the plan's digest is {}, not {expected}", plan.digest()))
                .hint("the inventory or the hosts have changed; look at the plan again with --dry-run"),
        )),
        None => Ok(()),
    }
}

pub async fn run(order: Order, common: &Common) -> Result<Exit, Error> {
    if order::needs_consent(&order) && !common.yes && !common.dry_run && !terminal::is_attended() {
        return Err(usage(
            Diagnostic::new("this command needs consent, and there is no terminal to ask at")
                .hint("look at its plan with --dry-run, then pass --yes"),
        ));
    }
    let (mut execution, mut session) = (execution(order)?, context::open(common)?);
    let exit = carry_out(&mut execution, &mut session, common).await;
    session.fleet.close().await;
    exit
}

async fn carry_out(execution: &mut Execution, session: &mut Session, common: &Common) -> Result<Exit, Error> {
    let plan = execution.preview(session, !common.dry_run).await?;
    if common.dry_run {
        return dry_run(&plan, common);
    }
    check_digest(&plan, common)?;
    let asks = terminal::is_attended() && !common.yes && !plan.is_empty();
    if !common.json {
        output::result(&shown(&plan, common));
    }
    // The person who is asked must see the plan, wherever stdout goes.
    if asks && (common.json || !console::Term::stdout().is_term()) {
        output::say(shown(&plan, common).trim_end());
    }
    plan.warnings.iter().for_each(output::warning);
    if asks {
        plan.left_undone.iter().for_each(output::warning);
        if !terminal::confirm("Go ahead?") {
            return Err(Exit::Refused.because(Diagnostic::new("the plan was not accepted")));
        }
    }
    let began = Instant::now();
    let progress = Progress::new(common.verbose > 0);
    let show = |event: Event<'_>| progress.show(event);
    let outcome = tokio::select! {
        outcome = execution.carry_out(session, &plan, common.expect_plan.is_some(), &show) => Some(outcome),
        Ok(()) = tokio::signal::ctrl_c(), if !plan.is_empty() => None,
    };
    drop(progress);
    Ok(report(&plan, &outcome.unwrap_or_else(|| interrupted()), began, common))
}

/// Ends as the signal would have, without waiting for any host.
fn interrupted() -> ! {
    const KILLED_BY_SIGINT: i32 = 130;
    output::warning(
        &Diagnostic::new("interrupted, so members may be stopped").hint("run the same command again to finish"),
    );
    std::process::exit(KILLED_BY_SIGINT)
}

fn report(shown: &Plan, outcome: &Outcome, began: Instant, common: &Common) -> Exit {
    let warnings = outcome.plan.iter().flat_map(|last| &last.warnings);
    warnings.filter(|warning| !shown.warnings.contains(warning)).for_each(output::warning);
    let (error, exit) = (&outcome.error, outcome.exit());
    let changes = count(outcome.done.len(), "change");
    if common.json {
        let mut value = preview::json(shown, common.diff);
        value["done"] = outcome.done.iter().map(|(task, change)| preview::change_json(task, change, None)).collect();
        for (index, output) in &outcome.outputs {
            if let Some(done) = value["done"].get_mut(index) {
                done["output"] = output.as_str().into();
            }
        }
        value["saved"] = outcome.saved.clone().into();
        value["exit"] = (exit as u8).into();
        value["reason"] = serde_json::json!(error.as_ref().and_then(|error| error.reason));
        value["errors"] = serde_json::json!(error.iter().flat_map(|error| &error.diagnostics).collect::<Vec<_>>());
        output::json(&value);
    } else if outcome.began {
        for place in &outcome.saved {
            output::result(&format!("Saved {}\n", output::printable(place)));
        }
        let verdict = if exit == Exit::Done { style("Done:").green() } else { style("Stopped after").yellow() };
        output::result(&format!("{} {changes} in {:.1} s\n", verdict.bold(), began.elapsed().as_secs_f32()));
    }
    error.iter().for_each(output::errors);
    outcome.pause().into_iter().for_each(say_paused);
    exit
}

fn say_paused(pause: &Diagnostic) {
    output::say(&output::labelled("paused", &Style::new().for_stderr().yellow().bold(), pause));
}
