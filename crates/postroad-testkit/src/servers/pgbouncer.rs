//! A throwaway PgBouncer in transaction mode.
//!
//! It is not tuned to suit us: users meet it with its defaults, and so must the tests.

use std::process::Child;

use super::ports::{Port, redirect};
use super::sandbox::Sandbox;
use super::{Postgres, programs};

/// The same rules as the server's. Other roles' passwords are looked up there.
const ACCESS: &str = "\
host all postgres 127.0.0.1/32 trust
host all all      127.0.0.1/32 scram-sha-256
";

/// A pooler for all databases of one server, with 10 server connections a database and role.
#[derive(Debug)]
pub struct PgBouncer {
    server: Child,
    _sandbox: Sandbox,
    port: Port,
}

impl PgBouncer {
    /// Starts one in front of `postgres`.
    pub fn start(postgres: &Postgres) -> Option<Self> {
        let program = programs::pgbouncer()?;
        let sandbox = Sandbox::new();
        sandbox.write("users", "\"postgres\" \"\"\n");
        sandbox.write("access", ACCESS);
        let mut port = None;
        let command = || {
            sandbox.write("pgbouncer.ini", settings(postgres.port(), port.insert(Port::reserve()).number));
            let mut command = sandbox.command(&program);
            command.arg("pgbouncer.ini");
            command
        };
        let server = sandbox.serve(command, |_| sandbox.read("log").contains("process up"));
        Some(Self { server, _sandbox: sandbox, port: port.expect("a server that runs has a port") })
    }

    /// The loopback port.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The URL that reaches the database of `direct_url` through the pooler.
    pub fn url(&self, direct_url: &str) -> String {
        redirect(direct_url, self.port())
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn settings(target: u16, port: u16) -> String {
    format!(
        "[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
pool_mode = transaction
default_pool_size = 10
auth_type = hba
auth_hba_file = access
auth_file = users
auth_user = postgres
"
    )
}
