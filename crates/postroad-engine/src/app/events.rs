//! The parts of an app that concern events.

use std::collections::BTreeSet;
use std::sync::Arc;

use postroad_core::store::Objects;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::App;
use crate::projections::Definition;
use crate::steps::erase;
use crate::{Aggregate, Decision, Materialized, Message, Projection, Reader, View};

impl App {
    /// Handles a type with an aggregate: `stream` names the stream that a message is for, and `decide` returns events
    /// or a refusal. The reply is a `Result<u64, R>`, with the stream's new version. See [`Step::decide`](crate::Step::decide).
    pub fn decide<S, M, D, R>(
        self,
        aggregate: &Aggregate<S>,
        stream: impl Fn(&M) -> String + Send + Sync + 'static,
        decide: impl Fn(&S, &M) -> Result<D, R> + Send + Sync + 'static,
    ) -> Self
    where
        S: Default + Send + 'static,
        M: Message + Sync,
        D: Into<Decision> + 'static,
        R: Serialize + Send + 'static,
    {
        let call =
            erase::<_, M, Result<u64, R>>((aggregate.clone(), stream, decide), |parts, message, step| {
                let (aggregate, stream, decide) = parts;
                Box::pin(async move {
                    Ok(step.decide(aggregate, &stream(&message), |state| decide(state, &message)).await?)
                })
            });
        self.register::<M>(None, call)
    }

    /// Reads each stored event of the type `Old` as a `New`. Upcasters chain, and the stored event never changes.
    pub fn upcast<Old: Message, New: Message>(
        mut self,
        upcast: impl Fn(Old) -> New + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.events.upcasters).add(upcast);
        self
    }

    /// Runs a projection, under the name `app/name`.
    pub fn projection(self, projection: Projection) -> Self {
        self.following(projection.0)
    }

    /// Keeps a view, under the name `app/name`.
    pub fn view<V: Default + Serialize + DeserializeOwned + Send + 'static>(self, view: View<V>) -> Self {
        self.following(view.definition())
    }

    /// Runs a catch-up reader, under the name `app/name`.
    pub fn reader(self, reader: Reader) -> Self {
        self.following(reader.0)
    }

    /// Refreshes a materialized view, under the name `app/name`.
    pub fn materialized(self, view: Materialized) -> Self {
        self.following(view.0)
    }

    /// Keeps archives there, whatever their locations.
    #[doc(hidden)]
    pub fn objects(mut self, objects: Arc<dyn Objects>) -> Self {
        self.events.objects = objects;
        self
    }

    fn following(mut self, definition: Definition) -> Self {
        self.events.readers.push(Arc::new(definition.of_app(&self.name)));
        self
    }

    pub(super) fn event_mistakes(&self) -> Vec<String> {
        let (mut found, mut seen) = (Vec::from_iter(self.events.upcasters.mistakes()), BTreeSet::new());
        let mut tables = BTreeSet::new();
        for definition in &self.events.readers {
            let mut mistakes = definition.mistakes();
            if !seen.insert(&definition.name) {
                mistakes.push("has the name of another".into());
            }
            for table in definition
                .tables
                .iter()
                .filter(|table| !tables.insert((&definition.ancillary, table.to_lowercase())))
            {
                mistakes.push(format!(
                    "has the table {table}, which is declared already: a rebuild replaces all its rows"
                ));
            }
            let is_declared = |store: &str| {
                self.ancillaries.iter().any(|(name, ..)| *store == format!("{}/{name}", self.name))
            };
            if let Some(store) = definition.ancillary.as_deref().filter(|store| !is_declared(store)) {
                mistakes.push(format!("is in the ancillary store {store:?}, which the app does not have"));
            }
            found.extend(mistakes.into_iter().map(|mistake| format!("{definition} {mistake}")));
        }
        found
    }
}
