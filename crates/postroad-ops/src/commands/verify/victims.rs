//! The faults, and whom they strike: each node, and the tellers' way to the database.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postroad_stores::{Scratch, StoreOptions};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;
use tokio::time::{Instant, sleep, sleep_until};

use super::proxy::{self, Proxy, State};
use super::{NODE_TIMEOUT, Result, Run, nodes};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Killed,
    Paused,
    Line(State),
}

pub(super) struct Victim {
    name: String,
    scratch: String,
    process: Option<Child>,
    proxy: Option<Proxy>,
    log: Option<File>,
}

pub(super) fn open_log(path: &Path) -> Result<File> {
    let opened = File::options().create(true).append(true).open(path);
    Ok(opened.map_err(|error| format!("cannot write to {}: {error}", path.display()))?)
}

impl Victim {
    async fn new(name: String, scratch: &Scratch, log: Option<&File>) -> Result<Self> {
        let (proxy, log) = (Proxy::start(scratch.options()).await?, log.map(File::try_clone).transpose()?);
        Ok(Self { name, scratch: scratch.name().into(), process: None, proxy, log })
    }

    pub async fn node(number: usize, scratch: &Scratch, log: Option<&File>) -> Result<Self> {
        let mut node = Self::new(format!("node {number}"), scratch, log).await?;
        node.start().map(|()| node)
    }

    /// They are none if the store has no server. Also returns how they reach the store.
    pub async fn tellers(scratch: &Scratch, log: Option<&File>) -> Result<(Option<Self>, StoreOptions)> {
        let tellers = Self::new("the tellers".into(), scratch, log).await?;
        let options = proxy::through(scratch.options(), tellers.address())?;
        Ok((Some(tellers).filter(|it| it.proxy.is_some()), options))
    }

    fn address(&self) -> &str {
        self.proxy.as_ref().map_or("", |proxy| &proxy.address)
    }

    fn start(&mut self) -> Result {
        self.process = Some(nodes::start(&self.scratch, self.address(), self.log.as_ref())?);
        Ok(())
    }

    /// Fails if its process has ended by itself.
    pub fn check(&mut self) -> Result {
        match self.process.as_mut().map(Child::try_wait).transpose()?.flatten() {
            Some(status) => Err(format!("{} has ended with {status}: --log tells why", self.name).into()),
            None => Ok(()),
        }
    }

    pub async fn end(mut self) {
        self.kill().await;
    }

    async fn kill(&mut self) {
        if let Some(process) = &mut self.process {
            // It fails only for one that has ended.
            let _ = process.kill().await;
        }
    }

    fn signal(&self, signal: Signal) -> Result {
        let pid = self.process.as_ref().and_then(|process| Pid::from_raw(process.id()?.try_into().ok()?));
        Ok(pid.map_or(Ok(()), |pid| kill_process(pid, signal))?)
    }

    /// Has a fault about once in each `gap`, until the run ends or has had `enough`. It is then sound.
    pub async fn suffer(&mut self, run: &Run, gap: Duration, enough: Option<u64>) -> Result {
        let of_process = [Fault::Killed, Fault::Paused].map(|it| self.process.as_ref().map(|_| it));
        let of_line = [State::Cut, State::Stalled, State::LosingAnswers];
        let of_line = of_line.map(|state| self.proxy.as_ref().map(|_| Fault::Line(state)));
        let faults = Vec::from_iter(of_process.into_iter().chain(of_line).flatten());
        let mut due = Instant::now() + run.up_to(gap);
        while run.ending.run_until_cancelled(sleep_until(due)).await.is_some() && !run.ending.is_cancelled() {
            self.check()?;
            if Some(run.faults.fetch_add(1, Relaxed) + 1) == enough {
                run.ending.cancel();
            }
            let (fault, began) = (faults[run.entropy.below(faults.len() as u64) as usize], Instant::now());
            // Half of them are long enough for an eviction.
            let lasts = run.up_to(NODE_TIMEOUT * 2);
            self.inflict(fault, lasts).await?;
            // It has a moment to work in, however close the faults are.
            due = (began + run.up_to(gap * 2)).max(Instant::now() + run.up_to(gap));
        }
        Ok(())
    }

    async fn inflict(&mut self, fault: Fault, lasts: Duration) -> Result {
        if let Some(log) = &mut self.log {
            let line = format!("{} FAULT {}: {fault:?} for {lasts:.1?}\n", jiff::Timestamp::now(), self.name);
            log.write_all(line.as_bytes()).map_err(|error| format!("cannot write the log: {error}"))?;
        }
        match fault {
            Fault::Killed => {
                self.kill().await;
                sleep(lasts).await;
                self.start()
            }
            Fault::Paused => {
                self.signal(Signal::STOP)?;
                sleep(lasts).await;
                self.signal(Signal::CONT)
            }
            Fault::Line(state) => {
                self.proxy.iter().for_each(|proxy| _ = proxy.state.send_replace(state));
                sleep(lasts).await;
                self.proxy.iter().for_each(|proxy| _ = proxy.state.send_replace(State::Sound));
                Ok(())
            }
        }
    }
}
