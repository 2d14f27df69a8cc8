//! What a backlog can be put under, so that the cost of that can be measured.

use std::time::Duration;

use postroad_core::groups::GroupCounts;
use postroad_engine::{App, Limit, Node, Outgoing, Seal};

use super::Result;
use super::scenarios::{KEYS, STUCK, Work, check};

const GROUP: &str = "bench";

#[derive(Debug, clap::Args)]
pub(super) struct Features {
    /// Run the messages under a named limit on rate and concurrency, which is never reached
    #[arg(long)]
    pub limited: bool,
    /// Send the messages as one group, and measure until that has ended
    #[arg(long)]
    grouped: bool,
    /// Encrypt each whole body, under the key of one of 10,000 subjects
    #[arg(long)]
    encrypted: bool,
}

impl Features {
    pub fn is_given(&self) -> bool {
        self.limited || self.grouped || self.encrypted
    }

    pub fn app(&self, app: App) -> App {
        let limit = Limit::new("bench").rate(100_000_000, Duration::from_secs(1)).concurrency(10_000);
        if self.limited { app.limit::<Work>(&limit) } else { app }
    }

    pub fn message(&self, n: usize, message: Outgoing) -> Outgoing {
        let message = if self.encrypted { message.encrypt(format!("subject-{}", n % KEYS)) } else { message };
        if self.grouped { message.group(GROUP) } else { message }
    }

    /// Waits for the end of the group, and checks the counts.
    pub async fn finish(&self, nodes: &[Node], messages: usize) -> Result<()> {
        if self.grouped {
            let counts: GroupCounts = nodes[0].bus().request(Seal::of(GROUP), STUCK).await?;
            check("members", counts.members, messages)?;
            check("members done", counts.done, messages)?;
        }
        let permits =
            nodes.iter().filter_map(|node| node.bus().metrics().get("postroad_limit_permits_total")).sum();
        check("permits", permits, if self.limited { messages } else { 0 })
    }
}
