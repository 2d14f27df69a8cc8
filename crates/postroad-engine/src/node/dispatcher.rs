//! The loop of one membership. It owns the inventory and every task, and alone decides what starts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{BoxFuture, poll_immediate};
use postroad_core::store::{Effects, Wake};
use postroad_core::{NodeId, Result, after, limits, lock};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::attempt::{Trial, Verdict, Worker, is_late};
use super::circuits::Circuits;
use super::committer::Group;
use super::fetcher::Fetcher;
use super::heartbeat::{Heartbeat, Roster};
use super::intake::{Answer, Request};
use super::inventory::{Fate, Inventory, Job};
use super::lobby::Lobby;
use super::stay::Stay;
use super::{End, tasks};
use crate::context::Context;
use crate::governor::Turn;

const GROUPS_AT_ONCE: usize = 2;
const GROUP_STEPS: usize = 2_000;
/// No step starts while this many bytes wait to be committed.
const PENDING_BYTES: usize = 32 << 20;
/// The wait before a commit that the store refused is tried again.
const RECOMMIT: Duration = Duration::from_secs(1);
/// After the drain timeout, the time to stop the remaining steps and hand their messages back.
const LAST_CALLS: Duration = Duration::from_secs(3);
/// Steps that usually take no longer than this start in a row, in one task.
const QUICK: Duration = Duration::from_micros(20);

type Steps = VecDeque<BoxFuture<'static, Event>>;

enum Event {
    Ran {
        jobs: Vec<Job>,
        verdict: Verdict,
        took: Duration,
        company: usize,
        trial: Trial,
        late: bool,
    },
    /// The steps of a row that have ended, and those that need tasks of their own.
    Row(Vec<Event>, Steps),
    Committed(Vec<(Vec<Job>, Verdict)>),
    Recommit(Vec<Job>, Effects),
    Answered(Request, Result<Answer>),
    Recalled,
    BackgroundEnded,
    /// What it held is unknown, so only a new membership can go on.
    Broke(String),
}

/// A task and its wakes cost more than a quick step. So these run one after another, until one waits or is slow.
async fn in_a_row(mut steps: Steps) -> Event {
    let mut ended = Vec::with_capacity(steps.len());
    while !matches!(ended.last(), Some(Event::Ran { took, .. }) if *took > QUICK * 10)
        && let Some(step) = steps.front_mut()
        && let Some(event) = poll_immediate(step).await
    {
        steps.pop_front();
        ended.push(event);
    }
    Event::Row(ended, steps)
}

pub(super) struct Dispatcher {
    worker: Arc<Worker>,
    context: Arc<Context>,
    inventory: Inventory,
    tasks: JoinSet<Event>,
    fetcher: Fetcher,
    circuits: Circuits,
    lobby: Lobby,
    /// Present in a guest.
    stay: Option<Stay>,
    tick: Instant,
    /// Set once shutdown has begun.
    deadline: Option<Instant>,

    running: usize,
    /// The running steps whose messages are overdue.
    late: usize,
    /// The company that each running suspect allows.
    suspects: Vec<usize>,
    /// The last step to start ran alone. Until it has committed, any crash would be blamed on it.
    solitary: bool,
    pending: VecDeque<(Vec<Job>, Effects)>,
    pending_bytes: usize,
    committing: usize,
    busy: Option<Arc<()>>,
}

impl Dispatcher {
    pub fn new(context: &Arc<Context>, node: NodeId, turn: Option<Turn>) -> Self {
        let now = Instant::now();
        let (desk, obstacles) = (context.permits.desk(&context.signals), Default::default());
        let worker = Arc::new(Worker { context: context.clone(), node, turn: turn.into(), desk, obstacles });
        Self {
            lobby: Lobby::new(&worker, now),
            circuits: Circuits::new(context),
            stay: (!context.site.is_main()).then(|| Stay::new(&worker)),
            worker,
            late: 0,
            context: context.clone(),
            inventory: Inventory::new(&context.wiring),
            tasks: JoinSet::new(),
            fetcher: Fetcher::new(node, now),
            tick: now,
            deadline: None,
            running: 0,
            suspects: Vec::new(),
            solitary: false,
            pending: VecDeque::new(),
            pending_bytes: 0,
            committing: 0,
            busy: None,
        }
    }

