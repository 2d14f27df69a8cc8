//! `postroad advice`.

use postroad_core::store::Store;
use postroad_engine::Advice;
use serde_json::json;

use super::Apps;
use crate::commands::console::{Console, Result, Stop, Table};

pub(crate) async fn run(console: &Console, store: &dyn Store, apps: Apps) -> Result {
    let (mut table, mut found) = (Table::new(console.json, &["APP", "NODES", "ADVISED", "WHY"]), false);
    for app in apps.names(store).await? {
        let nodes = store.glance(&app).await?.nodes.into_iter();
        let mut told = nodes.filter_map(|node| serde_json::from_value::<Advice>(node.vitals.advice?).ok());
        let Some(advice) = told.next() else { continue };
        let mut data = json!(advice);
        (data["app"], found) = (app.as_str().into(), true);
        table.row(&data, &[&app, &advice.current, &advice.nodes, &advice.why])?;
    }
    if !found {
        // A scaler must not take silence for "no nodes".
        return Err(Stop::Failed("no leader has given advice: see `postroad nodes`, and try again".into()));
    }
    table.finish("advice")
}
