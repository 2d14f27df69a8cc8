//! What a node does for its keyring in the background, once it has one: it watches the provider, and if it is its app's
//! eldest, rotates on schedule, verifies the erasures that nobody else has, and follows those that others have.

use std::sync::Arc;

use futures_util::future::join_all;
use postroad_core::store::{SubjectList, SubjectRow};
use postroad_core::{Result, faults};
use postroad_keyring::Vault;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::sweeping::sweep;
use crate::Bus;
use crate::context::Context;

/// In heartbeats: how often the provider is asked, and how often erasures are looked for.
const PROBE: u32 = 15;
const ERASURES: u32 = 5;
const ERASURES_AT_ONCE: usize = 8;
const KEYS_A_SECOND: u32 = 1_000;

pub(crate) async fn tend(context: Arc<Context>) {
    let has_schedule = Notify::new();
    let reencrypt = async {
        loop {
            has_schedule.notified().await;
            if let Err(error) = context.vault.reencrypt(KEYS_A_SECOND, drop).await {
                context.monitor.report("", &error);
            }
        }
    };
    let all = async {
        tokio::join!(biased; probe(&context, &has_schedule), reencrypt, verify(&context), follow(&context))
    };
    context.stopping.run_until_cancelled(Box::pin(all)).await;
}

fn has_keyring(context: &Context) -> bool {
    context.is_keyring_given || context.vault.provider_state().is_some()
}

async fn probe(context: &Context, has_schedule: &Notify) {
    loop {
        let mut pause = context.wiring.settings.heartbeat * PROBE;
        if has_keyring(context) {
            pause = context.entropy.jitter(pause);
            context.vault.keep();
            match context.vault.tend(context.tends(&context.site)).await {
                Ok(true) => has_schedule.notify_one(),
                Ok(false) => {}
                Err(error) => context.monitor.report("", &error),
            }
        }
        sleep(pause).await;
    }
}

async fn verify(context: &Arc<Context>) {
    let mut after = 0;
    loop {
        if after == 0 {
            sleep(context.wiring.settings.heartbeat * ERASURES).await;
        }
        if (has_keyring(context) || !context.wiring.ancillaries.is_empty()) && context.tends(&context.site) {
            after = verify_some(context, after).await.unwrap_or_else(|error| {
                context.monitor.report("", &error);
                0
            });
        } else {
            after = 0;
        }
    }
}

async fn follow(context: &Arc<Context>) {
    let (mut swept, is_out_of_reach) =
        (0, context.vault.is_apart() || !context.wiring.ancillaries.is_empty());
    while is_out_of_reach && !context.stopping.is_cancelled() {
        sleep(context.wiring.settings.heartbeat * ERASURES).await;
        if context.tends(&context.site)
            && let Err(error) = Box::pin(sweep(context, &mut swept)).await
        {
            context.monitor.report("", &error);
        }
    }
}

/// Returns the number of the last that it has tried, or 0 if there was none.
async fn verify_some(context: &Arc<Context>, after: i64) -> Result<i64> {
    let rows = context
        .vault
        .store()
        .await?
        .list_subjects(SubjectList::Unverified { after }, ERASURES_AT_ONCE)
        .await?;
    let last = rows.last().and_then(|row| row.erasure.as_ref()).map_or(0, |erasure| erasure.number);
    let verify = |SubjectRow { subject, .. }| async {
        let patience = context.wiring.settings.node_timeout * 2 + Vault::TRUST;
        match Bus(context.clone()).subject_of(subject.tenant, subject.name).verify(patience).await {
            Err(error) if error.is(faults::ERASURE_UNVERIFIED) => {
                tracing::warn!(target: "postroad", "{error}")
            }
            Err(error) => context.monitor.report("", &error),
            Ok(_) => {}
        }
    };
    join_all(rows.into_iter().map(verify)).await;
    Ok(last)
}