    pub async fn run(mut self, heartbeat: &mut Heartbeat) -> End {
        let context = self.context.clone();
        let mut alarm = std::pin::pin!(sleep(Duration::ZERO));
        let mut stopping = std::pin::pin!(context.stopping.cancelled());
        let end = loop {
            let now = Instant::now();
            if let Err(end) = self.turn(heartbeat, now) {
                break end;
            }
            let next = self.next_alarm(now);
            if next != alarm.deadline() {
                alarm.as_mut().reset(next);
            }
            let taken = tokio::select! {
                biased;
                () = &mut stopping, if self.deadline.is_none() => {
                    self.deadline = Some(after(context.wiring.settings.drain_timeout));
                    self.inventory.drain();
                    heartbeat.drain();
                    Ok(())
                }
                changed = heartbeat.roster.changed() => {
                    self.take_roster(heartbeat.roster.borrow().clone(), changed.is_ok())
                }
                Some(event) = self.tasks.join_next() => self.take_events(event),
                () = context.signals.dispatcher.notified() => Ok(()),
                () = &mut alarm => Ok(()),
            };
            if let Err(end) = taken {
                break end;
            }
        };
        lock(&self.context.signals.free_except).take();
        // A step that blocks its thread cannot be waited for.
        let _ = tokio::time::timeout(Duration::from_millis(500), self.tasks.shutdown()).await;
        end
    }

