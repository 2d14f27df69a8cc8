//! The loop of one membership. It owns the inventory and every task, and alone decides what starts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use postroad_core::store::{Effects, Standing, Wake};
use postroad_core::{Counter, NodeId, Result, Timestamp, after, faults, limits, lock};
use tokio::sync::Semaphore;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::attempt::{LOADED_BYTES, StoreTime, Verdict, Worker};
use super::committer::Group;
use super::heartbeat::{Heartbeat, Roster};
use super::intake::{Answer, Request};
use super::inventory::{Fate, Inventory, Job};
use super::{Backoff, End, upkeep};
use crate::context::Context;

const GROUPS_AT_ONCE: usize = 2;
const GROUP_STEPS: usize = 2_000;
/// No step starts while this many bytes wait to be committed.
const PENDING_BYTES: usize = 32 << 20;
/// The wait before a commit that the store refused is tried again.
const RECOMMIT: Duration = Duration::from_secs(1);
/// After the drain timeout, the time to stop the remaining steps and hand their messages back.
const LAST_CALLS: Duration = Duration::from_secs(3);
/// How often the open lanes are read from the start, for claims of a node that vanished between two heartbeats.
const RESCAN: Duration = Duration::from_secs(60);

enum Event {
    Ran { jobs: Vec<Job>, verdict: Verdict, took: Duration, company: usize },
    Committed(Vec<(Vec<Job>, Verdict)>),
    Recommit(Vec<Job>, Effects),
    Answered(Request, Result<Answer>),
    BackgroundEnded,
}

pub(super) struct Dispatcher {
    worker: Arc<Worker>,
    context: Arc<Context>,
    inventory: Inventory,
    tasks: JoinSet<Event>,
    time: StoreTime,
    roster: Roster,

    running: usize,
    /// The company that each running suspect allows.
    suspects: Vec<usize>,
    pending: VecDeque<(Vec<Job>, Effects)>,
    pending_bytes: usize,
    committing: usize,

    asking: bool,
    mark: Option<String>,
    /// There may be news.
    woken: bool,
    /// It is time to poll, even with no room for more.
    poll_due: bool,
    /// Resumes and reads take turns, so that neither starves the other.
    resumed_last: bool,
    /// No call to the store starts before this.
    rest_until: Instant,
    backoff: Backoff,
    empty_reads: u32,
    at: Times,
}

/// When each recurring thing is next due.
struct Times {
    tick: Instant,
    poll: Instant,
    survey: Instant,
    resume: Instant,
    rescan: Instant,
    /// Set once shutdown has begun.
    deadline: Option<Instant>,
}

impl Dispatcher {
    pub fn new(context: &Arc<Context>, node: NodeId) -> Self {
        let now = Instant::now();
        Self {
            worker: Arc::new(Worker { context: context.clone(), node, loaded: Semaphore::new(LOADED_BYTES) }),
            context: context.clone(),
            inventory: Inventory::new(&context.wiring),
            tasks: JoinSet::new(),
            time: StoreTime(Timestamp::default(), now),
            roster: Roster::default(),
            running: 0,
            suspects: Vec::new(),
            pending: VecDeque::new(),
            pending_bytes: 0,
            committing: 0,
            asking: false,
            mark: None,
            woken: false,
            poll_due: true,
            resumed_last: true,
            rest_until: now,
            backoff: Backoff::default(),
            empty_reads: 0,
            at: Times {
                tick: now,
                poll: now,
                survey: now,
                resume: now,
                rescan: now + RESCAN,
                deadline: None,
            },
        }
    }

