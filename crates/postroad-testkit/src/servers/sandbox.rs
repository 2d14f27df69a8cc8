//! A temporary folder and the processes that work in it, none of which outlives the test process.
//!
//! Destructors do not run for statics or after `kill -9`, so the cleaning is left to a watchdog that
//! waits for a pipe from us to close. The pipe is close-on-exec, so no other child keeps it open.
//! The watchdog leads a process group of its own, which keeps Ctrl-C away from it, and every command
//! joins that group before it starts, so there is no moment at which one could be missed.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::programs::{self, run};

/// PostgreSQL gets time to quit, because if killed it would leave its shared memory behind.
const WATCHDOG: &str = r#"
trap '' TERM QUIT HUP
read -r _
kill -s TERM -- -$$
tries=0
while [ -e "$1/data/postmaster.pid" ] && [ $((tries += 1)) -le 200 ]; do
    kill -s QUIT -- -$$
    sleep 0.05
done
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
kill -s KILL -- -$$
"#;

/// The user and group to run as when we are root, which the servers refuse. Not `postgres`: anyone
/// on the machine can be superuser of a test server, and that account may own real databases.
static NOBODY: LazyLock<Option<(u32, u32)>> = LazyLock::new(|| {
    let id = |arguments: &[&str]| run(Command::new("id").args(arguments)).parse().expect("a numeric id");
    (id(&["-u"]) == 0).then(|| (id(&["-u", "nobody"]), id(&["-g", "nobody"])))
});

pub(super) fn is_root() -> bool {
    NOBODY.is_some()
}

#[derive(Debug)]
pub(super) struct Sandbox {
    folder: PathBuf,
    watchdog: Child,
}

impl Sandbox {
    pub(super) fn new() -> Self {
        // Root's own temporary folder may be closed to other users.
        let parent = if NOBODY.is_some() { "/tmp".into() } else { env::temp_dir() };
        let folder = tempfile::Builder::new().prefix("postroad-server-").tempdir_in(parent);
        let folder = folder.expect("cannot make a temporary folder");
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG, "postroad-watchdog"])
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("cannot start sh");
        hand_over(folder.path());
        Self { folder: folder.keep(), watchdog }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub(super) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).expect("cannot write in the server's folder");
        hand_over(&self.path(name));
    }

    /// A command that runs in the folder, as its owner, and ends with it.
    pub(super) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.own_command(program);
        if let Some((user, group)) = *NOBODY {
            command.uid(user).gid(group);
        }
        command
    }

    /// The same as this process's user, for a program that the folder's owner may be unable to reach.
    pub(super) fn own_command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = programs::command(program.as_ref());
        command.current_dir(&self.folder).env("HOME", &self.folder).stdin(Stdio::null());
        command.process_group(self.watchdog.id().cast_signed());
        command
    }

    /// Starts a server, writing to the file `log`, and waits until it is `ready`. It is started
    /// again, from a new `command`, for as long as its port is taken.
    ///
    /// `ready` must not judge by connecting, since whoever took the port might answer.
    pub(super) fn serve(
        &self,
        mut command: impl FnMut() -> Command,
        ready: impl Fn(&Child) -> bool,
    ) -> Child {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            let log = File::create(self.path("log")).expect("cannot make the server's log");
            let mut command = command();
            command.stdout(log.try_clone().expect("cannot share the server's log")).stderr(log);
            let mut server =
                command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
            while server.try_wait().expect("cannot wait for the server").is_none() {
                if ready(&server) {
                    return server;
                }
                assert!(Instant::now() < deadline, "{command:?} is not ready:\n{}", self.read("log"));
                thread::sleep(Duration::from_millis(10));
            }
            let log = self.read("log");
            let port_taken = log.contains("Address already in use") || log.contains("Address in use");
            assert!(port_taken && Instant::now() < deadline, "{command:?} failed:\n{log}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.watchdog.wait();
    }
}

fn hand_over(path: &Path) {
    if let Some((user, group)) = *NOBODY {
        chown(path, Some(user), Some(group)).expect("cannot give a file to the server's user");
    }
}
