//! Moves a server's transaction counter, so that a test can cross 2^32 without spending days on it.

use std::fs;

use super::Postgres;
use super::programs::run;

/// Transaction ids are compared modulo 2^32, so after a leap of 2^31 the past would be the future.
const LONGEST_LEAP: u32 = 2_000_000_000;
/// Lower ids have special meanings.
const FIRST_XID: u32 = 3;
const XIDS_PER_SEGMENT: u32 = 1 << 20;
const SEGMENT_BYTES: usize = 256 * 1024;

impl Postgres {
    /// Restarts the server so that its next transaction id is `epoch * 2^32 + xid`, with all data
    /// kept. `xid` is at least 3. Autovacuum may use up a few ids at any time.
    pub fn set_next_xid(&mut self, epoch: u32, xid: u32) {
        assert!(xid >= FIRST_XID, "transaction ids start at {FIRST_XID}, but {xid} was given");
        // An open transaction would keep rows from being frozen.
        self.restart();
        self.administer("ALTER DATABASE template0 ALLOW_CONNECTIONS true");
        self.freeze();
        let next = self.administer("SELECT pg_snapshot_xmax(pg_current_snapshot())::xid");
        let mut next: u32 = next.parse().expect("a transaction id");
        loop {
            next = next.wrapping_add(xid.wrapping_sub(next).min(LONGEST_LEAP)).max(FIRST_XID);
            self.leap(epoch, next);
            if next == xid {
                return;
            }
        }
    }

    fn leap(&mut self, epoch: u32, xid: u32) {
        self.stop();
        run(self.file_tool("pg_resetwal").args(["-e", &epoch.to_string(), "-x", &xid.to_string(), "data"]));
        // The server does not start without the part of the commit log that holds the next id.
        let segment = format!("data/pg_xact/{:04X}", xid / XIDS_PER_SEGMENT);
        let mut commits = fs::read(self.sandbox.path(&segment)).unwrap_or_default();
        commits.resize(SEGMENT_BYTES, 0);
        self.sandbox.write(&segment, commits);
        self.restart();
        self.freeze();
    }

    /// Frozen rows are in the past of every transaction, wherever the counter goes.
    fn freeze(&self) {
        run(self.tool("vacuumdb").args(["--all", "--freeze", "--quiet"]));
    }
}
