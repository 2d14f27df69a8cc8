//! A server that speaks S3: SeaweedFS, with one bucket, behind TLS.

use std::process::Child;

use axum::http::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;

use super::ports::Port;
use super::programs::{self, run};
use super::sandbox::Sandbox;
use super::tls;
use crate::eventually;

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test")];

#[derive(Debug)]
pub struct S3 {
    server: Child,
    sandbox: Sandbox,
    ports: [Port; 8],
}

impl S3 {
    pub const BUCKET: &str = "archive";

    pub async fn start() -> Option<Self> {
        let (program, sandbox) = (programs::server("weed", "POSTROAD_TEST_S3")?, Sandbox::new());
        run(sandbox.command("mkdir").arg("data"));
        tls::certify(&sandbox, &programs::openssl()?);
        let ports: [Port; 8] = std::array::from_fn(|_| Port::reserve());
        let command = || {
            let mut command = sandbox.command(&program);
            command.envs(KEYS);
            command.args([
                "server",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-s3",
            ]);
            command.args(["-master.volumeSizeLimitMB=16", "-master.raftHashicorp", "-s3.port.iceberg=0"]);
            command.args(["-s3.cert.file=data/server.crt", "-s3.key.file=data/server.key"]);
            let names = ["s3", "master", "volume", "filer"]
                .into_iter()
                .flat_map(|part| ["port", "port.grpc"].map(|port| format!("{part}.{port}")));
            command.args(names.zip(&ports).map(|(name, port)| format!("-{name}={}", port.number)));
            command
        };
        let server = sandbox.serve(command, |_| sandbox.read("log").contains("Start Seaweed S3 API Server"));
        let s3 = Self { server, sandbox, ports };
        let client = Client::builder(TokioExecutor::new()).build_http::<String>();
        // A bucket is a folder of the filer, which takes requests that are not signed.
        let url = format!("http://127.0.0.1:{}/buckets/{}/probe", s3.ports[6].number, Self::BUCKET);
        let put = || client.request(Request::put(&url).body("x".into()).expect("a request"));
        eventually("S3 takes writes", async || put().await.is_ok_and(|answer| answer.status().is_success()))
            .await;
        Some(s3)
    }

    /// For a client's process. With keys of its own it asks no other host for any.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let fixed = KEYS.into_iter().chain([("AWS_REGION", "us-east-1")]);
        let own = [
            ("AWS_ENDPOINT", format!("https://127.0.0.1:{}", self.ports[0].number)),
            ("SSL_CERT_FILE", self.sandbox.path(tls::CA_FILE).display().to_string()),
        ];
        fixed.map(|(name, value)| (name, value.into())).chain(own).collect()
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
        // It keeps these outside its folder, whatever it is told.
        for part in ["s3", "filer", "s3-grpc", "master-grpc", "volume-grpc", "filer-grpc"] {
            for port in &self.ports {
                let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{part}-{}.sock", port.number));
            }
        }
    }
}
