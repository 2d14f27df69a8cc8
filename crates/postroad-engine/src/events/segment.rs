//! The stored format of an archived segment: JSON Lines, by stream and version, so that one stream is one range of bytes.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use postroad_core::events::{Fact, StoredEvent, Stream};
use postroad_core::store::{Extent, Piece};
use postroad_core::{BoxError, Counter, MessageId, Result, Timestamp, faults};
use serde::{Deserialize, Serialize};

use crate::context::Context;

#[derive(Serialize, Deserialize)]
struct Line {
    position: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
    stream: String,
    version: u64,
    at: Timestamp,
    id: MessageId,
    #[serde(rename = "type")]
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    marks: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    meta: Option<String>,
    /// A body that is not UTF-8 is in `base64`.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
}

pub(super) fn checksum(text: &str) -> MessageId {
    MessageId::derive(&["segment", text])
}

/// Sorts the events, and returns their text with each stream's place in it.
pub(super) fn write(events: &mut [StoredEvent]) -> (String, Vec<Extent>) {
    events.sort_by(|a, b| (&a.stream, a.version).cmp(&(&b.stream, b.version)));
    let (mut text, mut extents) = (String::new(), Vec::new());
    for stream in events.chunk_by(|a, b| a.stream == b.stream) {
        let start = text.len();
        for StoredEvent { position, stream, version, at, marks, fact } in stream.iter().cloned() {
            let (Stream { tenant, name: stream }, Fact { id, name, meta, body }) = (stream, fact);
            let (body, base64) = match String::from_utf8(body) {
                Ok(text) => (Some(text), None),
                Err(bytes) => (None, Some(BASE64_STANDARD.encode(bytes.as_bytes()))),
            };
            let line = Line { position, tenant, stream, version, at, id, name, marks, meta, body, base64 };
            text.extend([&*serde_json::to_string(&line).unwrap_or_default(), "\n"]);
        }
        extents.extend(stream.last().map(|last| Extent {
            stream: last.stream.id(),
            version: last.version,
            bytes: start as u64..text.len() as u64,
            checksum: checksum(&text[start..]),
        }));
    }
    (text, extents)
}

fn parse(bytes: &[u8], expected: MessageId) -> Result<Vec<StoredEvent>, BoxError> {
    let text = str::from_utf8(bytes)
        .ok()
        .filter(|text| checksum(text) == expected)
        .ok_or("it fails its checksum")?;
    let event = |line| {
        let Line { position, tenant, stream, version, at, id, name, marks, meta, body, base64 } =
            serde_json::from_str(line)?;
        let body =
            body.map_or_else(|| BASE64_STANDARD.decode(base64.unwrap_or_default()), |text| Ok(text.into()))?;
        let (stream, fact) = (Stream { tenant, name: stream }, Fact { id, name, meta, body });
        Ok(StoredEvent { position, stream, version, at, marks, fact })
    };
    text.lines().map(event).collect()
}

/// A segment as it is written again once it has been read, for a fuzzer.
pub fn rewritten_segment(text: &str) -> Option<String> {
    parse(text.as_bytes(), checksum(text)).ok().map(|mut events| write(&mut events).0)
}

pub(super) async fn fetch(context: &Context, piece: &Piece) -> Result<Vec<StoredEvent>> {
    let Piece { location, object, bytes, checksum } = piece;
    context.monitor.count(Counter::ArchiveReads, 1);
    let fetched = context.wiring.events.objects.get(location, object, bytes.clone()).await;
    let events = fetched.map_err(BoxError::from).and_then(|bytes| parse(&bytes, *checksum));
    events.map_err(|why| faults::HISTORY_UNREACHABLE.error(format!("cannot read {location}/{object}: {why}")))
}
