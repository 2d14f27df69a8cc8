//! MongoDB, as a replica set of one.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Child;

use async_trait::async_trait;
use mongodb::Client;
use mongodb::bson::{Document, doc};

use super::{ADMIN, ElectionServer, Outcome, Product};
use crate::servers::ports::Port;
use crate::servers::sandbox::Sandbox;
use crate::servers::{programs, tls};

const SECRET: &str = ElectionServer::SECRET;
const COLLECTION: &str = "postroad_elections";

#[derive(Debug)]
pub(super) struct MongoDb {
    program: PathBuf,
    port: Port,
}

impl MongoDb {
    pub(super) fn find() -> Option<Self> {
        Some(Self { program: programs::server("mongod", "POSTROAD_TEST_MONGODB")?, port: Port::reserve() })
    }

    async fn client(&self, login: &str) -> Outcome<Client> {
        let url = format!("mongodb://{login}127.0.0.1:{}/?directConnection=true&w=majority", self.port());
        Ok(Client::with_uri_str(url).await?)
    }
}

#[async_trait]
impl Product for MongoDb {
    fn serve(&self, sandbox: &Sandbox) -> Child {
        sandbox.write("server.pem", sandbox.read("data/server.crt") + &sandbox.read("data/server.key"));
        sandbox.write("members.key", "onlymember");
        fs::set_permissions(sandbox.path("members.key"), Permissions::from_mode(0o600))
            .expect("cannot protect the replica set's key");
        let arguments = format!(
            "--dbpath=data --bind_ip=127.0.0.1 --port={} --nounixsocket --replSet=test --keyFile=members.key \
             --oplogSize=10 --wiredTigerCacheSizeGB=0.25 --setParameter=diagnosticDataCollectionEnabled=false \
             --tlsMode=allowTLS --tlsCertificateKeyFile=server.pem --tlsCAFile=data/ca.crt",
            self.port()
        );
        let command = || {
            let mut command = sandbox.command(&self.program);
            command.args(arguments.split(' '));
            command
        };
        sandbox.serve(command, |_| sandbox.read("log").contains("Waiting for connections"))
    }

    async fn prepare(&self, _: &Sandbox) -> Outcome {
        // Each of these is refused once it has been done. The first user may be made without a login.
        let members = [doc! { "_id": 0, "host": format!("127.0.0.1:{}", self.port()) }];
        let anyone = self.client("").await?.database("admin");
        let _ =
            anyone.run_command(doc! { "replSetInitiate": { "_id": "test", "members": &members[..] } }).await;
        if !anyone.run_command(doc! { "hello": 1 }).await?.get_bool("isWritablePrimary")? {
            return Err("it is not the primary".into());
        }
        let _ = anyone.run_command(doc! { "createUser": "admin", "pwd": ADMIN, "roles": ["root"] }).await;
        let database = self.client(&format!("admin:{ADMIN}@")).await?.database("shop");
        let right = doc! {
            "resource": { "db": "shop", "collection": COLLECTION }, "actions": ["find", "insert", "update"],
        };
        let _ = database.run_command(doc! { "createRole": "app", "privileges": [right], "roles": [] }).await;
        let _ = database.run_command(doc! { "createUser": "app", "pwd": SECRET, "roles": ["app"] }).await;
        let url = format!("mongodb://app:{SECRET}@127.0.0.1:{}/shop?readConcernLevel=majority", self.port());
        let collection = Client::with_uri_str(url).await?.database("shop").collection::<Document>(COLLECTION);
        Ok(collection.find_one(doc! {}).await.map(drop)?)
    }

    async fn overwrite(&self, _: &Sandbox, app: &str, text: Option<&str>) -> Outcome {
        let database = self.client(&format!("admin:{ADMIN}@")).await?.database("shop");
        let (collection, id) = (database.collection::<Document>(COLLECTION), doc! { "_id": app });
        match text {
            Some(text) => collection.replace_one(id, doc! { "record": text }).await.map(drop)?,
            None => collection.delete_one(id).await.map(drop)?,
        }
        Ok(())
    }

    fn port(&self) -> u16 {
        self.port.number
    }

    /// Direct, or the driver would find its way around a proxy.
    fn url(&self, _: &Sandbox) -> String {
        format!("mongodb://app:{SECRET}@127.0.0.1:{}/shop?directConnection=true", self.port())
    }

    fn tls_url(&self, sandbox: &Sandbox) -> String {
        format!(
            "mongodb://app:{SECRET}@127.0.0.1:{}/shop?replicaSet=test&tls=true&tlsCAFile={}&tlsCertificateKeyFile={}",
            self.port(),
            sandbox.path(tls::CA_FILE).display(),
            sandbox.path("server.pem").display()
        )
    }
}
