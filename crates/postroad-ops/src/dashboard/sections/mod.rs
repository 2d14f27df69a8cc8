//! One file for each part of the dashboard, with its pages, readings and changes.

mod audit;
mod cluster;
mod dead_letters;
mod flow;
mod groups;
mod instances;
mod keyring;
mod limits;
mod messages;
mod overview;
mod projections;
mod queues;
mod repairs;
mod schedules;
mod tenants;
mod tracking;
mod transports;
mod why;

use super::routes::Routes;

/// In the order of the menu.
const SECTIONS: &[fn(Routes) -> Routes] = &[
    overview::add,
    queues::add,
    dead_letters::add,
    messages::add,
    tracking::add,
    schedules::add,
    groups::add,
    limits::add,
    instances::add,
    repairs::add,
    flow::add,
    projections::add,
    transports::add,
    cluster::add,
    tenants::add,
    keyring::add,
    audit::add,
    why::add,
];

pub(super) fn add(routes: Routes) -> Routes {
    SECTIONS.iter().fold(routes, |routes, add| add(routes))
}

/// What every section uses.
mod prelude {
    pub(super) use askama::Template;
    pub(super) use axum::response::Response;
    pub(super) use postroad_core::{Result, faults};
    pub(super) use serde::{Deserialize, Serialize};
    pub(super) use utoipa::{IntoParams, ToSchema};

    pub(super) use crate::dashboard::cache::Cached;
    pub(super) use crate::dashboard::changes::Question;
    pub(super) use crate::dashboard::openapi::Paged;
    pub(super) use crate::dashboard::params::{Id, Nothing, bad, parsed};
    pub(super) use crate::dashboard::problem::html;
    pub(super) use crate::dashboard::routes::Routes;
    pub(super) use crate::dashboard::visit::{Visit, counted, rows};
}
