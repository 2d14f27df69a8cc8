//! A topic of SNS.

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_sns::Client;
use aws_sdk_sns::types::{MessageAttributeValue, PublishBatchRequestEntry};
use aws_sdk_sqs::types::QueueAttributeName;
use serde_json::{Value, json};

use super::attributes::Entry;
use super::sqs::Queue;
use super::{Rejection, Service, failure, results};
use crate::Trouble;

pub(super) struct Topic {
    client: Client,
    arn: String,
}

impl Topic {
    pub async fn find(config: &SdkConfig, name: &str, declare: bool) -> Result<Self, Trouble> {
        let (client, suffix) = (Client::new(config), format!(":{name}"));
        let mut topics = client.list_topics().into_paginator().items().send();
        while let Some(topic) = topics.try_next().await? {
            if let Some(arn) = topic.topic_arn.filter(|arn| arn.ends_with(&suffix)) {
                return Ok(Self { client, arn });
            }
        }
        if !declare {
            return Err(format!("there is no topic {name:?}: create it, or let Postroad declare it").into());
        }
        let create = client.create_topic().name(name);
        let create = if name.ends_with(".fifo") { create.attributes("FifoTopic", "true") } else { create };
        let arn = create.send().await?.topic_arn.unwrap_or_default();
        Ok(Self { client, arn })
    }

    /// SNS confirms a message that nobody gets.
    pub async fn check_heard(&self) -> Result<(), Trouble> {
        let listed = Box::pin(self.client.list_subscriptions_by_topic().topic_arn(&self.arn).send()).await?;
        if listed.subscriptions().is_empty() { Err("the topic has no subscription".into()) } else { Ok(()) }
    }

    /// Lets it send to the queue, and has it do so.
    pub async fn subscribe(&self, queue: &Queue) -> Result<(), Trouble> {
        let ask = queue
            .client
            .get_queue_attributes()
            .queue_url(&queue.url)
            .attribute_names(QueueAttributeName::Policy);
        let policy = ask.send().await?.attributes.and_then(|mut all| all.remove(&QueueAttributeName::Policy));
        let policy = policy
            .filter(|policy| !policy.is_empty())
            .unwrap_or_else(|| r#"{"Version":"2012-10-17"}"#.into());
        if !policy.contains(&json!(self.arn).to_string()) {
            let mut policy: serde_json::Map<String, Value> = serde_json::from_str(&policy)?;
            let mut statements = match policy.remove("Statement") {
                Some(Value::Array(statements)) => statements,
                one => Vec::from_iter(one),
            };
            statements.push(json!({
                "Effect": "Allow", "Principal": { "Service": "sns.amazonaws.com" }, "Action": "sqs:SendMessage",
                "Resource": queue.arn, "Condition": { "ArnEquals": { "aws:SourceArn": self.arn } },
            }));
            policy.insert("Statement".into(), statements.into());
            let set = queue.client.set_queue_attributes().queue_url(&queue.url);
            set.attributes(QueueAttributeName::Policy, Value::from(policy).to_string()).send().await?;
        }
        let subscribe = self.client.subscribe().topic_arn(&self.arn).protocol("sqs").endpoint(&queue.arn);
        subscribe.attributes("RawMessageDelivery", "true").send().await?;
        Ok(())
    }
}

#[async_trait]
impl Service for Topic {
    async fn request(
        &self,
        _: Option<&str>,
        entries: &[Entry],
    ) -> Result<Vec<Result<(), Rejection>>, Trouble> {
        let mut request = self.client.publish_batch().topic_arn(&self.arn);
        for (index, entry) in entries.iter().enumerate() {
            let mut written = PublishBatchRequestEntry::builder().id(index.to_string()).message(&entry.body);
            for (name, value) in &entry.attributes {
                let value =
                    MessageAttributeValue::builder().data_type("String").string_value(value).build()?;
                written = written.message_attributes(name, value);
            }
            if self.arn.ends_with(".fifo") {
                written =
                    written.message_group_id(&entry.group).message_deduplication_id(&entry.deduplication);
            }
            request = request.publish_batch_request_entries(written.build()?);
        }
        let answer = Box::pin(request.send()).await.map_err(|error| failure(error, entries))?;
        let rejected = answer.failed().iter().map(|it| (it.id(), it.sender_fault(), it.code(), it.message()));
        Ok(results(entries.len(), answer.successful().iter().filter_map(|it| it.id()), rejected))
    }
}
