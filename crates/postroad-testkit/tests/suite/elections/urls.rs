//! URLs, logins and TLS. This process links both providers of rustls, and installs neither.

use postroad::faults;
use postroad_elections::Election;
use postroad_testkit::servers::{ElectionKind, ElectionServer};

use super::rig::{Rig, claim, on_servers, unavailable, won};

on_servers! {
    tls_works_only_with_a_server_that_is_trusted
    a_wrong_secret_is_refused_and_not_shown
}

async fn tls_works_only_with_a_server_that_is_trusted(kind: ElectionKind) {
    let Some(server) = ElectionServer::shared(kind) else { return };
    let rig = Rig { url: server.tls_url(), ..Rig::memory() };
    assert_eq!(claim(&mut rig.candidates::<1>()[0]).await, won(1));

    let parameter = if kind == ElectionKind::MongoDb { "tlsCAFile" } else { "ca" };
    let url = rig.url.replace(&format!("{parameter}={}&", server.ca_file().display()), "");
    let message = unavailable(Rig { url, ..rig }.election().raise(0).await);
    assert!(message.contains("UnknownIssuer"), "{message}");
}

async fn a_wrong_secret_is_refused_and_not_shown(kind: ElectionKind) {
    let Some(rig) = Rig::on(kind) else { return };
    let wrong = ElectionServer::SECRET.replace("0001", "0009");
    let url = match rig.url.split_once("&token_file=") {
        Some((anonymous, _)) => anonymous.to_owned(),
        None => rig.url.replace(ElectionServer::SECRET, &wrong),
    };
    let message = unavailable(Rig { url, ..rig }.election().raise(0).await).to_lowercase();
    assert!(["wrongpass", "authentication", "403"].iter().any(|word| message.contains(word)), "{message}");
}

#[tokio::test]
async fn a_token_file_is_read_again_for_every_request() {
    for kind in [ElectionKind::Kubernetes, ElectionKind::Consul] {
        let Some(rig) = Rig::on(kind) else { continue };
        let file = tempfile::NamedTempFile::new().unwrap();
        let (anonymous, _) = rig.url.split_once("token").unwrap();
        let [mut a] =
            Rig { url: format!("{anonymous}token_file={}", file.path().display()), ..rig }.candidates();
        for _ in 0..2 {
            std::fs::write(&file, ElectionServer::SECRET).unwrap();
            assert_eq!(claim(&mut a).await, won(1));
            std::fs::write(&file, "expired").unwrap();
            unavailable(a.claim(0).await);
        }
        file.close().unwrap();
        assert!(unavailable(a.claim(0).await).contains("cannot read"));
    }
}

#[tokio::test]
async fn consuls_path_is_the_prefix_of_the_key() {
    let Some(rig) = Rig::on(ElectionKind::Consul) else { return };
    let rig = Rig { url: rig.url.replace('?', "/postroad/staging/?"), ..rig };
    rig.election().raise(0).await.unwrap();
    rig.server.unwrap().ask("GET", &format!("/v1/kv/postroad/staging/{}", rig.app), "");
}

#[test]
fn a_url_is_shown_without_its_secrets() {
    for (url, shown) in [
        ("memory://a", "memory://a"),
        ("redis://:s3cret@[::1]:7000/2", "redis://[::1]:7000/2"),
        ("rediss://app:s3@cret@cache?ca=ca.pem", "rediss://cache"),
        ("consul://agent/team?token=s3cret", "consul://agent/team"),
        ("consul+https://agent?token=s3@cret", "consul+https://***"),
        ("kubernetes://api:6443/shop?token_file=t", "kubernetes://api:6443/shop"),
        ("mongodb://app:s3cret@a:1,b:2/shop?replicaSet=main", "mongodb://a:1,b:2/shop"),
        ("mongodb+srv://app:s3cret@db.shop.example", "mongodb+srv://db.shop.example"),
    ] {
        let election = Election::open(url, "app").unwrap();
        assert_eq!(election.to_string(), shown);
        assert!(!format!("{election:?} {:?}", election.candidate("a", Default::default())).contains("cret"));
    }
}

#[test]
fn a_bad_url_is_refused_without_its_secrets() {
    for (url, complaint) in [
        ("", "expected"),
        ("app:s3cret@cache", "expected"),
        ("etcd://app:s3cret@host", "expected"),
        ("redis://", "no host"),
        ("redis://:s3cret@cache:port", "port"),
        ("redis://:s3cret@cache/first", "database"),
        ("redis://app:1/s3cret@cache", "percent-encode"),
        ("redis://app:1#s3cret@cache", "percent-encode"),
        ("redis://app:1?s3cret@cache", "parameters"),
        ("redis://cache?ca=ca.pem", "parameters"),
        ("rediss://cache?cert=cert.pem", "both"),
        ("consul://agent?tokn=s3cret", "token_file"),
        ("consul://app:s3cret@agent", "no user"),
        ("consul://?token=s3cret", "no host"),
        ("kubernetes://api", "NAMESPACE"),
        ("kubernetes://api/shop/leases", "namespace"),
        ("mongodb://app:s3/cret@db", "percent-encode"),
        ("mongodb://db/?password=s3cret", "options"),
    ] {
        let error = Election::open(url, "app").unwrap_err();
        assert!(error.is(faults::BAD_ELECTION_URL) && error.message().contains(complaint), "{url}: {error}");
        assert!(!error.message().contains("cret"), "{error}");
    }
}
