//! How a visit shares its node with others, when it asks for help, and when it ends.

use std::sync::Arc;
use std::time::Duration;

use postroad_core::lock;
use postroad_core::store::Wake;
use tokio::time::Instant;

use super::attempt::Worker;
use super::inventory::Inventory;

/// In heartbeats: how long an owner stays in a tenant store that is idle, and how long a helper does.
const OWNER: u32 = 15;
const HELPER: u32 = 2;
/// A store that asks for nothing for this long passes its turn on, if its steps need no connection meanwhile.
const TURN_UNUSED: Duration = Duration::from_millis(100);

pub(super) struct Stay {
    worker: Arc<Worker>,
    busy: bool,
    /// When it is to ask for help, if it still has a backlog then.
    help_at: Option<Instant>,
    /// When its turn lapses.
    pub turn_ends: Option<Instant>,
}

impl Stay {
    pub fn new(worker: &Arc<Worker>) -> Self {
        worker.context.site.saw_work();
        Self { worker: worker.clone(), busy: false, help_at: None, turn_ends: None }
    }

    /// Takes in the state of the visit. Returns whether it is to end.
    pub fn update(&mut self, inventory: &mut Inventory, asking: bool, now: Instant) -> bool {
        let context = &self.worker.context;
        let (site, governor, heartbeat) =
            (&context.site, &context.governor, context.wiring.settings.heartbeat);
        if self.busy {
            site.saw_work();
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

        let patience = heartbeat * if context.serves(site) { OWNER } else { HELPER };
        !context.directory.register().active.contains(&site.id)
            || !self.busy && !asking && site.idle_for() >= patience
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        self.worker.context.governor.count_busy(&mut self.busy, false);
    }
}
