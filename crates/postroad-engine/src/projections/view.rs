//! Ready-made projections: a JSON document for each key.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use postroad_core::readers::ReaderKind;
use postroad_core::store::{Folder, Key};
use postroad_core::{faults, limits};
use postroad_keyring::Keys;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::builders::options;
use super::erased::GAP;
use super::handler::Erased;
use super::{Definition, Fold};
use crate::events::names;
use crate::keyring::{Drafts, Made, note_sources, unreadable};
use crate::messages::decode_json;
use crate::{Event, Json, Message, Result};

type Change<V> = Box<dyn Fn(&mut Option<V>, &Event) + Send>;
/// Gives the keys that an event concerns, and what it does to each of their documents.
type Rule<V> = Arc<dyn Fn(&Event) -> Result<(Vec<String>, Change<V>)> + Send + Sync>;
type Rules<V> = Vec<(&'static str, Rule<V>)>;

/// Folds events into documents of the type `V`, with no SQL and no table of yours. Each begins as `V::default()`.
///
/// ```
/// use postroad::{App, Bus, View};
///
/// # #[derive(serde::Serialize, serde::Deserialize, postroad::Message)]
/// # #[message(name = "deposited")]
/// # struct Deposited { cents: i64 }
/// let balances = View::new("balances").on(|balance: &mut i64, deposited: &Deposited, _| *balance += deposited.cents);
/// let app = App::new("bank").view(balances);
///
/// async fn balance(bus: &Bus) -> Result<Option<i64>, postroad::Error> {
///     bus.projection("balances").get("account-17").await
/// }
/// ```
#[must_use]
pub struct View<V>(Definition, Rules<V>);

impl<V: Default + Serialize + DeserializeOwned + Send + 'static> View<V> {
    pub fn new(name: impl Into<String>) -> Self {
        Self(Definition::new(ReaderKind::View, name.into()), Vec::new())
    }

    /// What an event does to the document whose key is its stream's name.
    pub fn on<E: Message>(self, evolve: impl Fn(&mut V, &E, &Event) + Send + Sync + 'static) -> Self {
        self.on_keys(|_: &E, event| [event.stream().to_owned()], evolve)
    }

    /// What an event does to each of the documents that `keys` names, once, so that many streams can meet in one.
    pub fn on_keys<E: Message, K: IntoIterator<Item = String>>(
        self,
        keys: impl Fn(&E, &Event) -> K + Send + Sync + 'static,
        evolve: impl Fn(&mut V, &E, &Event) + Send + Sync + 'static,
    ) -> Self {
        self.rule(keys, move |document, content, event| {
            evolve(document.get_or_insert_default(), content, event)
        })
    }

    /// An event of this type removes the document whose key is its stream's name.
    pub fn remove_on<E: Message>(self) -> Self {
        self.remove_on_keys(|_: &E, event| [event.stream().to_owned()])
    }

    /// An event of this type removes the documents that `keys` names.
    pub fn remove_on_keys<E: Message, K: IntoIterator<Item = String>>(
        self,
        keys: impl Fn(&E, &Event) -> K + Send + Sync + 'static,
    ) -> Self {
        self.rule(keys, |document, _, _| *document = None)
    }

    fn rule<E: Message, K: IntoIterator<Item = String>>(
        mut self,
        keys: impl Fn(&E, &Event) -> K + Send + Sync + 'static,
        change: impl Fn(&mut Option<V>, &E, &Event) + Send + Sync + 'static,
    ) -> Self {
        let change = Arc::new(change);
        let rule: Rule<V> = Arc::new(move |event| {
            let (content, change) = (event.content::<E>()?, change.clone());
            let keys = keys(&content, event).into_iter().collect();
            Ok((keys, Box::new(move |document, event| change(document, &content, event))))
        });
        self.1.extend(names::<E>().map(|name| (name, rule.clone())));
        self
    }

    options!(inline);
    options!(following);
    options!(all);

    pub(crate) fn definition(self) -> Definition {
        let Self(mut definition, rules) = self;
        let names = Vec::from_iter(rules.iter().map(|(name, _)| *name));
        if !names.is_empty() {
            definition.add(Erased::new(names, true, rules, |rules, events, fold| {
                Ok(Box::pin(apply(rules, events, fold)))
            }));
        }
        definition
    }
}

