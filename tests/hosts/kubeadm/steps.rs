//! Steps that share one costly cluster, and pass or fail each on its own.
//!
//! A step that fails may leave anything behind. So the next gets a new cluster, on which what it needs is done again.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

struct Step<C> {
    name: &'static str,
    work: Box<dyn Fn(&mut C)>,
    /// Earlier steps whose effects it relies on, and those that they rely on.
    needs: Vec<&'static str>,
}

#[must_use]
pub struct Steps<C> {
    label: &'static str,
    build: fn() -> C,
    print: fn(&str),
    steps: Vec<Step<C>>,
    needed_by_all: Vec<&'static str>,
}

fn name_of<F>(function: &F) -> &'static str {
    std::any::type_name_of_val(function).rsplit("::").next().unwrap()
}

/// Past the test runner, which would hide it until the test has failed.
fn print(line: &str) {
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

impl<C> Steps<C> {
    pub fn on(label: &'static str, build: fn() -> C) -> Self {
        Self { label, build, print, steps: Vec::new(), needed_by_all: Vec::new() }
    }

    pub fn step(mut self, work: impl Fn(&mut C) + 'static) -> Self {
        self.steps.push(Step { name: name_of(&work), work: Box::new(work), needs: self.needed_by_all.clone() });
        self
    }

    /// A step that all later ones need.
    pub fn basis(self, work: impl Fn(&mut C) + 'static) -> Self {
        let name = name_of(&work);
        let mut steps = self.step(work);
        steps.needed_by_all.push(name);
        steps
    }

    /// Says of the last step that it needs this earlier one.
    pub fn needing(mut self, earlier: impl Fn(&mut C)) -> Self {
        let earlier = self.steps.iter().find(|step| step.name == name_of(&earlier)).expect("no such earlier step");
        let needs = [&earlier.needs[..], &[earlier.name]].concat();
        self.steps.last_mut().unwrap().needs.extend(needs);
        self
    }

    /// Fails at the end unless every step has passed.
    #[track_caller]
    pub fn run(self) {
        let failures = self.failures();
        assert!(
            failures.is_empty(),
            "{} of {} steps did not pass:\n{}",
            failures.len(),
            self.steps.len(),
            failures.join("\n")
        );
    }

    fn failures(&self) -> Vec<String> {
        let (mut failures, mut passed) = (Vec::new(), Vec::new());
        // With the steps that have been done on it.
        let mut shared: Option<(C, Vec<&str>)> = None;
        for step in &self.steps {
            if let Some(need) = step.needs.iter().find(|need| !passed.contains(*need)) {
                self.report(step.name, &format!("not run, since it needs {need}"));
                failures.push(format!("{}: not run, since it needs {need}", step.name));
                continue;
            }
            let (cluster, done) = shared.take().unwrap_or_else(|| (self.start(), Vec::new()));
            let began = Instant::now();
            // The cluster is moved in, so a failure drops it, which prints its logs.
            match catch_unwind(AssertUnwindSafe(|| self.take(step, cluster, done))) {
                Ok(after) => {
                    self.report(step.name, &format!("ok in {} s", began.elapsed().as_secs()));
                    shared = Some(after);
                    passed.push(step.name);
                }
                Err(panic) => {
                    self.report(step.name, &format!("FAILED after {} s", began.elapsed().as_secs()));
                    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    let first_line = message.and_then(|message| message.lines().next()).unwrap_or_default();
                    failures.push(format!("{}: {first_line}", step.name));
                }
            }
        }
        failures
    }

    fn start(&self) -> C {
        let began = Instant::now();
        let cluster = (self.build)();
        self.report("a new cluster", &format!("up in {} s", began.elapsed().as_secs()));
        cluster
    }

    fn take(&self, step: &Step<C>, mut cluster: C, mut done: Vec<&'static str>) -> (C, Vec<&'static str>) {
        for earlier in self.steps.iter().filter(|earlier| step.needs.contains(&earlier.name)) {
            if !done.contains(&earlier.name) {
                self.report(earlier.name, &format!("again, for {}", step.name));
                (earlier.work)(&mut cluster);
                done.push(earlier.name);
            }
        }
        (step.work)(&mut cluster);
        done.push(step.name);
        (cluster, done)
    }

    fn report(&self, name: &str, outcome: &str) {
        (self.print)(&format!("{} {name}: {outcome}\n", self.label));
    }
}

#[test]
fn a_failure_holds_back_only_the_steps_that_need_it() {
    fn adopt(cluster: &mut String) {
        *cluster += "adopted, ";
    }
    fn change(cluster: &mut String) {
        *cluster += "changed, ";
    }
    fn restart(cluster: &mut String) {
        *cluster += "restarted, ";
    }
    fn wreck(cluster: &mut String) {
        panic!("{cluster}wrecked");
    }
    fn look(cluster: &mut String) {
        panic!("{cluster}seen");
    }
    let steps = Steps { print: |_| (), ..Steps::on("example", String::new) }
        .basis(adopt)
        .step(change)
        .step(restart)
        .step(wreck);
    assert_eq!(
        steps.step(String::clear).needing(wreck).step(look).needing(change).failures(),
        [
            "wreck: adopted, changed, restarted, wrecked",
            "clear: not run, since it needs wreck",
            "look: adopted, changed, seen"
        ]
    );
}
