//! A queue of SQS.

use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::{
    ChangeMessageVisibilityBatchRequestEntry, DeleteMessageBatchRequestEntry, Message, MessageAttributeValue,
    MessageSystemAttributeName as System, QueueAttributeName as Attribute, SendMessageBatchRequestEntry,
};
use futures_util::future::try_join_all;

use super::attributes::{self, Entry};
use super::{ENTRIES, REQUESTS, Rejection, Service, failure, is_name, results};
use crate::{Frame, PUT_BACK, Receiver, Settlement, Trouble};

pub(super) const LONGEST_POLL: Duration = Duration::from_secs(20);
/// Fourteen days, which is the most.
const RETENTION: &str = "1209600";

pub(super) struct Queue {
    pub client: Client,
    pub url: String,
    pub arn: String,
    /// It moves a message elsewhere once that has been received too often.
    redrives: bool,
}

async fn url_of(client: &Client, name: &str) -> Result<Option<String>, Trouble> {
    match client.get_queue_url().queue_name(name).send().await {
        Err(error) if error.as_service_error().is_some_and(|error| error.is_queue_does_not_exist()) => {
            Ok(None)
        }
        found => Ok(found?.queue_url),
    }
}

impl Queue {
    pub async fn find(config: &SdkConfig, name: &str, declare: bool) -> Result<Self, Trouble> {
        let client = Client::new(config);
        let mut url = url_of(&client, name).await?;
        if url.is_none() && declare {
            let create = client
                .create_queue()
                .queue_name(name)
                .attributes(Attribute::MessageRetentionPeriod, RETENTION);
            let create = if name.ends_with(".fifo") {
                create.attributes(Attribute::FifoQueue, "true")
            } else {
                create
            };
            url = create.send().await?.queue_url;
        }
        let url =
            url.ok_or_else(|| format!("there is no queue {name:?}: create it, or let Postroad declare it"))?;
        let described =
            client.get_queue_attributes().queue_url(&url).attribute_names(Attribute::All).send().await?;
        let mut found = described.attributes.unwrap_or_default();
        let mut take = |attribute| found.remove(&attribute).filter(|value| !value.is_empty());
        let arn = take(Attribute::QueueArn).unwrap_or_default();
        Ok(Self { client, url, arn, redrives: take(Attribute::RedrivePolicy).is_some() })
    }
}

#[async_trait]
impl Service for Queue {
    async fn request(
        &self,
        to: Option<&str>,
        entries: &[Entry],
    ) -> Result<Vec<Result<(), Rejection>>, Trouble> {
        let url = match to {
            Some(name) if is_name(name) => url_of(&self.client, name).await?,
            Some(_) => None,
            None => Some(self.url.clone()),
        };
        let url = url.ok_or_else(|| Trouble::refused("its caller's queue is not there"))?;
        let mut request = self.client.send_message_batch().queue_url(&url);
        for (index, entry) in entries.iter().enumerate() {
            let mut written =
                SendMessageBatchRequestEntry::builder().id(index.to_string()).message_body(&entry.body);
            for (name, value) in &entry.attributes {
                let value =
                    MessageAttributeValue::builder().data_type("String").string_value(value).build()?;
                written = written.message_attributes(name, value);
            }
            if url.ends_with(".fifo") {
                written =
                    written.message_group_id(&entry.group).message_deduplication_id(&entry.deduplication);
            }
            request = request.entries(written.build()?);
        }
        let answer = Box::pin(request.send()).await.map_err(|error| failure(error, entries))?;
        let rejected = answer.failed().iter().map(|it| (it.id(), it.sender_fault(), it.code(), it.message()));
        Ok(results(entries.len(), answer.successful().iter().map(|it| it.id()), rejected))
    }
}

pub(super) struct Poller {
    queue: Queue,
    /// The last poll was full.
    is_behind: bool,
    receipts: Vec<String>,
}

impl Poller {
    pub fn new(queue: Queue) -> Self {
        Self { queue, is_behind: false, receipts: Vec::new() }
    }

