//! How a command line chooses a snapshot.

use super::is_latest;
use crate::host::record::Latest;
use crate::moment::Moment;

#[derive(Clone, Debug)]
pub enum Wanted {
    /// Any form of `SNAPSHOT`, `latest` among them.
    Named(String),
    /// `--at`: the newest backup before then.
    At(Moment),
}

impl Wanted {
    /// Empty for a time.
    pub fn name(&self) -> &str {
        if let Self::Named(text) = self { text } else { "" }
    }

    pub fn moment(&self) -> Option<&Moment> {
        if let Self::At(moment) = self { Some(moment) } else { None }
    }

    /// Whether the same words may mean another backup later.
    pub fn can_move(&self) -> bool {
        self.moment().is_some() || is_latest(self.name())
    }

    /// Whether it asks for what the command that made that choice did.
    pub fn repeats(&self, earlier: &Latest) -> bool {
        self.can_move() && earlier.at.as_ref().and_then(|words| words.parse().ok()).as_ref() == self.moment()
    }

    /// For a message.
    pub fn quoted(&self) -> String {
        self.moment().map_or_else(|| format!("`{}`", self.name()), |moment| format!("`--at {moment}`"))
    }
}
