//! Finds out from a member's log why it failed.

/// The lines of a journal that are most likely to say what went wrong.
pub fn telling_lines(journal: &str) -> Vec<String> {
    const LINES: usize = 12;
    let routine = |line: &&str| line.starts_with(r#"{"level":"info""#) || line.starts_with(['\t', ' ']);
    let mut lines: Vec<&str> = journal.lines().filter(|line| !routine(line)).collect();
    if lines.is_empty() {
        lines = journal.lines().collect();
    }
    // A panic's reason stands above its long stack trace.
    let openings = ["panic:", r#"{"level":"panic""#, "unexpected fault address", "fatal error:"];
    let panic = lines.iter().position(|line| openings.iter().any(|opening| line.starts_with(opening)));
    let first = panic.unwrap_or(lines.len().saturating_sub(LINES));
    let shorten = |line: &str| line.split(r#","stacktrace""#).next().unwrap_or(line).chars().take(400).collect();
    lines.into_iter().skip(first).take(LINES).map(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_shown_from_the_log_line_that_gives_its_cause() {
        let cause = r#"{"level":"panic","msg":"failed to open database","error":"no space left on device""#;
        let journal = format!("earlier\n{cause},\"stacktrace\":\"x\"}}\npanic: failed\n{}", "frame\n".repeat(40));
        assert_eq!(telling_lines(&journal)[..2], [cause, "panic: failed"]);
    }
}
