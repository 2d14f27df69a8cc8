//! How a visit shares its node with others, when it asks for help, and when it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use postroad_core::lock;
use postroad_core::store::Wake;
use tokio::time::Instant;

use super::attempt::Worker;
use super::inventory::Inventory;

/// How long it stays in an idle store while others wait for a turn. Otherwise it stays for a heartbeat. Any longer,
/// and its connection would be gone, so that each of its loops would need a new one.
const CROWDED: Duration = Duration::from_millis(20);
/// A store that asks for nothing for this long passes its turn on, if its steps need no connection meanwhile.
const TURN_UNUSED: Duration = Duration::from_millis(100);

pub(super) struct Stay {
    worker: Arc<Worker>,
    busy: bool,
    has_worked: bool,
    /// When it is to ask for help, if it still has a backlog then.
    help_at: Option<Instant>,
    leave_at: Option<Instant>,
    /// When its turn lapses.
    turn_ends: Option<Instant>,
}

impl Stay {
    pub fn new(worker: &Arc<Worker>) -> Self {
        worker.context.site.saw_work();
        Self {
            worker: worker.clone(),
            busy: false,
            has_worked: false,
            help_at: None,
            leave_at: None,
            turn_ends: None,
        }
    }

    /// Takes in the state of the visit. Returns whether it is to end.
    pub fn update(&mut self, inventory: &mut Inventory, asking: bool, now: Instant) -> bool {
        let context = &self.worker.context;
        let (site, governor, heartbeat) =
            (&context.site, &context.governor, context.wiring.settings.heartbeat);
        if self.busy {
            site.saw_work();
            self.has_worked = true;
        }
        governor.count_busy(&mut self.busy, !inventory.is_idle());
        if site.location().is_none() {
            return false;
        }
        inventory.share_with(governor.busy_stores());

        let lapsed = !asking && self.turn_ends.take_if(|ends| now >= *ends).is_some();
        let mut turn = lock(&self.worker.turn);
        turn.take_if(|turn| {
            !self.busy && (!asking || turn.is_over())
                || lapsed && governor.has_workers_to_spare() && !context.store.usage().engaged
        });
        if asking || lapsed && turn.is_some() {
            self.turn_ends = Some(now + TURN_UNUSED);
        }

        if !(site.is_owned() && governor.nodes() > 1 && inventory.has_backlog()) {
            self.help_at = self.help_at.filter(|_| self.busy);
        } else if now >= *self.help_at.get_or_insert(now + heartbeat / 4) {
            self.help_at = Some(now + heartbeat / 2);
            context.announce(Wake::HELP);
        }

        let hurried =
            self.has_worked && site.is_owned() && context.alone.load(SeqCst) && governor.is_crowded();
        let left = if hurried { CROWDED } else { heartbeat }.saturating_sub(site.idle_for());
        self.leave_at = (!self.busy).then(|| now + left);
        let is_done = !self.busy && !asking && left.is_zero() && !context.has_timers_due.load(SeqCst);
        is_done || !context.directory.register().active.contains(&site.id)
    }

    pub fn alarms(&self) -> [Option<Instant>; 2] {
        [self.turn_ends, self.leave_at]
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        self.worker.context.governor.count_busy(&mut self.busy, false);
    }
}
