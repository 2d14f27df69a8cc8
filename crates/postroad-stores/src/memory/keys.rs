//! The keyring and its subjects.

use std::collections::BTreeMap;

use async_trait::async_trait;
use postroad_core::store::{
    AnyConnection, DataKey, ErasureRow, KeyEdition, KeyTables, RingKey, Subject, SubjectList, SubjectMark,
    SubjectRow,
};
use postroad_core::{MessageId, Result};

use super::Memory;
use super::tables::{ROW_BYTES, Tables};

#[derive(Debug, Default)]
pub(super) struct Keys {
    ring: BTreeMap<i64, RingKey>,
    subjects: BTreeMap<MessageId, SubjectRow>,
    erasure: i64,
}

impl Keys {
    fn version(&self) -> i64 {
        self.ring.keys().next_back().copied().unwrap_or(0)
    }
}

impl Tables {
    fn subject(&mut self, subject: &Subject) -> &mut SubjectRow {
        self.keys.subjects.entry(subject.id()).or_insert_with(|| {
            self.used += ROW_BYTES;
            SubjectRow { subject: subject.clone(), key: None, hold: None, erasure: None }
        })
    }
}

fn version(row: &SubjectRow) -> Option<i64> {
    row.key.as_ref().map(|key| key.version)
}

#[async_trait]
impl KeyTables for Memory {
    async fn key_edition(&self) -> Result<KeyEdition> {
        self.call(|Tables { keys, .. }| {
            Ok(KeyEdition { version: keys.version(), erasure: keys.erasure, origin: 0 })
        })
        .await
    }

    async fn ring(&self, _: Option<&mut AnyConnection>) -> Result<Vec<RingKey>> {
        self.call(|tables| Ok(tables.keys.ring.values().cloned().collect())).await
    }

    async fn add_to_ring(&self, key: &RingKey, _: Option<&mut AnyConnection>) -> Result<bool> {
        self.call(|Tables { keys, now, .. }| {
            let is_next = key.version > keys.version();
            keys.ring.extend(is_next.then(|| (key.version, RingKey { made: *now, ..key.clone() })));
            Ok(is_next)
        })
        .await
    }

    async fn retire_key(&self, retired: i64) -> Result<bool> {
        self.call(|Tables { keys, .. }| {
            let is_used =
                retired == keys.version() || keys.subjects.values().any(|row| version(row) == Some(retired));
            Ok(!is_used && keys.ring.remove(&retired).is_some())
        })
        .await
    }

    async fn key_uses(&self) -> Result<BTreeMap<i64, u64>> {
        self.call(|tables| {
            let mut uses = BTreeMap::new();
            tables
                .keys
                .subjects
                .values()
                .filter_map(version)
                .for_each(|it| *uses.entry(it).or_default() += 1);
            Ok(uses)
        })
        .await
    }

    async fn subjects(&self, which: &[Subject], _: Option<&mut AnyConnection>) -> Result<Vec<SubjectRow>> {
        self.call(|tables| {
            Ok(which.iter().filter_map(|it| tables.keys.subjects.get(&it.id())).cloned().collect())
        })
        .await
    }

    async fn list_subjects(&self, which: SubjectList, limit: usize) -> Result<Vec<SubjectRow>> {
        self.call(|tables| {
            let is_listed = |(id, row): &(&MessageId, &SubjectRow)| match (which, &row.erasure) {
                (SubjectList::WrappedBy { version: wanted, after }, _) => {
                    Some(**id) > after && version(row) == Some(wanted)
                }
                (SubjectList::Held { after }, _) => Some(**id) > after && row.hold.is_some(),
                (SubjectList::Erased { after }, Some(erasure)) => erasure.number > after,
                (SubjectList::Unverified { after }, Some(it)) => it.number > after && it.verified.is_none(),
                (_, None) => false,
            };
            let mut rows = Vec::from_iter(tables.keys.subjects.iter().filter(is_listed).map(|(_, row)| row));
            rows.sort_by_key(|row| row.erasure.as_ref().map(|erasure| erasure.number));
            Ok(rows.into_iter().take(limit).cloned().collect())
        })
        .await
    }

    async fn put_data_keys(
        &self,
        keys: &[(Subject, DataKey)],
        replaces: Option<i64>,
        _: Option<&mut AnyConnection>,
    ) -> Result<usize> {
        self.call(|tables| {
            tables.check_room(if replaces.is_none() { keys.len() * ROW_BYTES } else { 0 }, 0)?;
            let mut count = 0;
            for (subject, key) in keys {
                if tables.keys.ring.contains_key(&key.version)
                    && let row = tables.subject(subject)
                    && (row.erasure.is_none() && version(row) == replaces)
                {
                    (row.key, count) = (Some(key.clone()), count + 1);
                }
            }
            Ok(count)
        })
        .await
    }

    async fn mark_subject(&self, subject: &Subject, mark: SubjectMark<'_>) -> Result<SubjectRow> {
        self.call(|tables| {
            let (number, at) = (tables.keys.erasure + 1, tables.now);
            let row = tables.subject(subject);
            match (mark, &mut row.erasure) {
                (SubjectMark::Hold(why), None) => row.hold = why.map(Into::into),
                (SubjectMark::Erase(why), None) if row.hold.is_none() => {
                    (row.key, row.erasure) =
                        (None, Some(ErasureRow { number, at, why: why.into(), verified: None }));
                }
                (SubjectMark::Verified, Some(erasure)) => _ = erasure.verified.get_or_insert(at),
                _ => {}
            }
            let row = row.clone();
            tables.keys.erasure = tables.keys.erasure.max(row.erasure.as_ref().map_or(0, |it| it.number));
            Ok(row)
        })
        .await
    }
}
