//! Small jobs that nobody waits for: notifying other processes, watching for the end of users' transactions,
//! ending sessions that were abandoned, and closing idle connections.
//!
//! Notifications and watches only make work start sooner, so they may be dropped.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use postroad_core::store::Wake;
use postroad_core::{Error, Result, faults, lock};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::connect::Server;
use super::pool::Pool;
use crate::sql::params;

/// The pause after a notification, in which further ones are merged.
const COALESCE: Duration = Duration::from_millis(4);
/// How many such pauses a notification of nothing but events may wait. Their readers work in batches anyway.
const EVENT_PAUSES: u32 = 6;
const MOST_PENDING: usize = 4096;

type Waker = Arc<dyn Fn(Wake) + Send + Sync>;

#[derive(Default)]
pub(super) struct Requests {
    pending: Mutex<Pending>,
    arrived: Notify,
    on_commit: Mutex<Option<Waker>>,
}

#[derive(Default)]
struct Pending {
    wake: Wake,
    /// By transaction id.
    watched: BTreeMap<String, Wake>,
    abandoned: Vec<String>,
    closing: bool,
}

impl Pending {
    /// Whether nothing is left to ask the server about.
    fn is_empty(&self) -> bool {
        self.watched.is_empty() && self.abandoned.is_empty()
    }
}

impl std::fmt::Debug for Requests {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Requests")
    }
}

impl Requests {
    fn add(&self, change: impl FnOnce(&mut Pending)) {
        change(&mut lock(&self.pending));
        self.arrived.notify_one();
    }

    pub fn announce(&self, wake: Wake) {
        self.add(|pending| pending.wake = pending.wake | wake);
    }

    pub fn watch(&self, transaction: String, wake: Wake) {
        self.add(|pending| {
            if pending.watched.len() < MOST_PENDING {
                let kinds = pending.watched.entry(transaction).or_default();
                *kinds = *kinds | wake;
            }
        });
    }

    pub fn terminate(&self, session: String) {
        // It is a prefix, so an empty one would end every session.
        self.add(|Pending { abandoned, .. }| {
            abandoned.extend((abandoned.len() < MOST_PENDING && !session.is_empty()).then_some(session))
        });
    }

    pub fn on_commit(&self, wake: Waker) {
        *lock(&self.on_commit) = Some(wake);
    }
}

#[derive(Debug)]
pub(super) struct Errands {
    server: Arc<Server>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl Errands {
    pub fn start(server: &Arc<Server>, pool: &Arc<Pool>) -> Self {
        Self {
            server: server.clone(),
            task: Mutex::new(Some(tokio::spawn(run(server.clone(), pool.clone())))),
        }
    }

    /// Waits a moment for what is pending, and stops.
    pub async fn finish(&self) {
        self.server.requests.add(|pending| pending.closing = true);
        let Some(mut task) = lock(&self.task).take() else { return };
        if timeout(Duration::from_secs(2), &mut task).await.is_err() {
            task.abort();
        }
    }
}

impl Drop for Errands {
    fn drop(&mut self) {
        if let Some(task) = lock(&self.task).take() {
            task.abort();
        }
    }
}

async fn run(server: Arc<Server>, pool: Arc<Pool>) {
    tokio::select! {
        biased;
        () = serve(&server, &pool) => {}
        never = pool.keep_trimming() => match never {},
    }
}

async fn serve(server: &Server, pool: &Arc<Pool>) {
    let (requests, mut pause) = (&server.requests, Duration::from_millis(1));
    loop {
        let (closing, waiting) = {
            let pending = lock(&requests.pending);
            (pending.closing, !pending.is_empty())
        };
        if waiting && !closing {
            // Most transactions end within a millisecond or two; a long one is asked after less and less often.
            pause = match timeout(pause, requests.arrived.notified()).await {
                Ok(()) => Duration::from_millis(1),
                Err(_) => (pause * 2).min(Duration::from_millis(200)),
            };
        } else if !closing {
            requests.arrived.notified().await;
            pause = Duration::from_millis(1);
        }
        let done = match server.brake() {
            Some(_) if lock(&requests.pending).is_empty() => Ok(false),
            Some(brake) => brake.call(false, Error::trips_brake, round(server, pool)).await,
            None => round(server, pool).await,
        };
        match done {
            _ if closing => return,
            Ok(false) => {}
            Ok(true) => {
                for _ in 0..EVENT_PAUSES {
                    sleep(COALESCE).await;
                    let pending = lock(&requests.pending);
                    if pending.wake != Wake::EVENTS || !pending.is_empty() || pending.closing {
                        break;
                    }
                }
            }
            Err(_) => sleep(Duration::from_millis(250)).await,
        }
    }
}

/// Does all that is pending, and returns whether that included a notification.
async fn round(server: &Server, pool: &Arc<Pool>) -> Result<bool> {
    let requests = &server.requests;
    let (abandoned, watched) = {
        let pending = lock(&requests.pending);
        (pending.abandoned.clone(), pending.watched.keys().cloned().collect::<Vec<_>>())
    };
    if !abandoned.is_empty() {
        match pool.terminate(abandoned.iter().map(String::as_str).collect()).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => server.monitor.report("", &faults::TRANSACTIONS_NOT_ENDED.error(error.message())),
            Ok(()) => {}
        }
        lock(&requests.pending).abandoned.drain(..abandoned.len());
    }
    if !watched.is_empty() {
        let sql =
            "select x from unnest($1) as x where pg_visible_in_snapshot(x::xid8, pg_current_snapshot())";
        let ended: Vec<String> =
            pool.query(sql, params![Vec::from_iter(watched.iter().map(String::as_str))]).await?;
        let kinds =
            ended.iter().filter_map(|transaction| lock(&requests.pending).watched.remove(transaction));
        let wake = kinds.fold(Wake::NONE, |all, wake| all | wake);
        if wake != Wake::NONE {
            lock(&requests.on_commit).iter().for_each(|on_commit| on_commit(wake));
            // Nobody listens in a guest.
            requests.announce(server.brake().map_or(wake, |_| Wake::NONE));
        }
    }
    let wake = std::mem::take(&mut lock(&requests.pending).wake);
    if wake != Wake::NONE {
        let lane = wake.lane.map(|lane| lane.0.to_string()).unwrap_or_default();
        let payload = format!("{} {} {lane}", wake.bits, server.sender);
        pool.query::<Option<Vec<u8>>>("select pg_notify($1, $2)", params![&*server.channel(), &*payload])
            .await?;
    }
    Ok(wake != Wake::NONE)
}
