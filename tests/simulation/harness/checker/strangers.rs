//! A process that one of a host's users started is given nothing, and nothing of that user's is used.

use super::Violation;
use crate::harness::model::disk::parent;
use crate::harness::model::{Place, STRANGER, World};
use crate::harness::stage::Call;

/// `wrote` is false for a call that cannot change the world.
pub fn check_call(world: &World, call: &Call, wrote: bool) -> Result<(), Violation> {
    let mut strangers = world.hosts.values().filter_map(|host| host.process(STRANGER));
    let uses_its_files = strangers.any(|stranger| {
        let paths = [parent(&stranger.launch.program).to_owned(), format!("/proc/{}/", stranger.pid)];
        call.arguments.iter().any(|argument| paths.iter().any(|path| argument.contains(path)))
    });
    if uses_its_files || wrote && call.subject() == STRANGER {
        return Err(Violation::StrangerTrusted(format!("{}: {}", call.host, call.name)));
    }
    Ok(())
}

/// A connection to `place` has been given a user's name and password.
pub fn check_login(place: &Place) -> Result<(), Violation> {
    if place.unit == STRANGER { Err(Violation::StrangerTrusted(format!("{}: login", place.host))) } else { Ok(()) }
}
