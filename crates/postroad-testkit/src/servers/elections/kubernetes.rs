//! Kubernetes' API server, and the etcd behind it, which stays up through its restarts. No pods run.

use std::path::PathBuf;
use std::process::Child;

use async_trait::async_trait;
use serde_json::json;

use super::{ADMIN, ElectionServer, Outcome, Process, Product, expect, request};
use crate::servers::ports::Port;
use crate::servers::sandbox::Sandbox;
use crate::servers::{programs, tls};

const SECRET: &str = ElectionServer::SECRET;
const LEASES: &str = "apis/coordination.k8s.io/v1/namespaces/default/leases";
const RBAC: &str = "apis/rbac.authorization.k8s.io/v1/namespaces/default";

#[derive(Debug)]
pub(super) struct Kubernetes {
    program: PathBuf,
    port: Port,
    _etcd: (Process, Sandbox),
    etcd_ports: [Port; 2],
}

impl Kubernetes {
    pub(super) fn find() -> Option<Self> {
        let program = programs::server("kube-apiserver", "POSTROAD_TEST_KUBERNETES")?;
        let etcd = programs::server("etcd", "POSTROAD_TEST_ETCD")?;
        let (sandbox, etcd_ports) = (Sandbox::new(), [Port::reserve(), Port::reserve()]);
        let [clients, peers] = etcd_ports.each_ref().map(|port| format!("http://127.0.0.1:{}", port.number));
        let arguments = format!(
            "--data-dir=data --unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients} \
             --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        );
        let command = || {
            let mut command = sandbox.command(&etcd);
            command.args(arguments.split(' '));
            command
        };
        let etcd = sandbox.serve(command, |_| sandbox.read("log").contains("ready to serve client requests"));
        Some(Self { program, port: Port::reserve(), _etcd: (Process(etcd), sandbox), etcd_ports })
    }

    fn api(&self, path: &str) -> String {
        format!("https://127.0.0.1:{}/{path}", self.port())
    }
}

#[async_trait]
impl Product for Kubernetes {
    fn serve(&self, sandbox: &Sandbox) -> Child {
        sandbox.write("users", format!("{ADMIN},admin,1,system:masters\n{SECRET},app,2\n"));
        sandbox.write("token", format!("{SECRET}\n"));
        let arguments = format!(
            "--etcd-servers=http://127.0.0.1:{} --secure-port={} --bind-address=127.0.0.1 \
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 \
             --tls-cert-file=data/server.crt --tls-private-key-file=data/server.key \
             --token-auth-file=users --authorization-mode=RBAC --service-account-issuer=test \
             --service-account-key-file=data/server.key --service-account-signing-key-file=data/server.key",
            self.etcd_ports[0].number,
            self.port()
        );
        let command = || {
            let mut command = sandbox.command(&self.program);
            command.args(arguments.split(' '));
            command
        };
        sandbox.serve(command, |_| sandbox.read("log").contains("Serving securely"))
    }

    async fn prepare(&self, sandbox: &Sandbox) -> Outcome {
        expect(200, request(sandbox, ADMIN, "GET", &self.api("readyz"), "").await?)?;
        let rule = json!({
            "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "patch"],
        });
        let role = json!({ "metadata": { "name": "app" }, "rules": [rule] });
        let binding = json!({
            "metadata": { "name": "app" },
            "roleRef": { "kind": "Role", "name": "app" },
            "subjects": [{ "kind": "User", "name": "app" }],
        });
        for (kind, body) in [("roles", role), ("rolebindings", binding)] {
            request(sandbox, ADMIN, "POST", &self.api(&format!("{RBAC}/{kind}")), &body.to_string()).await?;
        }
        expect(404, request(sandbox, SECRET, "GET", &self.api(&format!("{LEASES}/none")), "").await?)
    }

    async fn overwrite(&self, sandbox: &Sandbox, app: &str, text: Option<&str>) -> Outcome {
        let (method, body) = match text {
            Some(text) => ("PATCH", json!({ "metadata": { "annotations": { "postroad/election": text } } })),
            None => ("DELETE", json!({})),
        };
        let url = self.api(&format!("{LEASES}/postroad-{app}"));
        expect(200, request(sandbox, ADMIN, method, &url, &body.to_string()).await?)
    }

    fn port(&self) -> u16 {
        self.port.number
    }

    fn url(&self, sandbox: &Sandbox) -> String {
        let (ca, token) = (sandbox.path(tls::CA_FILE), sandbox.path("token"));
        format!(
            "kubernetes://127.0.0.1:{}/default?ca={}&token_file={}",
            self.port(),
            ca.display(),
            token.display()
        )
    }

    fn tls_url(&self, sandbox: &Sandbox) -> String {
        self.url(sandbox)
    }
}
