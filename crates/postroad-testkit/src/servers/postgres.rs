//! A throwaway PostgreSQL server.
//!
//! Whatever interrupts a server takes `&mut self`, so that no test can do it to the shared one.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::ports::Port;
use super::programs::{self, run};
use super::sandbox::Sandbox;
use super::tls;

/// Commits are durable by default. The last two let a standby pick up after its primary's crash.
const SETTINGS: &str = "
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
max_connections = 300
wal_keep_size = 64MB
wal_retrieve_retry_interval = 200ms
";

const ACCESS: &str = "
host all,replication postgres 127.0.0.1/32 trust
host all,replication all      127.0.0.1/32 scram-sha-256
";

/// A PostgreSQL server that lets in `postgres` without a password, and other roles only with one.
#[derive(Debug)]
pub struct Postgres {
    bin: PathBuf,
    server: Option<Child>,
    pub(super) sandbox: Sandbox,
    port: Port,
}

impl Postgres {
    /// The one server for all tests of this process that need only a database of their own.
    pub fn shared() -> Option<&'static Self> {
        static SHARED: OnceLock<Postgres> = OnceLock::new();
        if let Some(shared) = SHARED.get() {
            return Some(shared);
        }
        // Outside the cell, so that every test that is skipped says so.
        let bin = programs::postgres()?;
        Some(SHARED.get_or_init(|| {
            let sandbox = fresh_cluster(&bin);
            // A visit a minute to each of the hundreds of databases that tests leave behind would take a quarter of a core.
            sandbox.write("data/postgresql.auto.conf", "autovacuum_naptime = 1h\n");
            Self::boot(sandbox, bin)
        }))
    }

    /// A server of the test's own.
    pub fn start() -> Option<Self> {
        let bin = programs::postgres()?;
        Some(Self::boot(fresh_cluster(&bin), bin))
    }

    /// A server of the test's own, of the newest supported version.
    pub fn newest() -> Option<Self> {
        let bin = programs::newest_postgres()?;
        Some(Self::boot(fresh_cluster(&bin), bin))
    }

    /// A server that accepts only TLS, as `localhost` and `127.0.0.1`. See [`Self::ca_file`].
    pub fn start_with_tls() -> Option<Self> {
        let (bin, openssl) = (programs::postgres()?, programs::openssl()?);
        let sandbox = fresh_cluster(&bin);
        tls::certify(&sandbox, &openssl);
        sandbox.write("data/postgresql.auto.conf", "ssl = on\n");
        sandbox.write("data/pg_hba.conf", ACCESS.replace("host ", "hostssl "));
        Some(Self::boot(sandbox, bin))
    }

    /// A server that also listens on a Unix socket, in the folder that is returned.
    pub fn start_with_socket() -> Option<(Self, PathBuf)> {
        let bin = programs::postgres()?;
        let sandbox = fresh_cluster(&bin);
        let folder = sandbox.path("data");
        sandbox.write(
            "data/postgresql.auto.conf",
            format!("unix_socket_directories = '{}'\n", folder.display()),
        );
        sandbox.write("data/pg_hba.conf", format!("local all postgres trust{ACCESS}"));
        Some((Self::boot(sandbox, bin), folder))
    }

    /// The certificate of the authority that vouches for a server from [`Self::start_with_tls`].
    pub fn ca_file(&self) -> PathBuf {
        self.sandbox.path(tls::CA_FILE)
    }

    /// The loopback port, which stays the same through restarts.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Creates an empty database, and returns its URL.
    pub fn database(&self) -> String {
        // One count for all servers, because a promoted standby has its primary's databases.
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let name = format!("test_{}", COUNT.fetch_add(1, Ordering::Relaxed));
        self.administer(&format!("CREATE DATABASE {name} TEMPLATE template0"));
        self.url(&name)
    }

    /// The URL of a database that exists already, such as the copy that a standby has.
    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port())
    }

    /// Runs `sql` as a script, and returns a line for each row, with `|` between the columns.
    /// Panics at the first error.
    #[track_caller]
    pub fn psql(&self, url: &str, sql: &str) -> String {
        // As an argument it would be limited in size, and run as one transaction.
        let mut script = tempfile::tempfile().expect("cannot make a temporary file");
        script.write_all(sql.as_bytes()).and_then(|()| script.rewind()).expect("cannot write the script");
        run(self.tool("psql").args(["-XAtqw", "-v", "ON_ERROR_STOP=1", "-d", url]).stdin(script))
    }

    /// A client program of this server's version, such as `pg_dump`. Unless given another address,
    /// it connects to this server as `postgres`.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = programs::command(&self.bin.join(name));
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port().to_string()).env("PGUSER", "postgres");
        command
    }

    /// Shuts down cleanly, without waiting for clients to leave.
    pub fn stop(&mut self) {
        self.end("INT");
    }

    /// Stops without a checkpoint, so that the next start has to recover.
    pub fn crash(&mut self) {
        self.end("QUIT");
    }

    /// Stops the server if it runs, starts it on the same port, and waits until it is ready.
    pub fn restart(&mut self) {
        self.stop();
        self.server = Some(serve(&self.sandbox, &self.bin, || self.port()));
    }

    /// A read-only replica, which is streaming from this server by the time it is returned.
    /// Replication is asynchronous.
    pub fn standby(&self) -> Self {
        let sandbox = Sandbox::new();
        run(sandbox
            .command(self.bin.join("pg_basebackup"))
            .args(["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"])
            .args(["--dbname", &self.url("postgres")]));
        let standby = Self::boot(sandbox, self.bin.clone());
        let deadline = Instant::now() + Duration::from_secs(60);
        while standby.administer("SELECT status FROM pg_stat_wal_receiver") != "streaming" {
            assert!(Instant::now() < deadline, "the standby does not stream:\n{}", standby.log());
            thread::sleep(Duration::from_millis(20));
        }
        standby
    }

    /// Makes a standby a primary, and waits until it takes writes. The old primary is left alone.
    pub fn promote(&self) {
        assert_eq!(self.administer("SELECT pg_promote()"), "t", "not promoted:\n{}", self.log());
    }

    /// What the server has logged since it last started.
    pub fn log(&self) -> String {
        self.sandbox.read("log")
    }

    #[track_caller]
    pub(super) fn administer(&self, sql: &str) -> String {
        self.psql(&self.url("postgres"), sql)
    }

    /// A program that works on the server's files, which only their owner may do.
    pub(super) fn file_tool(&self, name: &str) -> Command {
        self.sandbox.command(self.bin.join(name))
    }

    fn boot(sandbox: Sandbox, bin: PathBuf) -> Self {
        let mut port = None;
        let server = serve(&sandbox, &bin, || port.insert(Port::reserve()).number);
        Self { bin, server: Some(server), sandbox, port: port.expect("a server that runs has a port") }
    }

    fn end(&mut self, signal: &str) {
        if let Some(mut server) = self.server.take() {
            // The shell's `kill`, because slim systems lack the program.
            run(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", server.id())]));
            server.wait().expect("cannot wait for PostgreSQL");
        }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

fn serve(sandbox: &Sandbox, bin: &Path, mut port: impl FnMut() -> u16) -> Child {
    let command = || {
        let mut command = sandbox.command(bin.join("postgres"));
        command.args(["-D", "data", "-p", &port().to_string()]);
        command
    };
    sandbox.serve(command, |server| {
        let status = sandbox.read("data/postmaster.pid");
        status.starts_with(&format!("{}\n", server.id())) && status.trim_end().ends_with("\nready")
    })
}

/// A sandbox with an empty cluster in `data`. Copying one is several times quicker than `initdb`.
fn fresh_cluster(bin: &Path) -> Sandbox {
    static TEMPLATES: Mutex<BTreeMap<PathBuf, Sandbox>> = Mutex::new(BTreeMap::new());
    let template = TEMPLATES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(bin.to_owned())
        .or_insert_with(|| initdb(bin))
        .path("data");
    let sandbox = Sandbox::new();
    run(sandbox.command("cp").arg("-Rp").arg(template).arg("data"));
    sandbox
}

fn initdb(bin: &Path) -> Sandbox {
    let sandbox = Sandbox::new();
    let options = ["--pgdata=data", "--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync"];
    run(sandbox.command(bin.join("initdb")).args(options));
    sandbox.write("data/postgresql.conf", sandbox.read("data/postgresql.conf") + SETTINGS);
    sandbox.write("data/pg_hba.conf", ACCESS);
    sandbox
}
