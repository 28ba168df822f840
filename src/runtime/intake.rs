//! How much a member that is not ready has taken in, which tells a slow start from a stuck one.

/// Counters that rise while a member gets somewhere. Neither rises much for one that only tries again and again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Intake {
    /// Over its peer connections that are open now.
    pub received: u64,
    /// To its disk, where the filesystem counts that.
    pub written: u64,
}

/// Reads a process's `/proc/PID/io`, and what `ss --info` says about its peer connections.
pub fn read(reply: &str) -> Intake {
    /// More than a TLS handshake takes, so that connections which fail at once do not count.
    const HANDSHAKE: u64 = 32 << 10;
    let connections = reply.split_whitespace().filter_map(|word| word.strip_prefix("bytes_received:")?.parse().ok());
    Intake {
        received: connections.filter(|bytes| *bytes > HANDSHAKE).fold(0, u64::saturating_add),
        written: reply.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok()).unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshakes_and_cancelled_writes_are_no_intake() {
        let reply =
            "cancelled_write_bytes: 9\nwrite_bytes: 4096\n0 0 a b\n\t bytes_received:2100 x\n\t bytes_received:90000\n";
        assert_eq!(read(reply), Intake { received: 90_000, written: 4096 });
    }
}
