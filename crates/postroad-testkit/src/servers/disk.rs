//! A small disk that a test can fill: a file system in memory, in a mount namespace that ends with the test.

use std::path::PathBuf;
use std::process::Child;

use super::programs;
use super::sandbox::Sandbox;

const MOUNT: &str =
    "mkdir disk && mount -t tmpfs -o size=64m,mode=700 none disk && echo mounted && exec sleep 86400";

#[derive(Debug)]
pub struct SmallDisk {
    holder: Child,
    sandbox: Sandbox,
}

impl SmallDisk {
    /// `None` where a user may make no namespace.
    pub fn new() -> Option<Self> {
        let sandbox = Sandbox::new();
        let unshare = |script: &str| {
            let mut command = sandbox.command("unshare");
            command.args(["--user", "--map-root-user", "--mount", "sh", "-c", script]);
            command
        };
        if !unshare("mount -t tmpfs none .").output().is_ok_and(|output| output.status.success()) {
            programs::skip("an `unshare` that can mount", "PATH")?;
        }
        let holder = sandbox.serve(|| unshare(MOUNT), |_| sandbox.read("log").contains("mounted"));
        Some(Self { holder, sandbox })
    }

    /// Where the servers' user finds it, from outside its namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/root{}", self.holder.id(), self.sandbox.path("disk").display()).into()
    }

    pub fn fill(&self) {
        // Only its own user can make a file there.
        let mut command = self.sandbox.command("cp");
        let output =
            command.arg("/dev/zero").arg(self.path().join("ballast")).output().expect("cannot run cp");
        assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{output:?}");
    }

    pub fn free(&self) {
        programs::run(self.sandbox.command("rm").arg(self.path().join("ballast")));
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
