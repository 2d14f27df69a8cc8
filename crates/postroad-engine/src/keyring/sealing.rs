//! Sealing drafts on their way into a store, and fetching the keys of what has come out of one.

use std::collections::BTreeMap;

use postroad_core::store::{AnyConnection, Effects};
use postroad_core::{Answer, Error, Letter, Result};
use postroad_keyring::{Keys, Within, token};

use crate::context::Context;
use crate::{Event, Step};

/// The texts that have drafts, each with the keys that it needs.
#[derive(Default)]
#[must_use]
pub(crate) struct Drafts<'a>(Vec<(Keys, &'a mut dyn Text)>);

pub(crate) trait Text: AsRef<[u8]> + Send {
    fn set(&mut self, sealed: Vec<u8>);
}

impl Text for Vec<u8> {
    fn set(&mut self, sealed: Vec<u8>) {
        *self = sealed;
    }
}

impl Text for String {
    fn set(&mut self, sealed: Vec<u8>) {
        *self = String::from_utf8_lossy(&sealed).into_owned();
    }
}

impl<'a> Drafts<'a> {
    pub fn of<T: Text + 'a>(texts: impl IntoIterator<Item = (Option<&'a str>, &'a mut T)>) -> Self {
        Self::default().and(texts)
    }

    fn and<'t, T: Text + 'a>(
        mut self,
        texts: impl IntoIterator<Item = (Option<&'t str>, &'a mut T)>,
    ) -> Self {
        for (tenant, text) in texts.into_iter().take_while(|_| token::any_drafts()) {
            let keys = Keys::of_drafts(tenant, (*text).as_ref());
            if !keys.is_empty() {
                self.0.push((keys, text));
            }
        }
        self
    }

    pub fn of_letters(letters: &'a mut [Letter]) -> Self {
        Self::of(
            letters
                .iter_mut()
                .map(|Letter { envelope, .. }| (envelope.tenant.as_deref(), &mut envelope.body)),
        )
    }

    /// A reply belongs to the tenant that `asked` gives for its request.
    pub fn of_effects<'t>(
        effects: &'a mut Effects,
        asked: impl Fn(postroad_core::MessageId) -> Option<&'t str>,
    ) -> Self {
        let replies =
            effects.replies.iter_mut().filter_map(|it| Some((asked(it.request), it.body.as_mut().ok()?)));
        let letters =
            effects.letters.iter_mut().map(|Letter { envelope, .. }| match Answer::request_of(envelope) {
                Some(request) => (asked(request), &mut envelope.body),
                None => (envelope.tenant.as_deref(), &mut envelope.body),
            });
        let mut drafts = Self::default().and(letters).and(replies);
        let Some(changes) = effects.changes.as_deref_mut().filter(|_| token::any_drafts()) else {
            return drafts;
        };
        let mut tenants = BTreeMap::new();
        for (_, record) in &mut changes.records {
            let tenant = *tenants.entry(record.id).or_insert(record.tenant.as_deref());
            drafts = drafts.and([(tenant, &mut record.state), (tenant, &mut record.progress)]);
        }
        drafts.and(changes.pages.iter_mut().map(|(id, _, page)| (tenants.get(id).copied().flatten(), page)))
    }

    /// For a caller that can be told: it fails if any is of a subject that has been erased.
    pub async fn seal(self, context: &Context, within: Within<'_>) -> Result<()> {
        self.encrypt(context, within).await?.map_or(Ok(()), Err)
    }

    /// For work that must go on: what is of an erased subject is stored as erased, and that is reported.
    pub async fn seal_or_erase(self, context: &Context, within: Within<'_>) -> Result<()> {
        if let Some(lost) = self.encrypt(context, within).await? {
            let why = format!("a value is stored as erased, since {}", lost.message());
            context.monitor.report("", &lost.fault().error(why));
        }
        Ok(())
    }

    async fn encrypt(mut self, context: &Context, within: Within<'_>) -> Result<Option<Error>> {
        let mut lost = None;
        if !self.0.is_empty() {
            let mut all = Vec::from_iter(self.0.iter_mut().map(|(keys, _)| keys));
            context.vault.fill(&mut all, true, context.in_main(within)).await;
        }
        for (keys, text) in self.0 {
            keys.seal((*text).as_ref(), &mut lost)?
                .into_iter()
                .for_each(|mut it| text.set(std::mem::take(&mut it)));
        }
        Ok(lost)
    }
}

impl Context {
    fn in_main<'a>(&self, within: Within<'a>) -> Within<'a> {
        within.filter(|_| self.site.is_main())
    }

    /// Fills in keys for reading.
    pub async fn unlock(&self, mut all: Vec<&mut Keys>, within: Within<'_>) {
        all.retain(|keys| !keys.is_empty());
        if !all.is_empty() {
            self.vault.fill(&mut all, false, self.in_main(within)).await;
        }
    }

    pub async fn unlock_events(&self, events: &mut [Event], within: Within<'_>) {
        self.unlock(Vec::from_iter(events.iter_mut().map(|event| &mut event.keys)), within).await;
    }

    /// The keys for reading some texts of one tenant.
    pub async fn keys(&self, tenant: Option<&str>, texts: &[&[u8]]) -> Keys {
        let mut keys = Keys::default();
        texts.iter().for_each(|text| keys.want(tenant, text));
        if !keys.is_empty() {
            self.unlock(vec![&mut keys], None).await;
        }
        keys
    }
}

impl Step {
    /// That of its transaction, if it has begun one.
    pub(crate) fn within(&mut self) -> Option<&mut AnyConnection> {
        self.transaction().as_mut().map(|transaction| transaction.connection())
    }

    /// Seals all that it is to commit.
    pub(crate) async fn seal(&mut self) -> Result<()> {
        let Self { context, deliveries, output, transaction, .. } = self;
        let elsewhere = &output.asked_in;
        let asked = |request| elsewhere.get(&request).map_or(deliveries[0].tenant(), Option::as_deref);
        let transaction = transaction.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        let within = transaction.as_mut().map(|transaction| transaction.connection());
        Drafts::of_effects(&mut output.effects, asked).seal_or_erase(context, within).await
    }
}
