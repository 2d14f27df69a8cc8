//! An election of a test's own, and a clock that jumps.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use postroad::faults;
use postroad_elections::{Candidate, Election, Tally, memory};
use postroad_testkit::servers::{ElectionKind, ElectionServer};

/// So long that only [`pass`] makes it go by.
pub const TIMEOUT: Duration = Duration::from_secs(3600);

/// Makes a module for each test, which runs it on each of the servers.
macro_rules! on_servers {
    ($($test:ident)*) => {$(
        mod $test {
            use postroad_testkit::servers::ElectionKind;

            super::on_servers!(@each $test: redis Redis, kubernetes Kubernetes, consul Consul, mongodb MongoDb);
        }
    )*};
    (@each $test:ident: $($name:ident $kind:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            super::$test(ElectionKind::$kind).await;
        }
    )*};
}
pub(super) use on_servers;

pub struct Rig {
    /// None in memory.
    pub server: Option<&'static ElectionServer>,
    pub url: String,
    pub app: String,
}

impl Rig {
    pub fn memory() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let app = format!("app-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        Self { server: None, url: "memory://conformance".to_owned(), app }
    }

    pub fn on(kind: ElectionKind) -> Option<Self> {
        let server = ElectionServer::shared(kind)?;
        Some(Self { server: Some(server), url: server.url(), ..Self::memory() })
    }

    pub fn election(&self) -> Election {
        Election::open(&self.url, &self.app).unwrap()
    }

    /// All have one name, which must not confuse them.
    pub fn candidates<const N: usize>(&self) -> [Candidate; N] {
        std::array::from_fn(|_| self.election().candidate("node", TIMEOUT))
    }

    pub fn overwrite(&self, text: Option<&str>) {
        match self.server {
            Some(server) => server.overwrite(&self.app, text),
            None => memory::overwrite("conformance", &self.app, text),
        }
    }
}

pub fn won(token: i64) -> Tally {
    Tally { won: true, token }
}

pub fn lost(token: i64) -> Tally {
    Tally { won: false, token }
}

pub async fn claim(candidate: &mut Candidate) -> Tally {
    candidate.claim(0).await.unwrap()
}

/// Moves the clock on, and lets it run again so that a real server has time to answer.
pub async fn pass(duration: Duration) {
    tokio::time::pause();
    tokio::time::advance(duration).await;
    tokio::time::resume();
}

/// The message of an error that must be `election-unavailable`, and have no secret even in its causes.
#[track_caller]
pub fn unavailable(outcome: Result<impl Debug, postroad::Error>) -> String {
    let error = outcome.unwrap_err();
    assert!(error.is(faults::ELECTION_UNAVAILABLE), "{error}");
    for cause in std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()) {
        assert!(!format!("{cause} {cause:?}").contains(&ElectionServer::SECRET[..8]), "{cause:?}");
    }
    error.to_string()
}
