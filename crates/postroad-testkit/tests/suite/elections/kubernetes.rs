//! The Lease as others see it, and finding the server from inside a pod.

use std::process::Command;
use std::{env, str};

use postroad::faults;
use postroad_elections::Election;
use postroad_testkit::servers::ElectionKind;
use serde_json::json;

use super::rig::{Rig, TIMEOUT, claim, lost, pass, unavailable, won};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

#[tokio::test]
async fn a_lease_made_in_advance_shows_the_holder_and_keeps_its_labels() {
    let Some(rig @ Rig { server: Some(server), .. }) = Rig::on(ElectionKind::Kubernetes) else { return };
    let (name, labels) = (format!("postroad-{}", rig.app), json!({ "team": "shop" }));
    let path = format!("{LEASES}/{name}");
    server.ask("POST", LEASES, &json!({ "metadata": { "name": name, "labels": labels } }).to_string());
    let [mut a, mut b] = ["a", "b"].map(|holder| rig.election().candidate(holder, TIMEOUT));
    assert_eq!(claim(&mut a).await, won(1));
    assert_eq!(claim(&mut b).await, lost(1));

    // Neither an edit nor a clock that is far off counts as a renewal.
    server.ask("PATCH", &path, r#"{"spec":{"renewTime":"2999-01-01T00:00:00.000000Z"}}"#);
    pass(TIMEOUT).await;
    for _ in 0..2 {
        assert_eq!(claim(&mut b).await, won(2));
    }
    let lease = server.ask("GET", &path, "");
    assert_eq!(lease["metadata"]["labels"], labels);
    assert!(
        lease["metadata"]["annotations"]["postroad/election"].as_str().unwrap().contains(r#""token":2,"#)
    );
    let spec =
        ["holderIdentity", "leaseDurationSeconds", "leaseTransitions"].map(|field| &lease["spec"][field]);
    assert_eq!(json!(spec), json!(["b", 3600, 1]));
    assert!(lease["spec"]["renewTime"].as_str().unwrap() < "2999");

    b.resign().await.unwrap();
    assert!(server.ask("GET", &path, "")["spec"]["holderIdentity"].is_null());
}

#[tokio::test]
async fn a_lease_that_another_program_holds_is_left_alone() {
    let Some(rig @ Rig { server: Some(server), .. }) = Rig::on(ElectionKind::Kubernetes) else { return };
    let name = format!("postroad-{}", rig.app);
    let lease = json!({ "metadata": { "name": name }, "spec": { "holderIdentity": "controller" } });
    server.ask("POST", LEASES, &lease.to_string());
    assert!(unavailable(rig.election().raise(0).await).contains("not Postroad's"));
}

/// Runs itself again as the pod, since a process cannot safely change its own environment.
#[tokio::test]
async fn a_pod_finds_its_server_in_the_environment() {
    const URL: &str = "POSTROAD_TEST_POD_URL";
    const HOST: &str = "KUBERNETES_SERVICE_HOST";
    if let Ok(url) = env::var(URL) {
        assert_eq!(Election::open("kubernetes://", "pod").is_ok(), env::var(HOST).is_ok());
        match Election::open(&url, "pod") {
            Ok(election) => assert_eq!(election.raise(5).await.unwrap(), (0, 5)),
            Err(error) => assert!(error.is(faults::BAD_ELECTION_URL) && env::var(HOST).is_err(), "{error}"),
        }
        return;
    }
    let Some(rig @ Rig { server: Some(server), .. }) = Rig::on(ElectionKind::Kubernetes) else { return };
    let mut pod = Command::new(env::current_exe().unwrap());
    pod.arg("a_pod_finds_its_server_in_the_environment");
    pod.env(URL, rig.url.replace(&format!("127.0.0.1:{}", server.port()), ""));
    pod.env("KUBERNETES_SERVICE_PORT", server.port().to_string());
    for output in [pod.env_remove(HOST).output().unwrap(), pod.env(HOST, "127.0.0.1").output().unwrap()] {
        assert!(output.status.success(), "{:?}", str::from_utf8(&output.stdout));
    }
    assert_eq!(Election::open(&rig.url, "pod").unwrap().raise(0).await.unwrap(), (5, 5));
}
