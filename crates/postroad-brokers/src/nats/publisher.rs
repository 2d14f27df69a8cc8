//! Publishing, with the stream's answers to all the frames of a call on one subscription.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::{HeaderMap, HeaderName, HeaderValue, Message, Subject};
use async_trait::async_trait;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Line, is_subject, is_the_servers};
use crate::{Frame, Sender, Shipped, Trouble};

/// JetStream's codes for a message, and for headers, over the stream's limit.
const TOO_LARGE: [u64; 2] = [10_054, 10_097];
/// A caller's subject that has a subscriber and no stream gives no answer at all.
const REPLY_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Publisher {
    pub line: Line,
    pub subject: Subject,
}

#[derive(Default, Deserialize)]
struct Answer {
    seq: Option<u64>,
    error: Option<Refusal>,
}

#[derive(Deserialize)]
struct Refusal {
    err_code: Option<u64>,
    description: String,
}

impl Publisher {
    fn subject(&self, frame: &Frame) -> Subject {
        frame.address.as_deref().map_or_else(|| self.subject.clone(), Subject::from)
    }

    /// `names` has those that earlier frames of the call have had.
    fn headers<'a>(
        &self,
        frame: &'a Frame,
        most: usize,
        names: &mut BTreeMap<&'a str, Option<HeaderName>>,
    ) -> Result<HeaderMap, Trouble> {
        // A caller must not have us call the server's own API.
        let subject = &*self.subject(frame);
        if !is_subject(subject) || subject.starts_with('$') {
            return Err(Trouble::refused(format!("{subject:?} is no subject to publish to")));
        }
        let mut headers = HeaderMap::new();
        for (name, value) in frame.all_headers().filter(|(name, _)| !is_the_servers(name)) {
            let parsed = names.entry(name).or_insert_with(|| name.parse().ok()).clone();
            let header = parsed.zip(value.parse::<HeaderValue>().ok());
            let (name, value) =
                header.ok_or_else(|| Trouble::refused(format!("NATS cannot carry its header {name:?}")))?;
            headers.insert(name, value);
        }
        // The server would hang up.
        let size = frame.size() + 4 * headers.len() + 12;
        if size > most {
            return Err(Trouble::refused(format!("it has {size} bytes, and the server takes {most}")));
        }
        Ok(headers)
    }

    fn unheard(&self, frame: &Frame) -> Trouble {
        let subject = &*self.subject(frame);
        match frame.address {
            Some(_) => Trouble::failed(format!("no stream answers for its caller's subject {subject:?}")),
            None => Trouble::away(format!("no stream has the subject {subject:?}")),
        }
    }

    fn judge(&self, frame: &Frame, answer: &Message) -> Shipped {
        match serde_json::from_slice(&answer.payload).unwrap_or_default() {
            Answer { error: Some(Refusal { err_code: Some(code), description }), .. }
                if TOO_LARGE.contains(&code) =>
            {
                Err(Trouble::refused(description))
            }
            Answer { error: Some(refusal), .. } => Err(Trouble::away(refusal.description)),
            Answer { seq: Some(1..), .. } => Ok(None),
            _ => Err(self.unheard(frame)),
        }
    }

    /// Fills in a result for each frame that has one.
    async fn publish(&self, frames: &[&Frame], results: &mut [Option<Shipped>]) -> Result<(), Trouble> {
        let client = &self.line.client;
        let (inbox, most) = (client.new_inbox(), client.max_payload());
        let mut answers = client.subscribe(format!("{inbox}.*")).await.map_err(Trouble::hung_up)?;
        // Of those that are unanswered: how many there are, and how many of them are no replies.
        let (mut open, mut own) = (0, 0);
        let mut names = BTreeMap::new();
        for (index, frame) in frames.iter().enumerate() {
            match self.headers(frame, most, &mut names) {
                Ok(headers) => {
                    let body = frame.body.clone().into();
                    let published = client.publish_with_reply_and_headers(
                        self.subject(frame),
                        [&inbox, ".", &index.to_string()].concat(),
                        headers,
                        body,
                    );
                    published.await.map_err(Trouble::hung_up)?;
                    (open, own) = (open + 1, own + usize::from(frame.address.is_none()));
                }
                Err(trouble) => results[index] = Some(Err(trouble)),
            }
        }
        while open > 0 {
            let next = if own > 0 {
                Ok(answers.next().await)
            } else {
                timeout(REPLY_PATIENCE, answers.next()).await
            };
            let Ok(answer) = next else { break };
            let answer = answer.ok_or_else(|| Trouble::hung_up("the connection is closed"))?;
            let index = answer.subject.rsplit('.').next().and_then(|index| index.parse::<usize>().ok());
            let Some(index) = index.filter(|index| results.get(*index) == Some(&None)) else { continue };
            results[index] = Some(self.judge(frames[index], &answer));
            (open, own) = (open - 1, own - usize::from(frames[index].address.is_none()));
        }
        Ok(())
    }
}

#[async_trait]
impl Sender for Publisher {
    async fn send(&self, frames: &[&Frame]) -> Vec<Shipped> {
        let mut results = vec![None; frames.len()];
        let lost = self.line.while_open(self.publish(frames, &mut results)).await.flatten().err();
        let unanswered = |frame| Err(lost.clone().unwrap_or_else(|| self.unheard(frame)));
        frames
            .iter()
            .zip(results)
            .map(|(frame, result)| result.unwrap_or_else(|| unanswered(frame)))
            .collect()
    }

    fn is_open(&self) -> bool {
        self.line.is_open()
    }
}