    pub async fn run(mut self, heartbeat: &mut Heartbeat) -> End {
        let context = self.context.clone();
        self.in_background(upkeep::fire_timers(context.clone()));
        self.in_background(upkeep::tidy(context.clone()));
        self.in_background(upkeep::listen(context.clone(), self.worker.node));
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
                () = &mut stopping, if self.at.deadline.is_none() => {
                    self.at.deadline = Some(after(context.wiring.settings.drain_timeout));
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
        // A step that blocks its thread cannot be waited for.
        let _ = tokio::time::timeout(Duration::from_millis(500), self.tasks.shutdown()).await;
        end
    }

    fn in_background(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(async {
            work.await;
            Event::BackgroundEnded
        });
    }

    /// Starts all that can start.
    fn turn(&mut self, heartbeat: &Heartbeat, now: Instant) -> Result<(), End> {
        let context = &self.context;
        let wake = context.signals.take();
        self.woken |= wake.has(Wake::MESSAGES);
        self.inventory.check_holds |= wake.has(Wake::HOLDS);
        if wake.has(Wake::NODES) {
            heartbeat.beat_now();
            self.at.survey = self.at.survey.min(now + Duration::from_millis(20));
        }
        if now >= self.at.tick {
            self.at.tick = now + context.wiring.settings.heartbeat.min(Duration::from_millis(500));
            context.running.progress.fetch_add(1, Relaxed);
            self.inventory.shed(now);
        }
        if now >= self.at.poll {
            (self.at.poll, self.poll_due, self.inventory.check_holds) =
                (now + context.poll_interval(), true, true);
        }
        if now >= self.at.rescan {
            self.at.rescan = now + RESCAN;
            self.inventory.rewind_open_lanes();
        }
        if let Some(deadline) = self.at.deadline {
            if now >= deadline {
                context.out_of_time.cancel();
            }
            if (self.inventory.is_empty() && self.tasks.is_empty()) || now >= deadline + LAST_CALLS {
                return Err(End::Stopped);
            }
        }
        self.start_steps();
        self.start_commits();
        self.start_call(now);
        Ok(())
    }

    fn next_alarm(&self, now: Instant) -> Instant {
        let Times { tick, poll, survey, resume, deadline, .. } = self.at;
        let later = [survey, resume, self.rest_until].into_iter().chain(deadline).filter(|at| *at > now);
        later.fold(tick.min(poll), Instant::min)
    }

    fn start_steps(&mut self) {
        let queues = 0..self.inventory.queue_count();
        // A suspect goes first, and holds the others back until there is little enough company for it.
        let suspect = queues
            .clone()
            .find(|queue| self.inventory.peek(*queue).is_some_and(|t| t.company() < usize::MAX));
        for queue in suspect.into_iter().chain(queues) {
            while let Some(company) = self.inventory.peek(queue).map(|ticket| ticket.company()) {
                let allowed = self.suspects.iter().fold(company, |allowed, company| allowed.min(*company));
                let uncommitted = company == 1 && (self.committing > 0 || !self.pending.is_empty());
                if self.running >= allowed || uncommitted || self.pending_bytes > PENDING_BYTES {
                    return;
                }
                self.running += 1;
                self.suspects.extend((company < usize::MAX).then_some(company));
                let (worker, time) = (self.worker.clone(), self.time);
                let jobs = self.inventory.start(queue, time.now());
                self.tasks.spawn(async move {
                    let started = Instant::now();
                    let (jobs, verdict) = worker.attempt(jobs, time).await;
                    Event::Ran { jobs, verdict, took: started.elapsed(), company }
                });
            }
        }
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
            self.tasks.spawn(async move { Event::Committed(worker.commit(group).await) });
        }
    }

    fn start_call(&mut self, now: Instant) {
        if self.asking || now < self.rest_until {
            return;
        }
        self.inventory.begin_call();
        if let Some(request) = self.inventory.owed(now).or_else(|| self.next_request(now)) {
            self.asking = true;
            let worker = self.worker.clone();
            self.tasks.spawn(async move {
                let answer = worker.ask(&request).await;
                Event::Answered(request, answer)
            });
        }
    }

    fn next_request(&mut self, now: Instant) -> Option<Request> {
        if self.at.deadline.is_some() {
            return None;
        }
        if now >= self.at.survey {
            self.at.survey = now + self.context.wiring.settings.heartbeat * 5;
            let draining = self.roster.nodes.iter().filter(|(_, standing)| *standing != Standing::Active);
            return Some(Request::Survey(
                draining.map(|(node, _)| *node).chain(self.roster.quiet.clone()).collect(),
            ));
        }
        if self.resumed_last {
            self.read(now).or_else(|| self.resume(now))
        } else {
            self.resume(now).or_else(|| self.read(now))
        }
    }

    fn read(&mut self, now: Instant) -> Option<Request> {
        let (mut read, unread) = self.inventory.plan_read(self.worker.node, self.committing == 0, now);
        if !(unread || self.poll_due || self.woken && self.inventory.has_room()) {
            return None;
        }
        (self.woken, self.poll_due, self.resumed_last) = (false, false, false);
        read.since.clone_from(&self.mark);
        Some(Request::Read(read))
    }

    fn resume(&mut self, now: Instant) -> Option<Request> {
        // Until the first read it is not known which queues are paused.
        if self.mark.is_none() || !(self.inventory.check_holds || now >= self.at.resume) {
            return None;
        }
        let (resume, partial) = self.inventory.plan_resume();
        self.inventory.check_holds = false;
        self.at.resume = after(if partial { Duration::from_millis(50) } else { Duration::MAX });
        self.resumed_last = true;
        (!resume.slots.is_empty()).then_some(Request::Resume(resume))
    }

