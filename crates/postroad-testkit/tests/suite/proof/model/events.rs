//! Streams, their log, readers and documents.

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
            facts: (0..1 + self.below(2)).map(fact).collect(),
            marks: None,
        }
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
        self.answer(("log", head, after, limit), &self.rig.log(after, limit).await);
        self.answer("stream", &self.rig.stream(&self.stream(), self.below(3) as u64, limit).await);
        self.answer("documents", &self.rig.documents(&folder, &key, limit).await);
        self.answer("readers", &self.rig.readers(None).await);
    }
}
