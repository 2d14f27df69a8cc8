//! A Consul server that is a cluster by itself.

use std::path::PathBuf;
use std::process::Child;

use async_trait::async_trait;
use serde_json::json;

use super::{ADMIN, ElectionServer, Outcome, Product, expect, mutual_tls, request};
use crate::servers::ports::Port;
use crate::servers::programs;
use crate::servers::sandbox::Sandbox;

const SECRET: &str = ElectionServer::SECRET;

#[derive(Debug)]
pub(super) struct Consul {
    program: PathBuf,
    plain: Port,
    tls: Port,
    raft: Port,
    /// Not kept reserved, because gossip needs the UDP port too.
    gossip: u16,
}

impl Consul {
    pub(super) fn find() -> Option<Self> {
        let program = programs::server("consul", "POSTROAD_TEST_CONSUL")?;
        let [plain, tls, raft, gossip] = std::array::from_fn(|_| Port::reserve());
        Some(Self { program, plain, tls, raft, gossip: gossip.number })
    }

    fn api(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/v1/{path}", self.port())
    }
}

#[async_trait]
impl Product for Consul {
    fn serve(&self, sandbox: &Sandbox) -> Child {
        let settings = json!({
            "server": true,
            "bootstrap": true,
            "node_name": "test",
            "data_dir": "data/consul",
            "bind_addr": "127.0.0.1",
            "client_addr": "127.0.0.1",
            "disable_update_check": true,
            "performance": { "raft_multiplier": 1 },
            "ports": {
                "http": self.plain.number, "https": self.tls.number, "server": self.raft.number,
                "serf_lan": self.gossip, "serf_wan": -1, "dns": -1, "grpc": -1,
            },
            "ca_file": "data/ca.crt",
            "cert_file": "data/server.crt",
            "key_file": "data/server.key",
            "verify_incoming_https": true,
            "acl": { "enabled": true, "default_policy": "deny", "tokens": { "master": ADMIN } },
        });
        sandbox.write("consul.json", settings.to_string());
        let command = || {
            let mut command = sandbox.command(&self.program);
            command.args(["agent", "-config-file=consul.json"]);
            command
        };
        sandbox.serve(command, |_| sandbox.read("log").contains("Consul agent running"))
    }

    async fn prepare(&self, sandbox: &Sandbox) -> Outcome {
        let policy = json!({ "Name": "app", "Rules": r#"key_prefix "postroad/" { policy = "write" }"# });
        let token = json!({ "SecretID": SECRET, "Policies": [{ "Name": "app" }] });
        for (path, body) in [("acl/policy", policy), ("acl/token", token)] {
            request(sandbox, ADMIN, "PUT", &self.api(path), &body.to_string()).await?;
        }
        expect(200, request(sandbox, SECRET, "PUT", &self.api("kv/postroad/ready"), "").await?)
    }

    async fn overwrite(&self, sandbox: &Sandbox, app: &str, text: Option<&str>) -> Outcome {
        let (method, url) =
            (text.map_or("DELETE", |_| "PUT"), self.api(&format!("kv/postroad/election/{app}")));
        expect(200, request(sandbox, ADMIN, method, &url, text.unwrap_or("")).await?)
    }

    fn port(&self) -> u16 {
        self.plain.number
    }

    fn url(&self, _: &Sandbox) -> String {
        format!("consul://127.0.0.1:{}?token={SECRET}", self.port())
    }

    fn tls_url(&self, sandbox: &Sandbox) -> String {
        format!("consul+https://127.0.0.1:{}?token={SECRET}&{}", self.tls.number, mutual_tls(sandbox))
    }
}
