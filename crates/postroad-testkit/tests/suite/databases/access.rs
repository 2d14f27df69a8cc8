//! Getting into PostgreSQL: URLs, passwords and TLS.

use std::sync::{Arc, Mutex};

use postroad::{Bus, StoreOptions, faults};
use postroad_core::lock;
use postroad_testkit::conformance::refusal;
use postroad_testkit::servers::Postgres;

use super::shop::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_new_connection_uses_the_rotated_password() {
    let Some(db) = Db::shared().await else { return };
    let (url, role) = (db.node_role("app").await, format!("{}_app", db.name()));
    let password = Arc::new(Mutex::new("first".to_owned()));
    let vault = password.clone();
    let options = StoreOptions::new(url.replace(":first@", "@"))
        .password_from(move || std::future::ready(Ok::<_, std::io::Error>(lock(&vault).clone())));
    let node = shop().heartbeat(QUICK_BEAT, DAY).start(options).await.unwrap();
    db.until_beats(1).await;

    db.sql(&format!("alter role {role} password 'second'")).await;
    let sessions = format!("pg_stat_activity where usename = '{role}'");
    db.sql(&format!("select pg_terminate_backend(pid, 60000) from {sessions}")).await;
    until_seen(&node, faults::HEARTBEAT_FAILED).await;
    *lock(&password) = "second".into();
    db.bus().await.send_all(jobs(0..6)).await.unwrap();
    db.assert_done(6).await;
    db.until_beats(2).await;
    db.until_session(true, LISTENER).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_wrong_password_is_refused_and_never_shown() {
    let Some(db) = Db::shared().await else { return };
    let error = Bus::connect(db.role("app").await.replace(":first@", ":s3cret@")).await.unwrap_err();
    assert!(error.is(faults::STORE_REFUSED) && !error.to_string().contains("s3cret"), "{error}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_bad_parameter_is_refused_by_name() {
    let Some(db) = Db::shared().await else { return };
    for (parameter, named) in [("shema=x", "shema"), ("schema=A-b", "`schema`"), ("pooler=yes", "`pooler`")] {
        let error = Bus::connect(format!("{}?{parameter}", db.url)).await.unwrap_err();
        assert!(error.is(faults::BAD_STORE_URL) && error.message().contains(named), "{error}");
    }
    assert_eq!(refusal(Bus::connect(StoreOptions::new(&db.url).max_connections(7)).await), "bad-store-url");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_database_that_is_not_utf8_is_refused() {
    let Some(db) = Db::shared().await else { return };
    db.sql(&format!("create database {}_latin template template0 encoding 'LATIN1'", db.name())).await;
    let error = Bus::connect(format!("{}_latin", db.url)).await.unwrap_err();
    assert!(error.is(faults::STORE_UNSUPPORTED) && error.message().contains("LATIN1"), "{error}");
}

/// Nothing in this process installs a rustls provider.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tls_with_verify_full_covers_every_connection() {
    let Some(server) = Postgres::start_with_tls() else { return };
    let db = Db::new(&server.database()).await;
    let verified = format!("{}?sslmode=verify-full", db.url);
    assert_eq!(refusal(Bus::connect(&verified).await), "store-unavailable");
    assert_eq!(refusal(Bus::connect(format!("{}?sslmode=disable", db.url)).await), "store-refused");

    let node = shop().start(format!("{verified}&sslrootcert={}", server.ca_file().display())).await.unwrap();
    node.bus().send_all(jobs(0..3)).await.unwrap();
    db.assert_done(3).await;
    db.until("(select beats from postroad.nodes) > 0").await;
    db.until_session(true, LISTENER).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_tenants_store_uses_its_rotated_password_too() {
    let (Some(main), Some(db)) = (Db::shared().await, Db::shared().await) else { return };
    let (url, role) = (db.role("app").await, format!("{}_app", db.name()));
    db.sql(&format!("alter role {role} superuser")).await;
    let password = Arc::new(Mutex::new("first".to_owned()));
    let vault = password.clone();
    let options = StoreOptions::new(&main.url).locate_tenants(move |_, options| {
        let vault = vault.clone();
        let password = move || std::future::ready(Ok::<_, std::io::Error>(lock(&vault).clone()));
        std::future::ready(Ok::<_, std::io::Error>(options.password_from(password)))
    });
    let node = shop().start(options).await.unwrap();
    node.bus().add_tenant(postroad::Tenant::new("t").at_url(url.replace(":first@", "@"))).await.unwrap();
    for (first, next) in [(0, "second"), (3, "third")] {
        // By way of the main store, so that no send meets a connection that has just been ended.
        let mut transaction = main.postgres().begin().await.unwrap();
        node.bus()
            .within(&mut transaction)
            .send_all(jobs(first..first + 3).map(|job| job.tenant("t")))
            .await
            .unwrap();
        transaction.commit().await.unwrap();
        db.until(&format!("(select count(*) from effects) = {}", (first + 3) * 2)).await;
        db.sql(&format!("alter role {role} password '{next}'")).await;
        *lock(&password) = next.into();
        db.sql(&format!(
            "select pg_terminate_backend(pid, 60000) from pg_stat_activity where usename = '{role}'"
        ))
        .await;
    }
    db.assert_done(6).await;
}