    fn take_roster(&mut self, roster: Roster, beating: bool) -> Result<(), End> {
        if let Some(end) = roster.end {
            return Err(end);
        }
        if !beating {
            return Err(End::Failed("the heartbeat stopped".into()));
        }
        let gone = |roster: &Roster, node| {
            !roster.nodes.iter().any(|(id, standing)| *id == node && standing.is_member())
        };
        let departed = |(node, _): &(NodeId, _)| {
            gone(&roster, *node)
                && !self.roster.nodes.iter().any(|known| known.0 == *node && !known.1.is_member())
        };
        if roster.nodes.iter().chain(&self.roster.nodes).any(departed) {
            self.inventory.rewind_open_lanes();
        }
        (self.roster, self.at.survey) = (roster, Instant::now());
        Ok(())
    }

    /// Takes in one event and all that are ready behind it, so that their commits share a group.
    fn take_events(&mut self, first: Result<Event, JoinError>) -> Result<(), End> {
        let mut next = Some(first);
        while let Some(event) = next {
            match event.map_err(|error| End::Failed(format!("a task of the node ended: {error}")))? {
                Event::Ran { jobs, verdict, took, company } => {
                    self.running -= 1;
                    if let Some(at) = self.suspects.iter().position(|allowed| *allowed == company) {
                        self.suspects.swap_remove(at);
                    }
                    self.inventory.worker_done(jobs[0].ticket.queue, jobs.len(), took);
                    self.take_verdict(jobs, verdict)?;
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
                Event::Answered(request, answer) => self.take_answer(request, answer)?,
                Event::BackgroundEnded => {}
            }
            next = self.tasks.try_join_next();
        }
        Ok(())
    }

    fn take_verdict(&mut self, jobs: Vec<Job>, verdict: Verdict) -> Result<(), End> {
        match verdict {
            Verdict::MembershipLost => return Err(End::Lost),
            Verdict::Pending(effects) => {
                self.pending_bytes += effects.size();
                self.pending.push_back((jobs, effects));
            }
            Verdict::Settled(fate) => {
                if fate == Fate::Handled {
                    self.context.monitor.count(Counter::Handled, jobs.len());
                    self.context
                        .probe
                        .iter()
                        .for_each(|probe| jobs.iter().for_each(|job| probe.handled(&job.delivery)));
                } else if fate == Fate::Lost {
                    // A commit whose answer was lost may have sent something.
                    self.context.wake(Wake::MESSAGES | Wake::TIMERS);
                }
                self.inventory.finish(jobs, fate);
            }
        }
        Ok(())
    }

    fn take_answer(&mut self, request: Request, answer: Result<Answer>) -> Result<(), End> {
        let (context, now) = (&self.context, Instant::now());
        self.asking = false;
        let answer = match answer {
            Ok(answer) => answer,
            Err(error) if error.is(faults::MEMBERSHIP_LOST) => return Err(End::Lost),
            Err(error) => {
                context.monitor.report("", &error);
                self.rest_until = now + self.backoff.next(context);
                match request {
                    Request::Release(releases) => self.inventory.release_failed(releases),
                    Request::GiveUp(_) | Request::Survey(_) => self.at.survey = now,
                    Request::Resume(_) => self.at.resume = now,
                    Request::Read(_) => self.poll_due = true,
                    Request::MoveAside(_) => {}
                }
                return Ok(());
            }
        };
        self.backoff = Backoff::default();
        match (request, answer) {
            (_, Answer::Page(mut page)) => {
                (self.mark, self.time) = (Some(std::mem::take(&mut page.mark)), StoreTime(page.now, now));
                lock(&context.paused).clone_from(&page.paused);
                if page.reset {
                    self.at.survey = now;
                }
                // A lane stays unread while another node has its rows locked; do not spin on it.
                let progress = self.inventory.take_page(page, now);
                let stuck = !progress && self.inventory.plan_read(self.worker.node, true, now).1;
                self.empty_reads = if stuck { (self.empty_reads + 1).min(6) } else { 0 };
                if stuck {
                    self.rest_until = now + Duration::from_micros(500 << self.empty_reads);
                }
            }
            (_, Answer::Resumed(resumed)) => {
                let (next, found) = (resumed.next, !resumed.keys.is_empty());
                let put_off = !self.inventory.take_resumed(resumed, now) && found;
                let next = next.map(|next| if put_off { Duration::from_millis(10) } else { next });
                self.at.resume = self.at.resume.min(after(next.unwrap_or(Duration::MAX)));
            }
            (_, Answer::Surveyed(survey)) => {
                if !survey.settled {
                    self.at.survey = self.at.survey.min(now + context.wiring.settings.heartbeat / 2);
                }
                if !self.inventory.hold_slots(survey.held, now) {
                    return Err(End::Lost);
                }
            }
            (Request::MoveAside(moves), _) => {
                self.inventory.moved(moves.len());
                if moves.iter().any(|aside| aside.needs.is_some()) {
                    context.wake(Wake::NODES);
                }
            }
            (Request::GiveUp(_), _) => context.store.announce(Wake::NODES),
            _ => context.store.announce(Wake::MESSAGES),
        }
        Ok(())
    }
}
