//! `postroad.send` and `postroad.publish`.

use postroad::Outgoing;
use postroad_core::store::{Shelf, Stored};
use postroad_core::{Meta, Timestamp};
use postroad_testkit::conformance::*;

use super::shop::*;

/// Without what differs between any two sends.
fn comparable(message: Stored) -> (Meta, Stored) {
    let mut payload = message.payload.unwrap();
    let (meta, time) = (Meta::decode(payload.meta.take().as_deref()).unwrap(), Timestamp::default());
    (meta, Stored { seq: 0, sent_at: time, due: time, size: 0, payload: Some(payload), ..message })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_body_is_a_literal_text_json_or_jsonb() {
    let Some(db) = Db::shared().await else { return };
    let rig = Rig::at(&db.url).await;
    for cast in ["", "::text", "::json", "::jsonb"] {
        db.sql(&format!(
            r#"select postroad.send(queue => 'q', type => 'm', body => '{{"b":1, "a":2}}'{cast})"#
        ))
        .await;
    }
    let bound = sqlx::query("select postroad.send($1, $2, $3)").bind("q").bind("m").bind("[1]");
    bound.execute(db.postgres()).await.unwrap();
    let (written, normal) = (r#"{"b":1, "a":2}"#, r#"{"a": 2, "b": 1}"#);
    assert_eq!(bodies(&rig.member(A).await.claim(9).await), [written, written, written, normal, "[1]"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn sql_and_rust_give_the_same_rows_and_see_each_others_ids() {
    let Some(db) = Db::shared().await else { return };
    let (rig, bus) = (Rig::at(&db.url).await, db.bus().await);
    let handles = [subscriber("app/a", "é"), subscriber("app/b", "é"), subscriber("app/retired", "é")];
    rig.join(A, &profile("app", &handles)).await.unwrap();
    rig.retire("app/retired", None).await.unwrap();
    let plain = || Outgoing::json("é", "1").id("№1");
    let full = plain().key("ключ").tenant("t").header("h", "v");
    let options = r#", key => 'ключ', tenant => 't', headers => '{"h": "v"}'"#;
    for (message, options) in [(plain(), ""), (plain().tenant("é"), ", tenant => 'é'"), (full, options)] {
        for (function, queue) in [("send", "'q', "), ("publish", "")] {
            let sql = format!("select postroad.{function}({queue}'é', '1', id => '№1'{options})");
            let rust = async || match function {
                "send" => bus.send(message.clone().queue("q")).await.unwrap(),
                _ => bus.publish(message.clone()).await.unwrap(),
            };
            let take = async || {
                let rows = Vec::from_iter(rig.shelf(Shelf::Queued).await.into_iter().map(comparable));
                db.sql("delete from postroad.messages; delete from postroad.seen").await;
                rows
            };
            let sent = rust().await;
            assert_eq!(db.sql(&sql).await, "", "a duplicate gives null");
            let expected = take().await;
            assert_eq!(db.sql(&sql).await, sent.id.to_string());
            assert!(rust().await.duplicate);
            assert_eq!((expected.len(), take().await), (sent.copies, expected));
        }
    }
    assert_eq!(db.sql("select postroad.publish('unheard', '1', id => 'x')").await, "");
    assert_eq!(db.number("select count(*) from postroad.seen").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_trigger_sends_only_if_its_transaction_commits() {
    let Some(db) = Db::shared().await else { return };
    let _node = shop().start(&db.url).await.unwrap();
    db.sql(
        "create table orders (n bigint check (n >= 0));
         create function placed() returns trigger language plpgsql as $$ begin
             perform postroad.send('q', 'job', to_jsonb(new.n), key => 'k', notify => true);
             return new;
         end $$;
         create trigger placed before insert on orders for each row execute function placed()",
    )
    .await;
    db.try_sql("insert into orders values (7), (-1)").await.unwrap_err();
    db.sql("insert into orders select generate_series(0, 9)").await;
    db.assert_done(10).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_delay_makes_a_timer_that_rust_can_cancel() {
    let Some(db) = Db::shared().await else { return };
    let rig = Rig::at(&db.url).await;
    let send =
        async |delay| db.sql(&format!("select postroad.send('q', 'm', '1', delay => '{delay}')")).await;
    let id = send("1 hour").await.parse().unwrap();
    send("1000000 years").await;
    send("-1 hour").await;
    assert!(is_hours(rig.fire(9).await.unwrap().next, 1));
    assert_eq!(rig.cancel(&[id], None).await.unwrap(), 1);
    assert_eq!((rig.shelf(Shelf::Timers).await.len(), rig.shelf(Shelf::Queued).await.len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn bad_arguments_are_refused_by_name() {
    let Some(db) = Db::shared().await else { return };
    let rig = Rig::at(&db.url).await;
    for (arguments, fault) in [
        ("null, 'm', '1'", "10002"),
        ("'q', null, '1'", "10002"),
        ("'q', 'm', null", "10002"),
        ("'q', '', '1'", "10002"),
        ("'q', e'a\\nb', '1'", "10002"),
        ("'q', 'm', '1', key => ''", "10002"),
        ("'q', 'm', '1', id => ''", "10002"),
        ("'q', 'm', 'not json'", "type json"),
        ("'q', 'm', '1', headers => '[]'", "10002"),
        ("'q', 'm', '1', headers => '{\"h\": 1}'", "10002"),
        ("'q', 'm', '1', headers => '{\"h\": [\"v\"]}'", "10002"),
        ("repeat('q', 256), 'm', '1'", "10001"),
        ("'q', 'm', '1', tenant => repeat('é', 513)", "10001"),
        ("'q', 'm', repeat('1', 16777217)", "10001"),
        ("'q', 'm', '1', headers => jsonb_build_object('h', repeat('v', 65537))", "10001"),
    ] {
        let error = db.try_sql(&format!("select postroad.send({arguments})")).await.unwrap_err();
        assert!(error.to_string().contains(fault), "{arguments}: {error}");
    }
    assert_eq!(rig.depths().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_store_in_another_schema_has_its_own_functions_and_channel() {
    let Some(db) = Db::shared().await else { return };
    let (usual, url) = (Rig::at(&db.url).await, format!("{}?schema=order", db.url));
    let node = shop().poll_interval(DAY).start(url).await.unwrap();
    db.until_session(true, LISTENER).await;
    db.sql(r#"set local search_path = ''; select "order".send('q', 'job', '0', notify => true)"#).await;
    node.until_idle().await.unwrap();
    assert_eq!(db.sql("select type from effects order by position").await, "job,follow-up");
    assert_eq!(usual.depths().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_role_with_the_manuals_rights_for_senders_can_send_and_publish() {
    let Some(db) = Db::shared().await else { return };
    let (rig, sender) = (Rig::at(&db.url).await, Db::existing(&db.role("sender").await));
    rig.join(A, &profile("app", &[subscriber("app/a", "e")])).await.unwrap();
    let rights = "grant usage on schema postroad to sender;
                  grant usage on sequence postroad.seq to sender;
                  grant insert on postroad.messages, postroad.timers to sender;
                  grant select, insert, update on postroad.seen to sender;
                  grant select on postroad.subscriptions to sender";
    db.sql(&rights.replace("sender", &format!("{}_sender", db.name()))).await;
    sender
        .sql("select postroad.send('q', 'm', '1', delay => '1 day'), postroad.publish('e', '2', id => 'x')")
        .await;
    assert_eq!([rig.bodies(Shelf::Timers).await, rig.bodies(Shelf::Queued).await], [["1"], ["2"]]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_limit_is_met_exactly_in_sql() {
    let Some(db) = Db::shared().await else { return };
    db.bus().await.close().await;
    for (arguments, limit) in [
        ("repeat('q', @), 'm', '1'", 255),
        ("'q', repeat('m', @), '1'", 255),
        ("'q', 'm', '1', key => repeat('k', @)", 1_024),
        ("'q', 'm', '1', id => repeat('i', @)", 1_024),
        ("'q', 'm', '1', tenant => repeat('t', @)", 1_024),
        ("'q', 'm', repeat('1', @)", 16 << 20),
        ("'q', 'm', '1', headers => jsonb_build_object('h', repeat('v', @ - 1))", 64 << 10),
    ] {
        let send =
            |size: usize| format!("select postroad.send({})", arguments.replace('@', &size.to_string()));
        db.sql(&send(limit)).await;
        for size in [limit + 1, limit * 4] {
            assert!(db.try_sql(&send(size)).await.unwrap_err().to_string().contains("[1000"), "{arguments}");
        }
    }
}