    /// Shutdown waits for it.
    pub fn in_background(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async {
            work.await;
            Event::BackgroundEnded
        });
    }

    /// Starts all that can start.
    fn turn(&mut self, heartbeat: &Heartbeat, now: Instant) -> Result<(), End> {
        let context = &self.context;
        let wake = context.signals.take();
        self.fetcher.wake(context, &mut self.inventory, wake, now);
        if wake.has(Wake::NODES) {
            heartbeat.beat_now();
        }
        if now >= self.tick {
            self.tick = now + context.wiring.settings.heartbeat.min(Duration::from_millis(500));
            context.running.progress.fetch_add(1, Relaxed);
            self.inventory.shed(now);
        }
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            context.out_of_time.cancel();
        }
        self.pending.extend(self.lobby.update(&mut self.inventory));
        self.start_recall(now);
        if self.inventory.is_draining() && self.inventory.is_empty() && self.tasks.is_empty()
            || self.deadline.is_some_and(|deadline| now >= deadline + LAST_CALLS)
        {
            return Err(End::Stopped);
        }
        // Before any step starts, since another thread may commit it at once.
        self.busy.get_or_insert_with(|| self.context.running.busy.clone());
        if self.fetcher.is_briefed() {
            self.start_steps(now);
        }
        self.start_commits();
        self.busy.take_if(|_| self.running + self.committing == 0);
        self.start_call(now);
        if let Some(stay) = &mut self.stay
            && stay.update(&mut self.inventory, self.fetcher.is_asking(), now)
            && !self.inventory.is_draining()
        {
            self.inventory.drain();
            heartbeat.drain();
            self.tick = now;
        }
        let waits = |queue| self.inventory.has_waiting(queue) && self.circuits.admits(queue, now);
        if self.late == 0 && self.fetcher.is_caught_up() && !(0..self.inventory.queue_count()).any(waits) {
            self.context.signals.caught_up.notify_waiters();
        }
        let is_spare = |queue| self.inventory.has_spare_workers(queue) && self.circuits.admits(queue, now);
        let is_free = self.fetcher.is_caught_up() && self.suspects.is_empty();
        let busy = (0..self.inventory.queue_count()).filter(|queue| !is_spare(*queue));
        *lock(&self.context.signals.free_except) = is_free.then(|| busy.collect());
        if let Some(probe) =
            self.context.probe.as_ref().filter(|_| !self.fetcher.is_asking() && self.inventory.is_idle())
        {
            probe.quiet.notify_one();
        }
        Ok(())
    }

    fn next_alarm(&self, now: Instant) -> Instant {
        let [turn_ends, leave_at] = self.stay.as_ref().map(Stay::alarms).unwrap_or_default();
        let others =
            [self.deadline, turn_ends, leave_at, self.circuits.next_probe(now), self.lobby.next_alarm()]
                .into_iter()
                .flatten();
        others.filter(|at| *at > now).fold(self.fetcher.next_alarm(now).min(self.tick), Instant::min)
    }

    fn start_steps(&mut self, now: Instant) {
        let queues = 0..self.inventory.queue_count();
        // A suspect goes first, and holds the others back until there is little enough company for it.
        let suspect = queues
            .clone()
            .find(|queue| self.inventory.peek(*queue).is_some_and(|t| t.company() < usize::MAX));
        for queue in suspect.into_iter().chain(queues) {
            let mut steps = Steps::new();
            let held_back = self.take_steps(queue, &mut steps, now);
            if steps.len() > 1 && self.suspects.is_empty() && self.inventory.is_quicker(queue, QUICK) {
                self.tasks.spawn(in_a_row(steps));
            } else {
                self.spawn_each(steps);
            }
            if held_back {
                return;
            }
        }
    }

    fn spawn_each(&mut self, steps: Steps) {
        steps.into_iter().for_each(|step| drop(self.tasks.spawn(step)));
    }

    /// Gives each free worker of a queue a step. Returns whether the whole node has to wait before it starts more.
    fn take_steps(&mut self, queue: usize, steps: &mut Steps, now: Instant) -> bool {
        while let Some(company) = self.inventory.peek(queue).map(|ticket| ticket.company())
            && self.circuits.admits(queue, now)
        {
            let allowed = self.suspects.iter().fold(company, |allowed, company| allowed.min(*company));
            let uncommitted =
                (company == 1 || self.solitary) && (self.committing > 0 || !self.pending.is_empty());
            if self.running >= allowed || uncommitted || self.pending_bytes > PENDING_BYTES {
                return true;
            }
            (self.running, self.solitary) = (self.running + 1, company == 1);
            self.suspects.extend((company < usize::MAX).then_some(company));
            let (worker, time) = (self.worker.clone(), self.fetcher.time.after_leaps(&self.context));
            let then = time.now();
            let jobs = self.inventory.start(queue, then);
            let (mut trial, late) = (self.circuits.start(queue, now), is_late(&jobs[0].delivery, then));
            self.late += usize::from(late);
            steps.push_back(Box::pin(async move {
                let started = Instant::now();
                let (jobs, verdict) = worker.attempt(jobs, time, &mut trial).await;
                Event::Ran { jobs, verdict, took: started.elapsed(), company, trial, late }
            }));
        }
        false
    }

    fn start_commits(&mut self) {
        while self.committing < GROUPS_AT_ONCE && !self.pending.is_empty() {
            let (mut group, mut bytes) = (Group::default(), 0);
            while group.jobs.len() < GROUP_STEPS
                && bytes < limits::BATCH_BYTES
                && let Some((jobs, effects)) = self.pending.pop_front()
            {
                bytes += effects.size();
                group.jobs.push(jobs);
                group.effects.push(effects);
            }
            (self.committing, self.pending_bytes) = (self.committing + 1, self.pending_bytes - bytes);
            let worker = self.worker.clone();
            self.start_watched("a commit", async move { Event::Committed(worker.commit(group).await) });
        }
    }

    fn start_call(&mut self, now: Instant) {
        while let Some(request) =
            self.fetcher.next(&self.context, &mut self.inventory, self.committing == 0, now)
        {
            let worker = self.worker.clone();
            self.start_watched("the intake", async move {
                let answer = worker.ask(&request).await;
                Event::Answered(request, answer)
            });
        }
    }

    fn start_recall(&mut self, now: Instant) {
        if let Some(recall) = self.lobby.next_recall(self.inventory.is_draining(), now) {
            let worker = self.worker.clone();
            self.start_watched("a recall", async move {
                worker.recall(recall).await;
                Event::Recalled
            });
        }
    }

    fn start_watched(&mut self, name: &'static str, task: impl Future<Output = Event> + Send + 'static) {
        let ran = tasks::run(self.context.patience, task);
        self.tasks
            .spawn(async move { ran.await.unwrap_or_else(|how| Event::Broke(format!("{name} {how}"))) });
    }

    fn take_roster(&mut self, roster: Roster, beating: bool) -> Result<(), End> {
        if let Some(end) = roster.end {
            return Err(end);
        }
        if !beating {
            return Err(End::Failed("the heartbeat stopped".into()));
        }
        self.fetcher.take_roster(&mut self.inventory, roster, Instant::now());
        Ok(())
    }

    /// Takes in one event and all that are ready behind it, so that their commits share a group.
    fn take_events(&mut self, first: Result<Event, JoinError>) -> Result<(), End> {
        let mut next = Some(first);
        while let Some(event) = next {
            let event = event.map_err(|error| End::Failed(format!("a task of the node ended: {error}")))?;
            self.take_event(event, Instant::now())?;
            next = self.tasks.try_join_next();
        }
        Ok(())
    }

    fn take_event(&mut self, event: Event, now: Instant) -> Result<(), End> {
        match event {
            Event::Ran { jobs, verdict, took, company, trial, late } => {
                (self.running, self.late) = (self.running - 1, self.late - usize::from(late));
                self.circuits.end(jobs[0].ticket.queue, trial, now);
                if let Some(at) = self.suspects.iter().position(|allowed| *allowed == company) {
                    self.suspects.swap_remove(at);
                }
                let took = Some(took).filter(|_| !matches!(verdict, Verdict::Gated));
                self.inventory.worker_done(jobs[0].ticket.queue, jobs.len(), took);
                self.take_verdict(jobs, verdict)?;
            }
            Event::Row(ended, rest) => {
                self.spawn_each(rest);
                ended.into_iter().try_for_each(|event| self.take_event(event, now))?;
            }
            Event::Committed(steps) => {
                self.committing -= 1;
                for (jobs, verdict) in steps {
                    let Verdict::Pending(effects) = verdict else {
                        self.take_verdict(jobs, verdict)?;
                        continue;
                    };
                    self.tasks.spawn(async {
                        sleep_until(after(RECOMMIT)).await;
                        Event::Recommit(jobs, effects)
                    });
                }
            }
            Event::Recommit(jobs, effects) => self.take_verdict(jobs, Verdict::Pending(effects))?,
            Event::Answered(request, answer) => {
                self.fetcher.take_answer(&self.context, &mut self.inventory, (request, answer), now)?;
            }
            Event::Recalled => self.lobby.recalled(now),
            Event::BackgroundEnded => {}
            Event::Broke(why) => return Err(End::Failed(why)),
        }
        Ok(())
    }

    fn take_verdict(&mut self, jobs: Vec<Job>, verdict: Verdict) -> Result<(), End> {
        match verdict {
            Verdict::MembershipLost => return Err(End::Lost),
            Verdict::Gated if self.inventory.is_stopped(&jobs) => self.inventory.finish(jobs, Fate::Again),
            Verdict::Gated => self.lobby.seat(&mut self.inventory, jobs, Instant::now()),
            Verdict::Pending(effects) => {
                self.pending_bytes += effects.size();
                self.pending.push_back((jobs, effects));
            }
            Verdict::Settled(fate) => {
                if fate == Fate::Handled {
                    let handled =
                        jobs.iter().filter(|job| !job.delivery.passed_over && job.ticket.fate.is_none());
                    handled.for_each(|job| job.ticket.route.count_handled(&self.context.monitor));
                    self.context.governor.step_retries.succeeded(1);
                } else if fate == Fate::Lost {
                    // A commit whose answer was lost may have sent something.
                    self.context.wake(Wake::MESSAGES | Wake::TIMERS);
                }
                self.inventory.finish(jobs, fate);
            }
        }
        Ok(())
    }
}
