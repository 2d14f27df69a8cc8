//! Streams, their log, readers and documents.

use std::collections::BTreeMap;

use postroad_core::events::{Appending, Fact, Stream};
use postroad_core::readers::ReaderRow;

use super::*;

impl Model {
    fn stream(&self) -> Stream {
        Stream { tenant: self.tenant(), name: self.any(&["s", "t"]).into() }
    }

    fn append(&self) -> Appending {
        let fact = |_| {
            let given = MessageId::derive(&["event", &self.below(6).to_string()]);
            let id = if self.one_in(3) { given } else { self.entropy.message_id() };
            Fact { id, name: "e".into(), meta: None, body: self.below(100).to_string().into() }
        };
        let expected = self.one_in(3).then(|| self.below(3) as u64);
        Appending {
            stream: self.stream(),
            expected,
            era: None,
            facts: (0..1 + self.below(2)).map(fact).collect(),
            marks: None,
        }
    }

    /// Archives the oldest events that are left, or tries those of the last segment again.
    pub(super) async fn archive(&mut self) {
        let last = self.rig.segment(None).await.unwrap();
        let LogPage { events, era } =
            self.rig.log(last.as_ref().map_or(0, |it| it.last), 1 + self.below(3)).await.unwrap();
        let checksum = self.entropy.message_id();
        if let Some(last) = last.filter(|_| self.one_in(4)) {
            self.answer("again", &self.rig.archive(&last, &[], era).await);
        } else if let Some((first, last)) = events.first().zip(events.last()) {
            let whole =
                Piece { location: self.any(&["x", "y"]).into(), object: "o".into(), bytes: 0..9, checksum };
            let segment = Segment {
                first: first.position.unwrap(),
                last: last.position.unwrap(),
                began: first.at,
                whole,
            };
            let ends = BTreeMap::from_iter(events.iter().map(|event| (event.stream.id(), event.version)));
            let extent = |(stream, version)| Extent { stream, version, bytes: 1..version + 1, checksum };
            self.answer(
                &segment,
                &self.rig.archive(&segment, &Vec::from_iter(ends.into_iter().map(extent)), era).await,
            );
        }
        let position = 1 + self.below(6) as u64;
        self.answer("relocate", &self.rig.relocate(self.any(&["x", "y"]), self.any(&["x", "z"])).await);
        self.answer(("segment", position), &self.rig.segment(Some(position)).await);
        self.answer("time", &self.rig.time_of(position).await);
        self.answer("extent", &self.rig.extent(&self.stream(), self.below(3) as u64).await);
    }

    pub(super) async fn events(&mut self) {
        let (appends, folder) = ([self.append()], Folder::view("v", 1));
        let key = (self.tenant().unwrap_or_default(), self.any(&["a", "B", "é"]).to_owned());
        if self.one_in(2) {
            self.answer(&appends, &self.rig.append(&appends, None).await);
        } else {
            let mut transaction = self.rig.begin().await.unwrap();
            let rows = transaction.lock_reader("r", ReaderLock::Inline).await.unwrap();
            let version = rows.first().map_or(0, |row| row.version) + i64::from(self.one_in(5));
            let row = ReaderRow { name: "r".into(), part: 0, version, state: self.below(100).to_string() };
            self.answer(&rows, &transaction.put_reader(&[row]).await);
            self.answer(&appends, &transaction.append(&appends).await);
            self.answer(&key, &transaction.documents(&folder, std::slice::from_ref(&key), true).await);
            let body = (!self.one_in(4)).then(|| self.below(100).to_string());
            self.answer(&body, &transaction.put_documents(&folder, &[(key.clone(), body.clone())]).await);
            match self.one_in(4) {
                true => self.answer("rolled back", &transaction.rollback().await),
                false => self.answer("kept", &transaction.commit(self.node(), &[]).await),
            }
        }
        let head = self.rig.place_events().await.unwrap().head;
        let (after, limit) = (self.below(head as usize + 1) as u64, 1 + self.below(3));
        self.answer(("log", head, after, limit), &self.rig.log(after, limit).await.map(|page| page.events));
        let page = self.rig.stream(&self.stream(), self.below(3) as u64, limit).await;
        self.answer("stream", &page.map(|page| (page.version, page.events)));
        self.answer("documents", &self.rig.documents(&folder, &key, limit).await);
        self.answer("readers", &self.rig.readers(None).await);
    }
}
