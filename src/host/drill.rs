//! What the members remember of restore drills: a line for the last good one, and one for a later failure.

use super::backup::is_in_future;
use super::paths::STATE_DIR;
use crate::spec::Kind;
use crate::units::Timestamp;

pub fn record_path(kind: &Kind) -> String {
    format!("{STATE_DIR}/{}.drills", kind.name)
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Drill {
    pub time: Timestamp,
    /// The snapshot's file name.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Drills {
    pub last_good: Option<Drill>,
    /// Only if it came after the last good one.
    pub last_failed: Option<Drill>,
}

impl Drills {
    /// From the files of all members, some of which may have missed a drill.
    pub fn read<'a>(texts: impl IntoIterator<Item = &'a str>, now: Timestamp) -> Self {
        let line = |line: &str| {
            let [outcome @ ("good" | "failed"), time, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((outcome == "good", Drill { time: time.parse().ok()?, name: name.to_owned() }))
        };
        let mut all: Vec<(bool, Drill)> = texts.into_iter().flat_map(str::lines).filter_map(line).collect();
        all.retain(|(_, drill)| !is_in_future(drill.time, now));
        all.sort_by_key(|(_, drill)| drill.time);
        all.into_iter().fold(Self::default(), |drills, (is_good, drill)| drills.after(is_good, drill))
    }

    pub fn after(self, is_good: bool, drill: Drill) -> Self {
        if is_good {
            Self { last_good: Some(drill), last_failed: None }
        } else {
            Self { last_failed: Some(drill), ..self }
        }
    }

    pub fn text(&self) -> String {
        let line = |(outcome, drill): (&str, &Option<Drill>)| {
            drill
                .as_ref()
                .map(|Drill { time, name }| format!("{outcome} {time} {}\n", name.replace(char::is_control, "?")))
        };
        [("good", &self.last_good), ("failed", &self.last_failed)].into_iter().filter_map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_shown_until_a_later_drill_succeeds() {
        let drills = Drills::read(
            ["good 1 a.db\nfailed 2 b.db\n", "good 3 c d.db\nfailed 4 e.db\nnoise", "good x y\ngood 9999 f.db"],
            5,
        );
        assert_eq!(drills.text(), "good 3 c d.db\nfailed 4 e.db\n");
        assert_eq!(drills.after(true, Drill { time: 5, name: "f\n".into() }).text(), "good 5 f?\n");
    }
}
