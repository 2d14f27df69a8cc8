//! The register of tenants, nudges, a guest's rules, and the receiving end of a relay.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use postroad_core::store::*;
use postroad_core::{Address, Letter, MessageId, Result, StoreId, Timestamp, faults};

use super::Memory;
use super::tables::RECORD_BYTES;
use crate::copies::{self, Binding};

#[derive(Debug, Default)]
pub(super) struct TenantTables {
    name: Option<String>,
    number: i64,
    edition: i64,
    register: BTreeMap<String, TenantRecord>,
    nudges: BTreeMap<(StoreId, u16), i64>,
    pub limits: BTreeMap<String, u64>,
}

#[async_trait]
impl Tenants for Memory {
    async fn tidings(&self, since: i64) -> Result<Tidings> {
        self.call(|tables| {
            let TenantTables { number, edition, ref nudges, .. } = tables.tenants;
            let mut tidings = Tidings { number, edition, ..Tidings::default() };
            for ((store, kind), _) in nudges.iter().filter(|(_, number)| **number > since) {
                tidings.nudges.entry(*store).or_default().bits |= kind;
            }
            Ok(tidings)
        })
        .await
    }

    async fn nudge(&self, nudges: &[(StoreId, Wake)]) -> Result<()> {
        self.call(|tables| {
            let TenantTables { number, nudges: known, .. } = &mut tables.tenants;
            *number += 1;
            for (store, wake) in nudges {
                known.extend(wake.kinds().map(|kind| ((*store, kind.bits), *number)));
            }
            Ok(())
        })
        .await
    }

    async fn tenants(&self) -> Result<Vec<TenantRecord>> {
        self.call(|tables| Ok(tables.tenants.register.values().cloned().collect())).await
    }

    async fn enlist(&self, tenant: &TenantRecord, edition: i64) -> Result<()> {
        self.call(|tables| {
            let tables = &mut tables.tenants;
            if tables.edition != edition {
                return Err(faults::CONFLICT.error("the register of tenants has changed meanwhile"));
            }
            tables.number += 1;
            tables.edition = tables.number;
            tables.register.insert(tenant.name.clone(), tenant.clone());
            let fellows = tables.register.values_mut().filter(|fellow| fellow.store == tenant.store);
            fellows.for_each(|fellow| fellow.location.clone_from(&tenant.location));
            Ok(())
        })
        .await
    }

    async fn make_room(&self, _: &Location) -> Result<()> {
        Ok(())
    }

    async fn identify(&self, name: Option<&str>) -> Result<Option<String>> {
        self.call(|tables| {
            let known = &mut tables.tenants.name;
            *known = known.take().or(name.map(Into::into));
            Ok(known.clone())
        })
        .await
    }

    async fn hallmark(&self) -> Result<String> {
        self.call(|_| Ok("memory".into())).await
    }

    async fn rules(&self) -> Result<Rules> {
        self.call(|tables| {
            let live = tables.bindings.iter().filter(|(_, retired)| !retired);
            let subscriptions =
                copies::subscriptions(live.map(|(binding, _)| (binding.address.clone(), false)));
            let rule = |(name, paused): (&String, &bool)| {
                let most = tables.tenants.limits.get(name).copied();
                (*paused || most.is_some()).then(|| (name.clone(), *paused, most))
            };
            let queues = tables.queues.iter().filter_map(rule).collect();
            Ok(Rules { subscriptions, queues, controls: tables.controls.clone() })
        })
        .await
    }

    async fn adopt(&self, rules: &Rules) -> Result<()> {
        self.call(|tables| {
            tables.bindings.clear();
            for Subscription { name, queue, types, .. } in &rules.subscriptions {
                tables.bindings.extend(types.iter().zip(1..).map(|(type_name, rank)| {
                    let (queue, subscription) = (queue.clone(), Some(name.clone()));
                    (
                        Binding { address: Address { queue, subscription, name: type_name.clone() }, rank },
                        false,
                    )
                }));
            }
            tables.queues.values_mut().for_each(|paused| *paused = false);
            tables.queues.extend(rules.queues.iter().map(|(name, paused, _)| (name.clone(), *paused)));
            let limits = rules.queues.iter().filter_map(|(name, _, most)| Some((name.clone(), (*most)?)));
            tables.tenants.limits = limits.collect();
            tables.controls.clone_from(&rules.controls);
            Ok(())
        })
        .await
    }

    async fn receive(
        &self,
        letters: &[(MessageId, Letter)],
        settled: &[MessageId],
        keep: Duration,
    ) -> Result<Vec<Sent>> {
        self.call(|tables| {
            let new =
                Vec::from_iter(letters.iter().filter(|(receipt, _)| !tables.seen.contains_key(receipt)));
            let sent = tables.send(new.iter().map(|(_, letter)| letter))?;
            tables.used += new.len() * RECORD_BYTES;
            tables.seen.extend(new.iter().map(|(receipt, _)| (*receipt, Timestamp::MAX)));
            for receipt in settled {
                tables.seen.entry(*receipt).and_modify(|until| *until = tables.now.plus(keep));
            }
            Ok(sent)
        })
        .await
    }

    async fn set_depth_limit(&self, queue: &str, most: Option<u64>) -> Result<()> {
        self.call(|tables| {
            tables.queues.entry(queue.into()).or_default();
            tables.tenants.limits.remove(queue);
            tables.tenants.limits.extend(most.map(|most| (queue.into(), most)));
            Ok(())
        })
        .await
    }

    async fn depth_limits(&self) -> Result<Vec<DepthLimit>> {
        self.call(|tables| {
            let limit = |(queue, &most): (&String, _)| {
                let bound =
                    tables.bindings.iter().filter(|(b, retired)| !retired && b.address.queue == *queue);
                let mut depths = BTreeMap::new();
                for row in tables.messages.values().filter(|row| row.message.address.queue == *queue) {
                    *depths.entry(row.message.tenant.clone().unwrap_or_default()).or_default() += 1;
                }
                let types = bound.map(|(binding, _)| binding.address.name.clone()).collect();
                DepthLimit { queue: queue.clone(), most, types, depths }
            };
            Ok(tables.tenants.limits.iter().map(limit).collect())
        })
        .await
    }
}