async fn apply<V: Serialize + DeserializeOwned>(
    rules: &Rules<V>,
    events: &[Event],
    mut fold: Fold<'_>,
) -> Result {
    let (mut changes, mut places) = (Vec::new(), BTreeMap::<Key, usize>::new());
    let (context, name, mut sources) = (fold.pass.context, &fold.pass.definition.name, Vec::new());
    for event in events {
        // Before it is read, since they may be erased in between.
        let subjects = Vec::from_iter(event.keys.living());
        let rule = event.names().find_map(|name| rules.iter().find(|(own, _)| *own == name));
        let Some((keys, change)) = rule.map(|(_, rule)| rule(event)).transpose()? else { continue };
        let place = |key: String| {
            limits::check_text("the document's key", &key)?;
            let (next, key): (_, Key) = (places.len(), (event.tenant().unwrap_or_default().into(), key));
            let made = || Made { by: name.clone(), is_view: true, key: key.clone() };
            sources.extend(subjects.iter().map(|subject| (subject.clone(), made())));
            Ok(*places.entry(key).or_insert(next))
        };
        changes.push((keys.into_iter().map(place).collect::<Result<BTreeSet<_>>>()?, change, event));
    }
    let (folder, shared) = (Folder::view(&fold.pass.definition.name, fold.pass.generation), fold.pass.shared);
    let work = fold.work().await?;
    let stored = work.documents(&folder, &Vec::from_iter(places.keys().cloned()), shared).await?;
    let mut keys = Vec::from_iter(stored.iter().map(|(key, body)| keys_of(key, body)));
    context.unlock(keys.iter_mut().collect(), Some(work.connection())).await;
    let mut written = {
        let (mut documents, mut gaps) = (Vec::from_iter(places.iter().map(|_| None)), BTreeSet::new());
        for ((key, body), keys) in stored.into_iter().zip(keys) {
            match places.get(&key) {
                Some(place) if body == GAP => _ = gaps.insert(*place),
                Some(place) => documents[*place] = Some(document::<V>(&key, &keys, &body)?),
                None => {}
            }
        }
        for (places, change, event) in changes {
            places.difference(&gaps).for_each(|place| change(&mut documents[*place], event));
        }
        let write = |(key, place): (Key, usize)| {
            let body = documents[place].as_ref().map(Json::raw).transpose()?;
            let body = body.map(|body| String::from(Box::<str>::from(body)));
            limits::check_size("a document", body.as_ref().map_or(0, String::len), limits::STATE_BYTES)?;
            Ok((key, body.or_else(|| gaps.contains(&place).then(|| GAP.into()))))
        };
        places.into_iter().map(write).collect::<Result<Vec<_>>>()?
    };
    let drafts = Drafts::of(written.iter_mut().filter_map(|(key, body)| Some((tenant(key), body.as_mut()?))));
    drafts.seal_or_erase(context, Some(work.connection())).await?;
    work.put_documents(&folder, &written).await?;
    Ok(note_sources(work, sources).await?)
}

fn tenant((tenant, _): &Key) -> Option<&str> {
    Some(&**tenant).filter(|tenant| !tenant.is_empty())
}

/// They are yet to be filled in.
pub(super) fn keys_of(key: &Key, body: &str) -> Keys {
    Keys::of(tenant(key), body.as_bytes())
}

pub(super) fn document<V: DeserializeOwned>(
    (_, key): &Key,
    keys: &Keys,
    body: &str,
) -> postroad_core::Result<V> {
    decode_json(keys, body.as_bytes()).map_err(|error| {
        let what = format!("the document {key:?} does not fit its type, so rebuild its view");
        unreadable(faults::UNDECODABLE, what, &error)
    })
}

impl<V> Clone for View<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}

impl<V> fmt::Debug for View<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}
