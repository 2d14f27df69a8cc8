//! The queue and the exchanges that a URL names.
//!
//! What exists is never declared again, since other arguments than its own would close the channel.

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Connection, ErrorKind, ExchangeKind};
use postroad_core::BoxError;

use crate::{Address, PUT_BACK, Trouble};

pub(super) const NOT_FOUND: u16 = 404;
pub(super) const ACCESS_REFUSED: u16 = 403;
const LATER: &str = ".postroad-later";

#[derive(Clone)]
pub(super) struct Topology {
    pub queue: Option<ShortString>,
    /// A relay publishes to the first.
    pub exchanges: Vec<ShortString>,
    pub routing_key: Option<ShortString>,
    pub prefetch: u16,
    exchange_type: &'static str,
    queue_type: &'static str,
    has_one_consumer: bool,
}

pub(super) fn code(error: &lapin::Error) -> Option<u16> {
    if let ErrorKind::ProtocolError(error) = error.kind() { Some(error.get_id()) } else { None }
}

/// The number of ready messages in a queue, if it is there.
pub(super) async fn depth(connection: &Connection, queue: &ShortString) -> lapin::Result<Option<u32>> {
    let options = QueueDeclareOptions { passive: true, ..Default::default() };
    let channel = connection.create_channel().await?;
    match channel.queue_declare(queue.clone(), options, FieldTable::default()).await {
        Err(error) if code(&error) == Some(NOT_FOUND) => Ok(None),
        found => found.map(|queue| Some(queue.message_count())),
    }
}

pub(super) async fn has_exchange(connection: &Connection, exchange: &ShortString) -> lapin::Result<bool> {
    let options = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let channel = connection.create_channel().await?;
    match channel
        .exchange_declare(exchange.clone(), ExchangeKind::Fanout, options, FieldTable::default())
        .await
    {
        Err(error) if code(&error) == Some(NOT_FOUND) => Ok(false),
        found => found.map(|()| true),
    }
}

fn missing(what: &str, name: &ShortString) -> Trouble {
    Trouble::away(format!("there is no {what} {:?}: create it, or let Postroad declare it", name.as_str()))
}

impl Topology {
    pub const PARAMETERS: [&str; 7] =
        ["queue", "exchange", "routing_key", "exchange_type", "queue_type", "consumers", "prefetch"];

    pub fn of(address: &Address, listens: bool) -> Result<Self, BoxError> {
        let names = |parameter| -> Result<Vec<ShortString>, BoxError> {
            let names = address.parameters(parameter);
            if names.iter().any(|name| name.is_empty() || name.len() > 255 - LATER.len()) {
                return Err(format!("its `{parameter}` must have 1 to 240 bytes").into());
            }
            Ok(names.into_iter().map(Into::into).collect())
        };
        let exchanges = names("exchange")?;
        if listens || exchanges.is_empty() {
            address.required("queue")?;
        }
        if !listens && exchanges.len() > 1 {
            return Err("a relay publishes to one exchange".into());
        }
        Ok(Self {
            queue: names("queue")?.pop(),
            exchanges,
            routing_key: names("routing_key")?.pop(),
            prefetch: address.prefetch()?,
            exchange_type: address.choice("exchange_type", &["fanout", "topic", "direct"])?,
            queue_type: address.choice("queue_type", &["quorum", "classic"])?,
            has_one_consumer: address.choice("consumers", &["one", "many"])? == "one",
        })
    }

    pub async fn ensure(&self, connection: &Connection, declare: bool) -> Result<(), Trouble> {
        let channel = connection.create_channel().await?;
        if let Some(queue) = &self.queue
            && depth(connection, queue).await?.is_none()
        {
            if !declare {
                return Err(missing("queue", queue));
            }
            let one = [("x-single-active-consumer", AMQPValue::Boolean(true))];
            self.declare_queue(connection, queue, one.into_iter().filter(|_| self.has_one_consumer)).await?;
        }
        for exchange in &self.exchanges {
            if !has_exchange(connection, exchange).await? {
                if !declare {
                    return Err(missing("exchange", exchange));
                }
                let kind = ExchangeKind::Custom(self.exchange_type.into());
                let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
                channel.exchange_declare(exchange.clone(), kind, options, FieldTable::default()).await?;
            }
            if let Some(queue) = self.queue.clone().filter(|_| declare) {
                let (key, options) =
                    (self.routing_key.clone().unwrap_or("#".into()), QueueBindOptions::default());
                channel.queue_bind(queue, exchange.clone(), key, options, FieldTable::default()).await?;
            }
        }
        Ok(())
    }

    /// Whether its own binding takes whatever is published.
    pub fn exchange_takes_all(&self) -> bool {
        self.exchanges.is_empty() || self.routing_key.is_some() || self.exchange_type != "direct"
    }

    /// The queue in which messages that were put back wait, until they expire into their own.
    pub fn later(&self) -> ShortString {
        format!("{}{LATER}", self.queue.clone().unwrap_or_default()).into()
    }

    pub async fn declare_later(&self, connection: &Connection) -> lapin::Result<()> {
        let text = |text: &str| AMQPValue::LongString(text.into());
        let mut arguments = vec![
            ("x-message-ttl", AMQPValue::LongInt(PUT_BACK.as_millis() as i32)),
            ("x-dead-letter-exchange", text("")),
            ("x-dead-letter-routing-key", text(self.queue.as_ref().map_or("", ShortString::as_str))),
        ];
        if self.queue_type == "quorum" {
            arguments.push(("x-dead-letter-strategy", text("at-least-once")));
            arguments.push(("x-overflow", text("reject-publish")));
        }
        self.declare_queue(connection, &self.later(), arguments).await
    }

    async fn declare_queue(
        &self,
        connection: &Connection,
        queue: &ShortString,
        more: impl IntoIterator<Item = (&'static str, AMQPValue)>,
    ) -> lapin::Result<()> {
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(self.queue_type.into()));
        if self.queue_type == "quorum" {
            // Version 4 drops a message after 20 deliveries, and without a limit version 3 returns one to the back.
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
        }
        more.into_iter().for_each(|(name, value)| _ = arguments.insert(name.into(), value));
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        connection.create_channel().await?.queue_declare(queue.clone(), options, arguments).await.map(drop)
    }
}
