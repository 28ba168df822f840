//! One command line, carried out as the program does it, and what came of it.

use std::fmt;
use std::sync::Mutex;

use etcdform::cli::embedded::Invocation;
use etcdform::cli::preview::{self, Depth};
use etcdform::engine::Event;
use etcdform::run::{Error, Exit};
use serde_json::{Value, json};

use super::link::Network;
use super::mirror;
use super::stage::{Call, Stage};

#[derive(Default)]
pub struct Run {
    /// `None` if it was killed.
    pub exit: Option<u8>,
    /// What `--json --diff` prints, with every warning under `warnings` and any pause under `pause`.
    pub json: Value,
    /// The preview: as asked for in a dry run, and otherwise as `--diff` prints it.
    pub text: String,
    /// What it reported while it worked, as `HOST: TEXT`.
    pub progress: Vec<String>,
    pub calls: Vec<Call>,
    /// The hooks whose moment never came.
    pub unfired: Vec<String>,
}

/// Killing the run drops it, with all its tasks.
pub fn execute(line: &str, inventory: &str, stage: impl FnOnce() -> Stage) -> (Run, Stage) {
    let file = tempfile::Builder::new().suffix(".ini").tempfile().unwrap();
    std::fs::write(&file, inventory).unwrap();
    let arguments: Vec<String> =
        line.split(' ').chain(["-i", file.path().to_str().unwrap()]).map(str::to_owned).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut run = Run { json: json!({}), ..Run::default() };
    let mut stage = runtime.block_on(async {
        let network = Network::new(stage());
        let exit = tokio::select! {
            biased;
            () = network.until_killed() => None,
            exit = Box::pin(run.carry_out(&arguments, &network)) => Some(exit),
        };
        run.exit = exit.map(|exit| exit.unwrap_or_else(|error| run.note_error(&error)) as u8);
        network.stage().take()
    });
    stage.world.hosts.values_mut().for_each(|host| host.cut_links());
    run.calls = std::mem::take(&mut stage.calls);
    run.unfired = stage.hooks.iter().map(|(when, _)| format!("{when:?}")).collect();
    (run, stage)
}

impl Run {
    async fn carry_out(&mut self, arguments: &[String], network: &Network) -> Result<Exit, Error> {
        let mut invocation = Invocation::new(arguments, Box::new(network.clone()), mirror::folder())?;
        if arguments[0] == "status" {
            self.json = invocation.status().await?;
            return Ok(if self.json["healthy"] == true { Exit::Done } else { Exit::Attention });
        }
        let nonce = format!("abcdef{:06x}", network.stage().world.serial());
        let (mut execution, is_dry) = (invocation.execution(nonce)?, arguments.iter().any(|word| word == "--dry-run"));
        let is_folded = is_dry && !arguments.iter().any(|word| word == "--diff");
        let plan = execution.preview(&mut invocation.session, !is_dry).await?;
        (self.json, self.text) =
            (preview::json(&plan, true), preview::text(&plan, if is_folded { Depth::Folded } else { Depth::Diffs }));
        if is_dry {
            return Ok(if plan.left_undone.is_empty() { Exit::Done } else { Exit::Failed });
        }
        network.stage().previewed();
        let reported = Mutex::new(&mut *self);
        let show = |event: Event<'_>| match event {
            Event::Progress(change, text) => reported.lock().unwrap().progress.push(format!("{}: {text}", change.host)),
            Event::Warning(warning) => reported.lock().unwrap().note_warning(json!(warning)),
            _ => {}
        };
        let outcome = execution.carry_out(&mut invocation.session, &plan, false, &show).await;
        outcome.plan.iter().flat_map(|last| &last.warnings).for_each(|warning| self.note_warning(json!(warning)));
        self.json["done"] =
            outcome.done.iter().map(|(task, change)| preview::change_json(task, change, None)).collect();
        (self.json["pause"], self.json["errors"]) = (json!(outcome.pause()), json!([]));
        Ok(outcome.error.as_ref().map_or(outcome.exit(), |error| self.note_error(error)))
    }

    fn note_error(&mut self, error: &Error) -> Exit {
        (self.json["reason"], self.json["errors"]) = (json!(error.reason), json!(error.diagnostics));
        error.exit
    }

    fn note_warning(&mut self, warning: Value) {
        if !self.list("warnings").contains(&warning) {
            self.json["warnings"].as_array_mut().unwrap().push(warning);
        }
    }

    pub fn list(&self, field: &str) -> &[Value] {
        self.json[field].as_array().map_or(&[], Vec::as_slice)
    }

    /// Those of the preview.
    pub fn changes(&self) -> &[Value] {
        self.list("changes")
    }

    pub fn done(&self) -> &[Value] {
        self.list("done")
    }

    /// Why it was refused, or nothing.
    pub fn reason(&self) -> &str {
        self.json["reason"].as_str().unwrap_or_default()
    }

    /// The most pressing first.
    fn diagnostics(&self) -> impl Iterator<Item = (&str, &Value)> {
        let labelled = |field| self.list(field).iter().map(move |diagnostic| (field, diagnostic));
        let pause = self.json.get("pause").filter(|pause| !pause.is_null()).map(|pause| ("pause", pause));
        let of_clusters = self.list("clusters").iter().filter_map(|cluster| cluster["findings"].as_array()).flatten();
        let others = ["errors", "warnings", "notes", "findings"].into_iter().flat_map(labelled);
        pause.into_iter().chain(others).chain(of_clusters.map(|finding| ("findings", finding)))
    }

    pub fn hints(&self) -> impl Iterator<Item = &str> {
        self.diagnostics().filter_map(|(_, diagnostic)| diagnostic["hint"].as_str())
    }

    /// Whether an error, a warning or a note holds this text, in its message, its details or its hint.
    pub fn says(&self, text: &str) -> bool {
        self.diagnostics().any(|(_, diagnostic)| diagnostic.to_string().contains(text))
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let telling = self.calls.iter().filter(|call| call.is_turning_point());
        let mut steps: Vec<String> =
            telling.map(|call| format!("{}: {} {}", call.host, call.name, call.subject())).collect();
        steps.dedup();
        steps.iter().try_for_each(|step| writeln!(f, "  {step}"))?;
        for (label, diagnostic) in self.diagnostics() {
            writeln!(f, "  {label}: {} {} {}", diagnostic["message"], diagnostic["details"], diagnostic["hint"])?;
        }
        let exit = self.exit.map_or("killed".to_owned(), |exit| format!("exit {exit}"));
        write!(f, "  {exit} {} after {} of {} changes", self.reason(), self.done().len(), self.changes().len())
    }
}
