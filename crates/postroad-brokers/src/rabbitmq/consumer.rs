//! Consuming, with acknowledgements in batches.
//!
//! No message is ever rejected, since that would count towards its queue's delivery limit. One that is put back is
//! published again, to a queue that it expires from.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection};
use postroad_core::limits;
use tokio::time::timeout;

use super::properties;
use super::publisher::{Confirm, Publish, Publisher};
use super::topology::{self, Topology};
use crate::{Frame, Receiver, Settlement, Trouble};

pub(super) struct Consumer {
    publisher: Publisher,
    channel: Channel,
    deliveries: lapin::Consumer,
    topology: Topology,
    may_declare: bool,
    has_later: bool,
    unsettled: Vec<Delivery>,
}

impl Consumer {
    pub async fn start(connection: Connection, topology: Topology, may_declare: bool) -> lapin::Result<Self> {
        let has_later = topology::depth(&connection, &topology.later()).await?.is_some();
        let (channel, queue) =
            (connection.create_channel().await?, topology.queue.clone().unwrap_or_default());
        channel.basic_qos(topology.prefetch, BasicQosOptions::default()).await?;
        let options = BasicConsumeOptions::default();
        let deliveries = channel.basic_consume(queue, "".into(), options, FieldTable::default()).await?;
        let publisher = Publisher::new(connection, topology.clone());
        Ok(Self { publisher, channel, deliveries, topology, may_declare, has_later, unsettled: Vec::new() })
    }

    async fn put_back(&self, deliveries: Vec<&Delivery>) -> Result<(), Trouble> {
        let copies = Vec::from_iter(deliveries.into_iter().map(|delivery| {
            let mut headers = FieldTable::default();
            for (name, value) in delivery.properties.headers().iter().flatten() {
                if !properties::is_the_brokers(name.as_str()) && !["CC", "BCC"].contains(&name.as_str()) {
                    headers.insert(name.clone(), value.clone());
                }
            }
            let mut properties = delivery.properties.clone().with_headers(headers).with_delivery_mode(2);
            // The broker refuses any user but the connection's.
            if properties.user_id().is_some() {
                properties = properties.with_user_id(self.publisher.connection.status().username().into());
            }
            Publish {
                exchange: "".into(),
                routing_key: self.topology.later(),
                properties,
                body: &delivery.data,
            }
        }));
        match self.publisher.publish(&copies).await.into_iter().find(|it| !matches!(it, Confirm::Taken)) {
            None => Ok(()),
            Some(Confirm::Broke(error)) => Err(error.into()),
            Some(_) => Err(format!("the queue {} takes no messages", self.topology.later()).into()),
        }
    }
}

/// The client would cancel the consumer before it closes the channel. The broker would then give later messages to
/// the next consumer while this one still has the earlier ones.
impl Drop for Consumer {
    fn drop(&mut self) {
        let (channel, deliveries) = (self.channel.clone(), self.deliveries.clone());
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                _ = timeout(Duration::from_secs(30), channel.close(200, "OK".into())).await;
                drop(deliveries);
            });
        }
    }
}

#[async_trait]
impl Receiver for Consumer {
    async fn receive(&mut self, most: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        let (mut next, mut frames, mut bytes) =
            (timeout(wait, self.deliveries.next()).await.ok(), Vec::new(), 0);
        self.unsettled.clear();
        while let Some(delivery) = next {
            let delivery =
                delivery.ok_or("the broker has cancelled the consumer: its queue may be gone")??;
            bytes += delivery.data.len();
            frames.push(properties::read(&delivery.properties, delivery.data.clone()));
            self.unsettled.push(delivery);
            let has_room = frames.len() < most && bytes < limits::BATCH_BYTES;
            next = if has_room { self.deliveries.next().now_or_never() } else { None };
        }
        if !self.channel.status().connected() {
            return Err("the broker has closed the channel".into());
        }
        Ok(frames)
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Result<(), Trouble> {
        if settlements.contains(&Settlement::PutBack) {
            if !self.has_later {
                self.topology.declare_later(&self.publisher.connection).await?;
                self.has_later = true;
            }
            let put_back =
                self.unsettled.iter().zip(settlements).filter(|(_, how)| **how == Settlement::PutBack);
            self.put_back(put_back.map(|(delivery, _)| delivery).collect()).await?;
        }
        let Some(last) = self.unsettled.last() else { return Ok(()) };
        Ok(self.channel.basic_ack(last.delivery_tag, BasicAckOptions { multiple: true }).await?)
    }

    fn puts_back(&self) -> bool {
        self.may_declare || self.has_later
    }

    async fn is_drained(&mut self) -> Result<bool, Trouble> {
        for queue in [self.topology.later()].iter().filter(|_| self.has_later).chain(&self.topology.queue) {
            if topology::depth(&self.publisher.connection, queue).await?.is_some_and(|depth| depth > 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
