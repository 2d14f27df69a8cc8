//! Servers that stop, hang, lose answers or talk nonsense.

use std::time::Duration;

use postroad_elections::Election;
use postroad_testkit::eventually;
use postroad_testkit::servers::{ElectionKind, ElectionServer, Proxy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::Instant;

use super::rig::{Rig, TIMEOUT, claim, lost, on_servers, unavailable, won};

on_servers! {
    a_term_and_its_token_outlast_a_crash_of_the_server
    a_call_that_hangs_fails_at_its_deadline_and_the_next_connects_again
}

fn behind_a_proxy(kind: ElectionKind) -> Option<(Rig, Proxy)> {
    let rig = Rig::on(kind)?;
    let port = rig.server?.port();
    let proxy = Proxy::start(port);
    let url = rig.url.replace(&format!(":{port}"), &format!(":{}", proxy.port()));
    Some((Rig { url, ..rig }, proxy))
}

async fn a_term_and_its_token_outlast_a_crash_of_the_server(kind: ElectionKind) {
    let Some(mut server) = ElectionServer::start(kind) else { return };
    let rig = Rig { url: server.url(), ..Rig::memory() };
    let [mut a, mut b] = rig.candidates();
    rig.election().raise(6).await.unwrap();
    assert_eq!(claim(&mut a).await, won(7));
    server.stop();
    let election = rig.election();
    let (claimed, resigned, raised) = tokio::join!(a.claim(0), b.resign(), election.raise(9));
    for message in [unavailable(claimed), unavailable(resigned), unavailable(raised)] {
        assert!(message.contains(&election.to_string()), "{message}");
    }
    server.restart();
    assert_eq!(claim(&mut b).await, lost(7));
    assert_eq!(claim(&mut a).await, won(7));
}

async fn a_call_that_hangs_fails_at_its_deadline_and_the_next_connects_again(kind: ElectionKind) {
    let Some((rig, proxy)) = behind_a_proxy(kind) else { return };
    let [mut a] = rig.candidates();
    assert_eq!(claim(&mut a).await, won(1));
    proxy.silence();
    tokio::time::pause();
    let began = Instant::now();
    unavailable(a.claim(0).await);
    assert!(began.elapsed() < Duration::from_millis(5010));
    tokio::time::resume();
    assert_eq!(claim(&mut a).await, won(1));
    drop(a);
    eventually("no connection is left open", async || proxy.connections() == 0).await;
}

/// Not on Kubernetes, where TLS hides the write from the proxy.
#[tokio::test]
async fn a_win_whose_answer_is_lost_is_found_by_the_next_claim() {
    for kind in [ElectionKind::Redis, ElectionKind::Consul, ElectionKind::MongoDb] {
        let Some((rig, proxy)) = behind_a_proxy(kind) else { continue };
        let [mut a, mut b] = rig.candidates();
        proxy.lose_answer_to(b"timeout_ms");
        // MongoDB's driver asks again by itself.
        let _ = a.claim(0).await;
        assert_eq!(proxy.tripped(), 1);
        eventually("the write has landed", async || b.claim(2).await.unwrap() == lost(1)).await;
        assert_eq!(claim(&mut b).await, lost(1));
        assert_eq!(claim(&mut a).await, won(1));
    }
}

#[tokio::test]
async fn nonsense_from_a_server_elects_nobody() {
    let http = |status: &str, body: &str| {
        format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    };
    for (scheme, answer, complaint) in [
        ("consul", http("200 OK", "[]"), "damaged"),
        ("consul", http("200 OK", r#"[{"ModifyIndex":-1,"Value":7}]"#), "damaged"),
        ("consul", http("200 OK", "<html>"), "expected value"),
        ("consul", http("200 OK", &" ".repeat(5 << 20)), "too long"),
        ("consul", http("500 Oops", &"é".repeat(999)), "500"),
        ("consul", http("307 Elsewhere\r\nlocation: /", ""), "307"),
        ("consul", http("404 Not Found", ""), "404"),
        ("redis", http("400 Bad Request", ""), ""),
        ("redis", "-READONLY replica\r\n".repeat(9), ""),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let serve = async {
            loop {
                let (mut client, _) = listener.accept().await.unwrap();
                while client.read(&mut [0; 4096]).await.is_ok_and(|length| length > 0) {
                    let _ = client.write_all(answer.as_bytes()).await;
                }
            }
        };
        let mut candidate = Election::open(&url, "app").unwrap().candidate("a", TIMEOUT);
        let message = tokio::select! {
            outcome = candidate.claim(0) => unavailable(outcome),
            () = serve => unreachable!(),
        };
        assert!(message.contains(complaint), "{message}");
    }
}
