//! Redis, with a log that makes every write durable.

use std::path::PathBuf;
use std::process::Child;

use async_trait::async_trait;

use super::{ADMIN, ElectionServer, Outcome, Product, mutual_tls};
use crate::servers::ports::Port;
use crate::servers::programs;
use crate::servers::sandbox::Sandbox;

const SECRET: &str = ElectionServer::SECRET;

#[derive(Debug)]
pub(super) struct Redis {
    program: PathBuf,
    plain: Port,
    tls: Port,
}

impl Redis {
    pub(super) fn find() -> Option<Self> {
        let program = programs::server("redis-server", "POSTROAD_TEST_REDIS")?;
        Some(Self { program, plain: Port::reserve(), tls: Port::reserve() })
    }

    async fn administer(&self, command: &redis::Cmd) -> Outcome {
        let client = redis::Client::open(format!("redis://:{ADMIN}@127.0.0.1:{}/1", self.port()))?;
        let config =
            redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        Ok(command
            .exec_async(&mut client.get_multiplexed_async_connection_with_config(&config).await?)
            .await?)
    }
}

#[async_trait]
impl Product for Redis {
    fn serve(&self, sandbox: &Sandbox) -> Child {
        let (plain, tls) = (self.plain.number, self.tls.number);
        let settings = format!(
            "bind 127.0.0.1
port {plain}
tls-port {tls}
tls-ca-cert-file data/ca.crt
tls-cert-file data/server.crt
tls-key-file data/server.key
appendonly yes
appendfsync always
requirepass {ADMIN}
user app on >{SECRET} ~postroad:election:* +get +set +eval +select
"
        );
        sandbox.write("redis.conf", settings);
        let command = || {
            let mut command = sandbox.command(&self.program);
            command.arg("redis.conf");
            command
        };
        sandbox.serve(command, |_| sandbox.read("log").contains("Ready to accept connections"))
    }

    async fn prepare(&self, _: &Sandbox) -> Outcome {
        self.administer(&redis::cmd("PING")).await
    }

    async fn overwrite(&self, _: &Sandbox, app: &str, text: Option<&str>) -> Outcome {
        let mut command = redis::cmd(if text.is_some() { "SET" } else { "DEL" });
        self.administer(command.arg(format!("postroad:election:{app}")).arg(text)).await
    }

    fn port(&self) -> u16 {
        self.plain.number
    }

    fn url(&self, _: &Sandbox) -> String {
        format!("redis://app:{SECRET}@127.0.0.1:{}/1", self.port())
    }

    fn tls_url(&self, sandbox: &Sandbox) -> String {
        format!("rediss://app:{SECRET}@127.0.0.1:{}/1?{}", self.tls.number, mutual_tls(sandbox))
    }
}
