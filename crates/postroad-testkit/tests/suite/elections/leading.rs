//! Nodes that hold their election on a real server.

use postroad::faults;
use postroad_core::store::LEADER;
use postroad_testkit::servers::{ElectionKind, ElectionServer};
use postroad_testkit::{Kind, TestStore};

use super::rig::on_servers;
use crate::agents::crew::Crew;
use crate::commands::programs::{command, run};
use crate::engine::lab::{reports, start};

on_servers! { nodes_hand_the_lead_on_and_one_command_repairs_a_record_that_was_lost }

async fn nodes_hand_the_lead_on_and_one_command_repairs_a_record_that_was_lost(kind: ElectionKind) {
    let (Some(server), Some(store)) = (ElectionServer::shared(kind), TestStore::new(Kind::Memory)) else {
        return;
    };
    let (crew, url) = (Crew::new(2), server.url());
    let first = start(crew.quick("a").election(&url), &store).await;
    assert_eq!(crew.lease(LEADER).await.token(), 1);
    let second = start(crew.quick("b").election(&url), &store).await;
    crew.spreads("a1 b1").await;
    first.shutdown().await.unwrap();
    crew.runs_on(LEADER, Some("b")).await;
    assert_eq!(crew.tokens(LEADER), [1, 2]);

    server.overwrite("crew", None);
    reports(second.bus(), faults::TOKEN_REGRESSED).await;
    crew.runs_on(LEADER, None).await;
    crew.spreads("b2").await;
    let mut repair = command(&store, "tokens repair --yes --app crew --election");
    run(repair.arg(&url), b"").await.ended(0, "raised the highest token");
    assert!(crew.lease(LEADER).await.token() > 1_000_000_000);
}
