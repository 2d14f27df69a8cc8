//! Publishing with confirms and mandatory routing.

use std::sync::Mutex;

use async_trait::async_trait;
use lapin::message::BasicReturnMessage;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation, Connection};
use postroad_core::lock;

use super::properties::{self, short};
use super::topology::{self, ACCESS_REFUSED, NOT_FOUND, Topology, code};
use crate::{Frame, Sender, Shipped, Trouble};

pub(super) struct Publisher {
    pub connection: Connection,
    topology: Topology,
    /// A call has one to itself, since the client gives a returned message to whichever confirm comes next.
    spare: Mutex<Vec<Channel>>,
}

pub(super) struct Publish<'a> {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub properties: BasicProperties,
    pub body: &'a [u8],
}

#[derive(Clone)]
pub(super) enum Confirm {
    Taken,
    Unrouted,
    Rejected,
    Broke(lapin::Error),
}

impl Publish<'_> {
    fn is(&self, returned: &BasicReturnMessage) -> bool {
        let returned = &returned.delivery;
        (returned.exchange == self.exchange && returned.routing_key == self.routing_key)
            && (returned.properties.message_id() == self.properties.message_id()
                && returned.data == self.body)
    }
}

impl Publisher {
    pub fn new(connection: Connection, topology: Topology) -> Self {
        Self { connection, topology, spare: Mutex::default() }
    }

    async fn channel(&self) -> lapin::Result<Channel> {
        if let Some(channel) = lock(&self.spare).pop().filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = self.connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(channel)
    }

    pub async fn publish(&self, publishes: &[Publish<'_>]) -> Vec<Confirm> {
        let channel = match self.channel().await {
            Ok(channel) => channel,
            Err(error) => return vec![Confirm::Broke(error); publishes.len()],
        };
        let written = publishes.iter().map(|Publish { exchange, routing_key, properties, body }| {
            // The broker returns even a direct reply that it has delivered.
            let mandatory = !routing_key.as_str().starts_with("amq.rabbitmq.reply-to");
            let options = BasicPublishOptions { mandatory, ..Default::default() };
            channel.basic_publish(exchange.clone(), routing_key.clone(), options, body, properties.clone())
        });
        let (mut confirms, mut returns) = (Vec::new(), Vec::new());
        for written in futures_util::future::join_all(written).await {
            confirms.push(match async { written?.await }.await {
                Ok(confirmation) => {
                    let confirm = if matches!(confirmation, Confirmation::Ack(_)) {
                        Confirm::Taken
                    } else {
                        Confirm::Rejected
                    };
                    returns.extend(confirmation.take_message());
                    confirm
                }
                Err(error) => Confirm::Broke(error),
            });
        }
        for (publish, confirm) in publishes.iter().zip(&mut confirms) {
            if returns.iter().any(|returned| publish.is(returned)) {
                *confirm = Confirm::Unrouted;
            }
        }
        lock(&self.spare).push(channel);
        confirms
    }

    async fn prepare<'a>(&self, frame: &'a Frame) -> Result<Publish<'a>, Trouble> {
        let Topology { queue, exchanges, routing_key, .. } = &self.topology;
        let none = ShortString::default;
        let (exchange, routing_key) = match (frame.address.as_deref(), exchanges.first()) {
            (Some(address), _) => match address.strip_prefix("exchange:") {
                Some(exchange) => (short("its caller's exchange", exchange)?, none()),
                None => {
                    (none(), short("its caller's queue", address.strip_prefix("queue:").unwrap_or(address))?)
                }
            },
            (None, Some(exchange)) => match routing_key {
                Some(key) => (exchange.clone(), key.clone()),
                None => (exchange.clone(), short("the type", frame.name.as_deref().unwrap_or_default())?),
            },
            (None, None) => (none(), queue.clone().unwrap_or_default()),
        };
        let (most, headers) =
            (self.connection.configuration().frame_max() as usize, frame.size() - frame.body.len());
        // Each header has six bytes of its own, and the other properties have under 2 KiB.
        if most > 0 && headers + 6 * frame.headers.len() + 2048 > most {
            return Err(Trouble::refused(format!(
                "its headers have {headers} bytes, and a frame takes {most}"
            )));
        }
        // Publishing to one that is gone would close the channel.
        if frame.address.is_some()
            && !exchange.as_str().is_empty()
            && !topology::has_exchange(&self.connection, &exchange).await?
        {
            return Err(Trouble::refused(format!(
                "its caller's exchange {:?} is not there",
                exchange.as_str()
            )));
        }
        Ok(Publish { exchange, routing_key, properties: properties::written(frame)?, body: &frame.body })
    }

    fn judge(&self, frame: &Frame, confirm: Confirm) -> Shipped {
        let is_reply = frame.address.is_some();
        Err(match confirm {
            Confirm::Taken => return Ok(None),
            Confirm::Unrouted if is_reply => Trouble::refused("its caller's queue is not there"),
            // Connecting again declares it.
            Confirm::Unrouted if self.topology.queue.is_some() && self.topology.exchange_takes_all() => {
                Trouble::away("its queue is gone")
            }
            Confirm::Unrouted => Trouble::failed("the exchange routes it to no queue"),
            Confirm::Rejected if is_reply => Trouble::failed("its caller's queue rejects it"),
            Confirm::Rejected => {
                Trouble::away("the broker rejects messages, as it does when a queue is full")
            }
            Confirm::Broke(error) => match code(&error) {
                Some(NOT_FOUND | ACCESS_REFUSED) if is_reply => Trouble::failed(error),
                Some(NOT_FOUND | ACCESS_REFUSED) => Trouble::away(error),
                _ => Trouble::hung_up(error),
            },
        })
    }
}

#[async_trait]
impl Sender for Publisher {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        if self.connection.status().blocked() {
            let blocked = Trouble::away("the broker blocks publishers, since it is short of memory or disk");
            return vec![Err(blocked); frames.len()];
        }
        let (mut publishes, mut prepared) = (Vec::new(), Vec::new());
        for frame in frames {
            prepared.push(self.prepare(frame).await.map(|publish| publishes.push(publish)));
        }
        let mut confirms = self.publish(&publishes).await.into_iter();
        let judged = frames.iter().zip(prepared).map(|(frame, prepared)| {
            prepared.and_then(|()| self.judge(frame, confirms.next().unwrap_or(Confirm::Rejected)))
        });
        judged.collect()
    }

    fn is_open(&self) -> bool {
        self.connection.status().connected()
    }
}
