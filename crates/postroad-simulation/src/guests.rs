//! The stores beside the main one: a tenant's and an ancillary one. In most runs there are none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use postroad::{App, Tenant};
use postroad_core::{Entropy, Result, Timestamp};
use postroad_stores::memory::{Memory, Network};

use crate::link::Link;

/// The tenant that has a store of its own, if any has.
pub(crate) const APART: &str = "tenant-2";

/// Each with what fails for all processes at once.
pub(crate) struct Guests(BTreeMap<&'static str, (Memory, Arc<Link>)>);

#[derive(Debug)]
struct Both(Arc<Link>, Arc<Link>);

#[async_trait]
impl Network for Both {
    async fn cross(&self) -> Result<()> {
        self.0.cross().await?;
        self.1.travel().await
    }

    async fn cross_back(&self) -> Result<()> {
        self.1.travel().await?;
        self.0.cross_back().await
    }

    fn lateness(&self) -> Option<Duration> {
        self.0.lateness()
    }

    fn strays(&self) -> Option<Duration> {
        self.0.strays()
    }
}

impl Guests {
    pub fn new(any: bool, now: Timestamp, entropy: &Entropy) -> Self {
        let guest = |name| (name, (Memory::new(usize::MAX, now), Arc::new(Link::new(entropy))));
        Self([APART, "simulated/notes"].into_iter().filter(|_| any).map(guest).collect())
    }

    pub fn stores(&self) -> impl Iterator<Item = &Memory> {
        self.0.values().map(|(store, _)| store)
    }

    /// Has a process reach them through its link.
    pub fn connect(&self, app: App, link: &Arc<Link>) -> App {
        let (guests, link) = (self.0.clone(), link.clone());
        app.guests_from(move |name| {
            Arc::new(guests[name].0.through(Arc::new(Both(link.clone(), guests[name].1.clone()))))
        })
    }

    /// Every follow-up is then relayed, from the main store or from the tenant's.
    pub fn with_ancillary(&self, app: App) -> App {
        if self.0.is_empty() { app } else { app.ancillary("notes", "memory://", ["follow-ups"]) }
    }

    pub async fn enlist(&self, main: &Memory, entropy: &Entropy) {
        if !self.0.is_empty() {
            let app = self
                .connect(App::new("operator").mode(postroad::Mode::SendOnly), &Arc::new(Link::new(entropy)));
            let node =
                app.start_on(Arc::new(main.clone()), entropy.clone()).await.expect("the operator starts");
            for tenant in [Tenant::new("tenant-1"), Tenant::new(APART).in_database("apart")] {
                node.bus().add_tenant(tenant).await.expect("a tenant is added");
            }
        }
    }

    /// Has one refuse or hang for a while.
    pub fn disturb(&self, bits: u64, duration: Duration) {
        if let Some((_, link)) = self.0.values().nth(bits as usize % 2) {
            if bits & 2 == 0 { link.pause(duration) } else { link.refuse(duration) }
        }
    }
}