    async fn poll(&self, wait: Duration) -> Result<Vec<Message>, Trouble> {
        let poll =
            self.queue.client.receive_message().queue_url(&self.queue.url).message_attribute_names("All");
        let poll = poll
            .message_system_attribute_names(System::MessageGroupId)
            .max_number_of_messages(ENTRIES as i32);
        let poll = poll.wait_time_seconds(wait.min(LONGEST_POLL).as_secs_f64().ceil() as i32);
        Ok(Box::pin(poll.send()).await?.messages.unwrap_or_default())
    }

    async fn settle_some(&self, receipts: &[&String], how: Settlement) -> Result<(), Trouble> {
        let (Queue { client, url, .. }, numbered) = (&self.queue, || receipts.iter().enumerate());
        // An entry fails if its message was delivered again meanwhile, and that delivery is settled by itself.
        if how == Settlement::Stored {
            let entries = numbered().map(|(id, receipt)| {
                DeleteMessageBatchRequestEntry::builder().id(id.to_string()).receipt_handle(*receipt).build()
            });
            let request = client.delete_message_batch().set_entries(Some(entries.collect::<Result<_, _>>()?));
            Box::pin(request.queue_url(url).send()).await?;
        } else {
            let entries = numbered().map(|(id, receipt)| {
                let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(id.to_string());
                entry.receipt_handle(*receipt).visibility_timeout(PUT_BACK.as_secs() as i32).build()
            });
            let request = client
                .change_message_visibility_batch()
                .set_entries(Some(entries.collect::<Result<_, _>>()?));
            Box::pin(request.queue_url(url).send()).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Receiver for Poller {
    async fn receive(&mut self, _: usize, wait: Duration) -> Result<Vec<Frame>, Trouble> {
        let count = if self.is_behind { REQUESTS } else { 1 };
        let mut polls = Vec::new();
        if self.queue.url.ends_with(".fifo") {
            // In turn, since the stand-ins for SQS give one group's messages to two polls that come at once.
            while polls.len() < count && polls.last().is_none_or(|last: &Vec<_>| last.len() == ENTRIES) {
                polls.push(self.poll(if polls.is_empty() { wait } else { Duration::ZERO }).await?);
            }
        } else {
            polls = try_join_all((0..count).map(|_| self.poll(wait))).await?;
        }
        self.is_behind = polls.iter().all(|messages| messages.len() == ENTRIES);
        let frames = polls.into_iter().flatten().map(|message| {
            let attributes = message.message_attributes.into_iter().flatten().map(|(name, value)| {
                let bytes = value
                    .string_value
                    .map(String::into_bytes)
                    .or(value.binary_value.map(|it| it.into_inner()));
                (name, bytes.unwrap_or_default())
            });
            let mut frame = attributes::read(message.body.unwrap_or_default(), attributes.collect());
            frame.key = message.attributes.and_then(|mut system| system.remove(&System::MessageGroupId));
            frame.position = message.message_id;
            (frame, message.receipt_handle.unwrap_or_default())
        });
        let (frames, receipts) = frames.unzip();
        self.receipts = receipts;
        Ok(frames)
    }

    async fn settle(&mut self, settlements: &[Settlement]) -> Result<(), Trouble> {
        for how in [Settlement::Stored, Settlement::PutBack] {
            let receipts = self.receipts.iter().zip(settlements).filter(|(_, theirs)| **theirs == how);
            let receipts = Vec::from_iter(receipts.map(|(receipt, _)| receipt));
            try_join_all(receipts.chunks(ENTRIES).map(|receipts| self.settle_some(receipts, how))).await?;
        }
        Ok(())
    }

    fn puts_back(&self) -> bool {
        !self.queue.redrives
    }

    async fn is_drained(&mut self) -> Result<bool, Trouble> {
        let counts =
            [Attribute::ApproximateNumberOfMessages, Attribute::ApproximateNumberOfMessagesNotVisible];
        let ask = self.queue.client.get_queue_attributes().queue_url(&self.queue.url);
        let counts = Box::pin(ask.set_attribute_names(Some(counts.into())).send()).await?.attributes;
        Ok(counts.into_iter().flatten().all(|(_, count)| count == "0"))
    }
}
